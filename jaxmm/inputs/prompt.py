"""Turns a conversation into a prompt, and refuses one that can never fit before decoding it."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxmm.errors import RequestError
from jaxmm.inputs.messages import ImagePart, Messages, parse_messages
from jaxmm.inputs.picture import Picture
from jaxmm.inputs.rule import Crop, ImageLayout, ImageRule, ImageSizing
from jaxmm.inputs.tokenizer import Tokenizer


@dataclass(frozen=True)
class PromptImage:
    digest: bytes  # of the pixels as the model sees them, so it covers every size setting
    crops: list[Crop]
    indices: np.ndarray  # the token that each embedding replaces, ascending; text may lie between
    order: np.ndarray  # which of the tower's output rows each embedding is
    rows: int  # how many rows that output has

    @property
    def start(self) -> int:
        return int(self.indices[0])

    @property
    def end(self) -> int:
        return int(self.indices[-1]) + 1

    @property
    def patches(self) -> int:
        return sum(len(crop.pixels) for crop in self.crops)


class Prompt(NamedTuple):
    token_ids: list[int]
    positions: np.ndarray  # int32[3, tokens]
    images: list[PromptImage]


@dataclass(frozen=True)
class PromptBuilder:
    tokenizer: Tokenizer
    rule: ImageRule
    max_model_len: int
    max_image_tokens: int
    processor_kwargs: Mapping[str, Any]
    max_images: int | None = None

    def build(
        self,
        messages: Messages,
        max_tokens: int | None = None,
        max_image_tokens: int | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        asked = self.rule.sizing(max_image_tokens, mm_processor_kwargs)
        turns, parts = parse_messages(messages)
        if self.max_images is not None and len(parts) > self.max_images:
            raise RequestError(
                f"At most {self.max_images} image(s) may be provided in one prompt, not "
                f"{len(parts)} (--limit-mm-per-prompt)."
            )
        pictures, layouts = [], []
        for part in parts:
            with _naming(part):
                pictures.append(Picture(part.source))
                layouts.append(self._layout(pictures[-1], part, asked))

        token_ids = self.tokenizer.encode_chat(turns, [*map(self.rule.markup, layouts)])
        counts = [layout.embeddings for layout in layouts]
        self._check_length(len(token_ids), sum(counts), max_tokens)
        slots = np.flatnonzero(np.asarray(token_ids) == self.tokenizer.image_token_id)
        if len(slots) != sum(counts):
            raise RequestError(f"The prompt has {len(slots)} image slots, not {sum(counts)}.")
        placed = list(zip(np.split(slots, np.cumsum(counts)), layouts, strict=False))

        images = []
        for part, (indices, layout) in zip(parts, placed, strict=True):
            with _naming(part):  # popped, so that only one full-size picture is held at a time
                crops = self.rule.crops(pictures.pop(0).decode(), layout)
            rows = sum(len(crop.pixels) for crop in crops) // self.rule.patches_per_row
            order = self.rule.order(layout)
            images.append(PromptImage(_digest(crops, order), crops, indices, order, rows))
        return Prompt(token_ids, self.rule.positions(len(token_ids), placed), images)

    def _layout(self, picture: Picture, part: ImagePart, asked: ImageSizing) -> ImageLayout:
        """An image's own settings come before the request's, and those before the server's."""
        own = self.rule.sizing(part.max_image_tokens, {"max_dynamic_patch": part.max_dynamic_patch})
        cap, kwargs = own.max_tokens or asked.max_tokens, {**asked.kwargs, **own.kwargs}
        merged = {**self.processor_kwargs, **kwargs}
        if part.detail == "low":
            cap = min(cap or self.max_image_tokens, self.rule.low_detail_embeddings)
        # Explicit settings are refused, never overruled. A floor leaves the ceiling to the plan.
        if cap is None and all(key.startswith("min_") for key in kwargs):
            cap = self.max_image_tokens
            if kwargs:
                self._planned(self.rule.layout(1, 1, ImageSizing(None, merged)))
        return self._planned(self.rule.layout(*picture.size, ImageSizing(cap, merged)))

    def _planned(self, layout: ImageLayout) -> ImageLayout:
        if layout.embeddings > self.max_image_tokens:
            raise RequestError(
                f"the request's settings make this image {layout.embeddings} tokens, but memory "
                f"was planned for {self.max_image_tokens} an image (--max-image-tokens)"
            )
        return layout

    def _check_length(self, tokens: int, image_tokens: int, max_tokens: int | None) -> None:
        output = max_tokens or 1
        if tokens + output > self.max_model_len:
            raise RequestError(
                f"This model's maximum context length is {self.max_model_len} tokens. "
                f"The request needs {tokens + output}: {tokens - image_tokens} of text, "
                f"{image_tokens} of images and {output} of output. Shorten it, lower "
                "max_image_tokens or max_tokens, or raise --max-model-len."
            )


@contextmanager
def _naming(part: ImagePart) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{part.where}: {str(error).removesuffix('.')}.") from error.__cause__


def _digest(crops: list[Crop], order: np.ndarray) -> bytes:
    digest = hashlib.sha256(order.tobytes())
    for crop in crops:
        for array in crop:
            digest.update(np.ascontiguousarray(array).data)
    return digest.digest()
