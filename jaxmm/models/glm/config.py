"""Reads the GLM models' configs."""

from typing import Any

from jaxmm.model_files.folder import ModelFolder


def read_config(folder: ModelFolder) -> Any:
    """GLM-4.1V's first config, which its fine-tunes keep, has the decoder's keys at its top."""
    stated = folder.read("config.json")
    if "text_config" in stated or "hidden_size" not in stated:
        return folder.config
    text = {key: value for key, value in stated.items() if key != "vision_config"}
    return folder.parse({**stated, "text_config": text | {"model_type": "glm4v_text"}})


def is_ocr(config: Any) -> bool:
    return config.model_type == "glm_ocr"


def has_later_processor(folder: ModelFolder) -> bool:
    """Whether it is GLM-4.6V, whose config may be GLM-4.1V's in all but its processor's name."""
    files = folder.read("processor_config.json"), folder.image_settings, folder.video_settings
    is_named = any(file.get("processor_class") == "Glm46VProcessor" for file in files)
    return is_named or folder.read("config.json")["model_type"] == "glm46v"
