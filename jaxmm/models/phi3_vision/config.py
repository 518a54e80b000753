"""Reads Phi-3-vision's config, for which transformers has no class, as CLIP's and Phi-3's."""

from typing import Any

from jaxmm.model_files.folder import ModelFolder, require

MERGE = 2
SEPARATORS = 2  # rows that the tower adds to each crop: a line's end, then the divider
# The whole view overshoots 0 to 255 at sharp edges, so this family's pixels are fixed-point int16.
STEPS_PER_LEVEL = 64
# The config only names its tower, openai/clip-vit-large-patch14-336.
_CLIP = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
}


def clip_config(folder: ModelFolder) -> Any:
    """A `vision_config` in config.json overrides the published sizes, as a small model needs."""
    given = folder.read("config.json").get("vision_config", {})
    return folder.parse({**_CLIP, **given, "model_type": "clip_vision_model"})


def text_config(folder: ModelFolder) -> Any:
    return folder.parse(as_phi3(folder.read("config.json")))


def as_phi3(stated: dict[str, Any]) -> dict[str, Any]:
    """A config of Microsoft's own code, in the spelling of transformers."""
    config: dict[str, Any] = {**stated, "model_type": "phi3", "_attn_implementation": None}
    config.pop("attn_implementation", None)
    scaling = config.get("rope_scaling")
    if scaling:  # transformers 5.17 looks for the length only here
        key = "original_max_position_embeddings"
        config["rope_scaling"] = {key: config.get(key, 4096), **scaling}
    return config


def check_image_options(folder: ModelFolder) -> None:
    """Refuses any tower or HD transform but the published one."""
    config = folder.read("config.json")
    require(
        "a Phi-3-vision",
        {**config.get("embd_layer", {}), **config.get("img_processor", {})},
        model_name="openai/clip-vit-large-patch14-336",
        layer_idx=-2,
        type_feature="patch",
        projection_cls="mlp",
        hd_transform_order="sub_glb",
        use_hd_transform=True,
        with_learnable_separator=True,
    )
