"""Reads the Qwen models' configs, whose spelling varies with the version of transformers."""

from typing import Any

from jaxmm.model_files.folder import ModelFolder

# The fewest and the most embeddings of an image, by the start of the model_type.
_PUBLISHED = {"qwen3_omni": (3, 12_544), "qwen3": (64, 16_384), "qwen2": (4, 16_384)}


def read_config(folder: ModelFolder) -> Any:
    """The model's config. For Qwen3-Omni, this is the thinker's config."""
    return getattr(folder.config, "thinker_config", folder.config)


def published_embedding_range(folder: ModelFolder) -> tuple[int, int]:
    """The fewest and the most embeddings of an image, for a folder with no image settings."""
    prefix = next(prefix for prefix in _PUBLISHED if folder.config.model_type.startswith(prefix))
    return _PUBLISHED[prefix]


def is_tied(config: Any) -> bool:
    """Whether Qwen2-VL's embedding is its output layer. Configs say so at either level."""
    levels = (config, config.text_config)
    return any(getattr(level, "tie_word_embeddings", False) for level in levels)


def deepstack_blocks(config: Any) -> tuple[int, ...]:
    """The tower's blocks whose output is added to the decoder's early layers. Qwen3.5 has none."""
    if config.text_config.model_type.startswith("qwen3_5"):
        return ()
    return tuple(config.vision_config.deepstack_visual_indexes)
