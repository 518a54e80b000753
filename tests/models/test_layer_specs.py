"""Each trait of a decoder layer can be set apart from the others."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest

from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.decoder import DecoderLayer
from jaxmm.models.dialects import decoder_spec
from jaxmm.models.spec import DeltaSpec
from jaxmm.models.weights import Scope
from tests.support import DATA, TINY

WIDTH = 64


@pytest.fixture
def llama():
    return decoder_spec(ModelFolder(TINY).config.text_config).layers[0]


def layer_of(spec):
    return DecoderLayer(Scope(jnp.float32), spec, WIDTH)


def loaded_from_zeros(norm):
    return norm.weight.source.arrange(np.zeros(WIDTH))


def test_a_gate_leaves_the_norms_alone(llama):
    layer = layer_of(replace(llama, mixer=replace(llama.mixer, output_gate=True)))
    assert layer.mixer.gate is not None
    assert np.all(loaded_from_zeros(layer.mixer_norm) == 0)
    assert layer.kind != layer_of(llama).kind


def test_zero_centered_norms_bring_no_gate(llama):
    layer = layer_of(replace(llama, norm=replace(llama.norm, zero_centered=True)))
    assert layer.mixer.gate is None
    assert np.all(loaded_from_zeros(layer.mixer_norm) == 1)
    assert layer.kind != layer_of(llama).kind


def test_mixers_follow_layer_types_and_equal_layers_share_a_spec():
    config = ModelFolder(DATA / "tiny-qwen3.5").config.text_config
    layers = decoder_spec(config).layers
    is_linear = [kind == "linear_attention" for kind in config.layer_types]
    assert [isinstance(layer.mixer, DeltaSpec) for layer in layers] == is_linear
    assert len(set(layers)) == 2 < len(layers)
