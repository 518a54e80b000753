"""The forecast of a benchmark's own sessions, to set beside its measurement."""

import base64
import io
from collections.abc import Sequence
from typing import Any, NamedTuple

from PIL import Image

from jaxmm.bench.workloads import Session
from jaxmm.cost.simulation import Simulation, blank_images, blank_prompt
from jaxmm.llm import AsyncLLM
from jaxmm.media.processor import ImageSizing
from jaxmm.memory.plan import Plan
from jaxmm.models.families import Blueprint


class PromptSize(NamedTuple):
    tokens: int
    images: list[tuple[int, int]]  # each one's width and height


async def measured_prompts(llm: AsyncLLM, sessions: Sequence[Session]) -> list[PromptSize]:
    """Of sessions that have one turn."""
    sizes = []
    for (parts,), _ in sessions:
        ids = await llm.tokenize([{"role": "user", "content": parts}])
        sizes.append(PromptSize(len(ids), [_size(part) for part in parts if "image_url" in part]))
    return sizes


def tokens_per_second(
    simulation: Simulation,
    blueprint: Blueprint,
    plan: Plan,
    sizes: Sequence[PromptSize],
    output_tokens: int,
    clients: int,
) -> float:
    processor = blueprint.processors.image
    assert processor
    sizing = ImageSizing(plan.max_image_tokens, {})
    prompts = (
        blank_prompt(
            blank_images(processor, [(1, processor.layout(*size, sizing)) for size in images]),
            tokens,
        )
        for tokens, images in sizes
    )
    seconds = max(each.finished for each in simulation.run(prompts, output_tokens, clients))
    return len(sizes) * output_tokens / seconds


def _size(part: dict[str, Any]) -> tuple[int, int]:
    _, _, data = part["image_url"]["url"].partition(",")
    return Image.open(io.BytesIO(base64.b64decode(data))).size
