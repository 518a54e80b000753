"""Finds the pages that have nothing to read. Shown one, a model makes up a page of text."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

_GRAIN = 16  # of 255 levels. The paper of a scan varies by this much, and ink by more.
NEARLY_BLANK = 0.002  # of the pixels, which is about a line of text
_NEARLY_BLANK_TOKENS = 600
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


def for_a_nearly_blank_page(body: Mapping[str, Any]) -> dict[str, Any]:
    """A short answer, and no other try, since other sampling would only make up other text."""
    asked = body.get("max_completion_tokens") or body["max_tokens"]
    return {"max_completion_tokens": min(asked, _NEARLY_BLANK_TOKENS), "repetition_detection": None}
