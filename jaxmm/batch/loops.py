"""Stops a page whose answer has begun to loop, and asks for it again with other sampling."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from jaxmm.batch.inputs import Retries
from jaxmm.batch.results import LOOPED, Record, fault_of, text_of

# A shorter pattern is found as a multiple of itself, so nothing under 200 tokens is a loop.
_IN_TEXT = {"min_pattern_size": 50, "max_pattern_size": 500, "min_count": 4}
# A table of equal cells repeats as a loop does, but a page cannot hold 5,000 tokens of them.
_IN_A_TABLE = {"min_pattern_size": 500, "max_pattern_size": 1000, "min_count": 10}
_CELL = re.compile(r"\||<td\b|<[fe]cel>| & ")  # of Markdown, HTML, DocTags and LaTeX
_TAIL_CHARACTERS = 200
_SAMPLINGS: tuple[dict[str, Any], ...] = (
    {},
    {"temperature": 0.4, "repetition_penalty": 1.05},
    {"temperature": 0.8, "repetition_penalty": 1.1},
)

# Asks with these options over the request's own. None if the file has changed.
type Ask = Callable[[dict[str, Any]], Awaitable[Record | None]]


def retries_for(given: dict[str, Any], retry_failed: bool) -> Retries:
    """`given` has only the request options that the user set."""
    # With a seed, a job that is resumed gives the same text. --retry-failed needs other text.
    seed = given.get("seed", None if retry_failed else 0)
    asks_for_more = retry_failed and "max_tokens" in given
    return Retries(seed, given.get("repetition_detection"), not asks_for_more)


async def without_loops(ask: Ask, retries: Retries) -> Record | None:
    """The first answer that ends by itself, or else the one with the request's own sampling."""
    detection = _IN_TEXT if retries.detection is None else retries.detection
    tries = 0
    looped = None
    for number, sampling in enumerate(_SAMPLINGS):
        if retries.seed is not None:
            sampling = {**sampling, "seed": retries.seed + number}
        record = await ask({**sampling, "repetition_detection": detection})
        tries += 1
        if record and detection is _IN_TEXT and _was_stopped_in_a_table(record):
            detection = _IN_A_TABLE
            record = await ask({**sampling, "repetition_detection": detection})
            tries += 1
        if record is None:
            return None
        fault = fault_of(record)
        if fault is None or (looped is None and fault != LOOPED):
            return {**record, "tries": tries}
        looped = looped or record
    assert looped
    return {**looped, "tries": tries}


def _was_stopped_in_a_table(record: Record) -> bool:
    return fault_of(record) == LOOPED and bool(_CELL.search(text_of(record)[-_TAIL_CHARACTERS:]))
