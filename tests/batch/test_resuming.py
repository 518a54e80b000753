"""A batch carries on only with the weights that began it.

The release of commit d4adc7f wrote tests/data/release-d4adc7f. Never write that folder again.
"""

import shutil

import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import SettingsError
from jaxmm.batch.inputs import Item
from jaxmm.batch.results import Results
from jaxmm.batch.weights import weights_of
from tests.batch.test_batch import FLAGS, records, text_of
from tests.batch.test_documents import answered
from tests.support import DATA, TINY, jaxmm_in_process, tiny_copy

RELEASE = DATA / "release-d4adc7f"


def retrain(file):
    """Changes one element of one tensor."""
    tensors = load_file(file)
    next(iter(tensors.values())).flat[-1] += 1
    save_file(tensors, file)


@pytest.mark.slow
def test_a_half_finished_batch_of_the_last_release_resumes_until_the_weights_change(tmp_path):
    model = tiny_copy(tmp_path / "model")
    out = tmp_path / "out.jsonl"
    stored = (RELEASE / "half-finished.jsonl").read_text().replace("MODEL_FOLDER", str(model))
    out.write_text(stored)
    command = "batch", model, RELEASE / "documents", out, "--prompt=Read.", "--max-tokens=4"
    command += (*FLAGS, "--max-image-tokens=16", "--xlsx", tmp_path / "t.xlsx")
    done = jaxmm_in_process(*command)
    assert "6 results, 4 from before: 6 answered" in done.stderr
    assert out.read_text().startswith(stored) and (tmp_path / "t.xlsx").exists()
    added = {record["source"]: text_of(record) for record in records(out)[4:]}
    assert added == {"a.pdf#page=3": "ih\x1e]", "c.tif#page=2": "&"}  # as that release went on

    retrain(model / "model.safetensors")
    done = jaxmm_in_process(*command)
    assert done.returncode == 2 and "from other weights" in done.stderr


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
