"""A batch carries on only with the weights that began it."""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import SettingsError
from jaxmm.batch.inputs import Item
from jaxmm.batch.results import Results
from jaxmm.batch.weights import weights_of
from tests.batch.test_batch import records
from tests.batch.test_documents import answered
from tests.support import DATA, TINY, tiny_copy


def retrain(file):
    """Changes one element of one tensor."""
    tensors = load_file(file)
    next(iter(tensors.values())).flat[-1] += 1
    save_file(tensors, file)


def test_the_fingerprint_follows_the_bytes_of_the_weights_and_the_adapter(tmp_path):
    model = tiny_copy(tmp_path / "model")
    adapter = shutil.copytree(DATA / "checkpoints/lora-idefics3", tmp_path / "adapter")

    def both():
        return [weights_of(str(model), settings) for settings in ({}, {"adapter": adapter})]

    seen = both()
    assert seen[0] == weights_of(str(TINY), {})
    retrain(adapter / "adapter_model.safetensors")
    seen += both()
    retrain(model / "model.safetensors")
    seen += both()
    assert seen[2] == seen[0] and len(set(seen)) == 5
    assert weights_of(str(model), {"load_format": "dummy"}) is None


def test_an_answer_from_other_weights_is_never_stored(tmp_path):
    with Results(tmp_path / "out") as results:
        results.add(answered(Item("a", "1"), ""))
        results.add(answered(Item("b", "2"), "") | {"weights": "old"})
    with Results(tmp_path / "out") as results, pytest.raises(SettingsError, match="other weights"):
        results.add(answered(Item("c", "3"), "") | {"weights": "new"})
    assert len(records(tmp_path / "out")) == 2
