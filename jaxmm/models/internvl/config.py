"""Reads InternVL's config, in its original format or in that of transformers."""

from typing import Any

from jaxmm.errors import ModelError
from jaxmm.model_files.folder import ModelFolder, require
from jaxmm.models.phi3_vision.config import as_phi3

_DECODERS = ("internlm2", "llama", "phi3", "qwen2", "qwen3", "qwen3_moe")
# What the original format's own classes assume for a key left out.
_ORIGINAL_VISION: dict[str, Any] = {
    "hidden_size": 3200,
    "intermediate_size": 12800,
    "num_hidden_layers": 48,
    "num_attention_heads": 25,
    "image_size": 224,
    "patch_size": 14,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-6,
    "norm_type": "rms_norm",
    "qkv_bias": False,
    "qk_normalization": True,
}


def is_original(folder: ModelFolder) -> bool:
    """Whether the checkpoint is in the format of InternVL's own code."""
    return folder.read("config.json")["model_type"] == "internvl_chat"


def decoder_type(folder: ModelFolder) -> str:
    return _stated_decoder(folder).get("model_type", "qwen2")


def _stated_decoder(folder: ModelFolder) -> dict[str, Any]:
    return (
        folder.read("config.json").get("llm_config" if is_original(folder) else "text_config") or {}
    )


def read_config(folder: ModelFolder) -> Any:
    """Either format, as transformers' InternVLConfig."""
    config = folder.read("config.json")
    text = _stated_decoder(folder)
    decoder = decoder_type(folder)
    if decoder not in _DECODERS:
        raise ModelError(
            f"{folder.name} has the decoder {text.get('architectures')} (model_type {decoder!r}), "
            f"which jaxmm does not support. InternVL runs with: {', '.join(_DECODERS)}."
        )
    if decoder == "phi3":
        text = as_phi3(text)
    elif decoder == "internlm2":  # Llama, but for its tensors' names and the order of q, k and v
        text = {**text, "model_type": "llama", "attention_bias": text.get("bias", True)}
        text.pop("attn_implementation", None)
    # Published files leave out the top-level key, whose default would tie two different tensors.
    tied = {"tie_word_embeddings": text.get("tie_word_embeddings", False)}
    if not is_original(folder):
        return folder.parse({**tied, **config, "text_config": text})

    given = config.get("vision_config") or {}
    vision = {key: given.get(key, default) for key, default in _ORIGINAL_VISION.items()}
    require("an InternViT", given, use_moe=False)
    require(
        "an InternVL",
        {"ps_version": "v1", **config},
        ps_version="v2",
        force_image_size=vision["image_size"],
        pad2square=False,
        use_backbone_lora=0,
        use_llm_lora=0,
    )
    vision["attention_bias"] = vision.pop("qkv_bias")
    vision["use_qk_norm"] = vision.pop("qk_normalization")
    return folder.parse(
        {
            "model_type": "internvl",
            "vision_config": vision,
            "text_config": text,
            "downsample_ratio": config.get("downsample_ratio", 0.5),
            "vision_feature_layer": config.get("select_layer", -1),
            **tied,
        }
    )
