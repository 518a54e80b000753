"""How to ask each model for a page, and how its answer becomes Markdown."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxmm.errors import SettingsError
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.mistral3.config import is_lighton

_FOR_ANY_MODEL = (
    "Transcribe this page as Markdown, in reading order. Copy all of its text exactly, in its own "
    "language. Write headings with #, tables as Markdown tables and formulas in LaTeX. Add no "
    "comment of your own. If the page is blank, write nothing."
)
_TRAINED_PROMPTS = {  # by config.json's model_type
    "glm_ocr": "Text Recognition:",
    "lighton_ocr": "",
    "paddleocr_vl": "OCR:",
}
_OPENING_FENCE = re.compile(r"(`{3,})(?:markdown|md)\n")
_OLMOCR_HEADER = re.compile(r"\A---\nprimary_language:.*?\n---(\n|\Z)", re.DOTALL)


class Recipe(NamedTuple):
    prompt: str  # which is empty for a model that takes the page alone
    to_markdown: Callable[[str], str]


def recipe_for(model: str, settings: Mapping[str, Any]) -> Recipe:
    """A model is known by its files, so a fine-tune under any name is known too."""
    folder = ModelFolder(model, revision=settings.get("revision"), adapter=settings.get("adapter"))
    if _writes_doctags(folder):
        return Recipe("Convert this page to docling.", _doctags_converter())
    kind = (
        "lighton_ocr" if is_lighton(folder) else str(folder.read("config.json").get("model_type"))
    )
    return Recipe(_TRAINED_PROMPTS.get(kind, _FOR_ANY_MODEL), unwrapped)


def _writes_doctags(folder: ModelFolder) -> bool:
    folder.fetch_tokenizer()
    added = folder.tokenizer_files.read("tokenizer.json").get("added_tokens", [])
    return any(token["content"] == "<doctag>" for token in added)


def _doctags_converter() -> Callable[[str], str]:
    try:
        from jaxmm.batch.doctags import to_markdown
    except ImportError:
        raise SettingsError(
            "This model writes DocTags, so --markdown needs the docling extra. In jaxmm's folder: "
            'pip install ".[docling]"'
        ) from None
    return to_markdown


def unwrapped(answer: str) -> str:
    """Without what models put around a page: a code fence, or olmOCR's notes on its layout."""
    answer = _OLMOCR_HEADER.sub("", answer.strip()).strip()
    if opening := _OPENING_FENCE.match(answer):
        inside, closing = answer[opening.end() :], f"\n{opening[1]}"
        if inside.endswith(closing) or closing not in inside:  # the second, if it was cut off
            return inside.removesuffix(closing)
    return answer
