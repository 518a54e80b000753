"""Reads the configs of the models that have Pixtral's tower."""

from jaxmm.model_files.folder import ModelFolder


def is_lighton(folder: ModelFolder) -> bool:
    """The published LightOnOCR calls itself mistral3, so only its architecture tells."""
    stated = folder.read("config.json")
    names = [stated.get("model_type"), *(stated.get("architectures") or ())]
    return any(str(name).lower().startswith("lighton") for name in names)


def is_tied(folder: ModelFolder) -> bool:
    """Mistral Small leaves out the top-level key, whose default would tie two different tensors."""
    in_decoder = folder.config.text_config.tie_word_embeddings
    return folder.read("config.json").get("tie_word_embeddings", in_decoder)
