"""Applies --hf-overrides to a config, however that spells and nests its decoder's settings."""

import copy
import logging
from collections.abc import Mapping
from typing import Any

from jaxmm.options.parsers import merged

logger = logging.getLogger("jaxmm")

_DECODER_SECTIONS = ("thinker_config", "text_config", "llm_config")  # from the outermost
_ROPE = ("rope_parameters", "rope_scaling")  # the newer name, and the older
_ROPE_TYPE = ("rope_type", "type")
_TIED = "tie_word_embeddings"
SCORED_TOKENS = "classifier_from_token"
_VLLMS_OWN = (SCORED_TOKENS, "is_original_qwen3_reranker")  # which make a model a reranker
_SPELLINGS = {"max_model_len": "max_position_embeddings"}  # vLLM's


def sections(config: dict[str, Any]) -> list[dict[str, Any]]:
    """The config, and what it nests down to the decoder's own settings."""
    found = [config]
    for name in _DECODER_SECTIONS:
        if isinstance(found[-1].get(name), dict):
            found.append(found[-1][name])
    return found


def overridden(config: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A decoder's setting reaches the decoder, at whichever level it is given."""
    config = copy.deepcopy(config)
    _apply(sections(config), overrides)
    return config


def _apply(levels: list[dict[str, Any]], overrides: Mapping[str, Any]) -> None:
    decoder = levels[-1]
    for spelling, value in overrides.items():
        key = _SPELLINGS.get(spelling, spelling)
        holders = [level for level in levels if key in level]
        if key in _DECODER_SECTIONS and isinstance(value, Mapping):
            _apply(levels[1:] or levels, value)
        elif key in _ROPE and isinstance(value, Mapping):
            _merge_rope(decoder, value)
        elif key == "rope_theta" and decoder.get(_ROPE[0]):
            _merge_rope(decoder, {key: value})
        elif key == _TIED:
            for level in levels:
                level[key] = value
        elif key in _VLLMS_OWN:
            levels[0][key] = value
        elif not holders:
            logger.warning(f"--hf-overrides sets {key!r:.40}, which config.json does not have.")
            decoder[key] = value
        else:
            # These two name each level in its own way. Any other key means the same at all.
            for level in holders[:1] if key in ("model_type", "architectures") else holders:
                level[key] = merged(level[key], value)


def _merge_rope(decoder: dict[str, Any], given: Mapping[str, Any]) -> None:
    key = _ROPE[0] if decoder.get(_ROPE[0]) else _ROPE[1]
    rope = dict(decoder.get(key) or {})
    if any(name in given for name in _ROPE_TYPE):
        rope = {name: value for name, value in rope.items() if name not in _ROPE_TYPE}
    decoder[key] = {**rope, **given}
