"""Finds the pages that have nothing to read. Shown one, a model makes up a page of text."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jaxmm.batch.recipes import unwrapped
from jaxmm.batch.results import Record, fault_of, text_of

_GRAIN = 16  # of 255 levels. The paper of a scan varies by this much, and ink by more.
_NEARLY_BLANK = 0.002  # of the pixels, which is about a line of text
_EDGE = 0.02  # of a page's shorter side, within which a scanner may leave a dark line
_NEARLY_BLANK_TOKENS = 600
_NO_TEXT = re.compile(r"(\s|</?(?!picture>|chart>)\w+>|```(markdown|md)?)*")
BLANK_ANSWER = {
    "object": "chat.completion",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": ""}, "finish_reason": "stop"}
    ],
    "usage": {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0},
}


def ink_share(page: Image.Image) -> float:
    """The share of its pixels that differ from the paper, in the channel that has the most."""
    shares = []
    for counts in np.reshape(page.histogram(), (-1, 256)):
        paper = np.searchsorted(counts.cumsum(), counts.sum() / 2)
        shares.append(counts[abs(np.arange(256) - paper) > _GRAIN].sum() / counts.sum())
    return float(max(shares))


def is_nearly_blank(page: Image.Image) -> bool:
    return ink_share(ImageOps.crop(page, int(_EDGE * min(page.size)))) < _NEARLY_BLANK


def for_a_nearly_blank_page(body: Mapping[str, Any]) -> dict[str, Any]:
    """A short answer, and no other try, since other sampling would only make up other text."""
    return {
        "max_tokens": min(body["max_tokens"], _NEARLY_BLANK_TOKENS),
        "repetition_detection": None,
    }


def says_nothing(record: Record) -> bool:
    """Whether the model ended by itself, having written only marks that hold no text."""
    return fault_of(record) is None and bool(_NO_TEXT.fullmatch(unwrapped(text_of(record))))
