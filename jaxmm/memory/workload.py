"""How many requests of a given shape a plan holds at once."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from jaxmm.common.units import PAGE
from jaxmm.errors import SettingsError
from jaxmm.media.parts import AUDIO, IMAGE, VIDEO
from jaxmm.memory.plan import Plan
from jaxmm.ops.paging import Paging

EXAMPLE = "image=1920x1080,in=200,out=300"
_SIZE = r"0*([1-9]\d{0,8})"
_IMAGES = re.compile(rf"(?:image=)?(?:{_SIZE}x)?{_SIZE}x{_SIZE}")
_VIDEO = re.compile(r"video=([1-9]\d{0,4})x([1-9]\d{0,4})x([1-9]\d{0,5})s?")
_AUDIO = re.compile(r"audio=([1-9]\d{0,5})s?")
_TOKENS = re.compile(r"(in|out|cached)(?:put)?=(\d{1,9})")
_COUNT = re.compile(r"(n|total)=([1-9]\d{0,11})")
_AMOUNT = re.compile(r"(hours|rate|first_token)=(\d{1,6}(?:\.\d{1,6})?|\.\d{1,6})")
_MOST_AT_ONCE = 8192  # eight servers, each with the most that one host streams
_NEEDS = {"hours": "total", "first_token": "rate"}
_CONFLICTS = ("n", "hours"), ("n", "rate"), ("total", "rate")


class RequestShape(NamedTuple):
    images: tuple[tuple[int, int, int], ...]  # each a count, a width and a height
    input_tokens: int  # of text
    output_tokens: int
    at_once: int | None = None  # how many the user wants to serve; None for as many as fit
    videos: tuple[tuple[int, ...], ...] = ()  # each a width, a height and seconds
    audio_seconds: tuple[int, ...] = ()
    cached_tokens: int = 0  # with which every prompt starts; they are among its other tokens
    total: int | None = None  # of a backlog
    deadline_hours: float | None = None
    rate: float | None = None  # of arrivals, a second
    first_token_seconds: float | None = None  # the target for their 95th percentile

    @classmethod
    def parse(cls, text: str) -> Self:
        """From --workload: the numbers by their keys, and any number of media.

        Those are `image=[COUNTx]WIDTHxHEIGHT`, `video=WIDTHxHEIGHTxSECONDSs` and `audio=SECONDSs`.
        """
        images = []
        videos = []
        audio = []
        numbers: dict[str, Any] = {"in": 0, "out": 0, "cached": 0}
        for item in text.lower().replace(" ", "").split(","):
            if match := _IMAGES.fullmatch(item):
                count, width, height = map(int, match.groups(default="1"))
                images.append((count, width, height))
            elif match := _VIDEO.fullmatch(item):
                videos.append(tuple(map(int, match.groups())))
            elif match := _AUDIO.fullmatch(item):
                audio.append(int(match[1]))
            elif match := _TOKENS.fullmatch(item) or _COUNT.fullmatch(item):
                numbers[match[1]] = int(match[2])
            elif (match := _AMOUNT.fullmatch(item)) and float(match[2]):
                numbers[match[1]] = float(match[2])
            else:
                raise SettingsError(
                    f"--workload is like {EXAMPLE},n=50, and may have video=1280x720x60s, "
                    "audio=60s, cached=100, total=100000,hours=8 or rate=2,first_token=1.5. "
                    f"It cannot hold {item!r:.40}."
                )
        _check_traffic(numbers)
        has_size = images or videos or audio or numbers["in"] or numbers["out"]
        if numbers.keys() & {"total", "rate"} and not has_size:
            raise SettingsError(f"--workload also needs the size of a request, like {EXAMPLE}.")
        return cls(
            images=tuple(images),
            input_tokens=numbers["in"],
            output_tokens=numbers["out"],
            at_once=numbers.get("n"),
            videos=tuple(videos),
            audio_seconds=tuple(audio),
            cached_tokens=numbers["cached"],
            total=numbers.get("total"),
            deadline_hours=numbers.get("hours"),
            rate=numbers.get("rate"),
            first_token_seconds=numbers.get("first_token"),
        )

    @property
    def asks_for_cards(self) -> bool:
        """Otherwise it asks how many requests one plan holds."""
        return bool(self.at_once or self.total or self.rate)

    @property
    def needs_speed(self) -> bool:
        """Whether the count of its cards rests on an estimate of their speed."""
        return bool(self.deadline_hours or self.rate)

    @property
    def counts(self) -> dict[str, int]:
        """Of each kind of media."""
        images = sum(count for count, *_ in self.images)
        return {IMAGE: images, VIDEO: len(self.videos), AUDIO: len(self.audio_seconds)}

    def __str__(self) -> str:
        parts = [
            f"{count} {'images' if count > 1 else 'image'} of {width}x{height}"
            for count, width, height in self.images
        ]
        parts += ["a video of {}x{} for {:,} s".format(*video) for video in self.videos]
        parts += [f"{seconds:,} s of audio" for seconds in self.audio_seconds]
        parts += [f"{self.input_tokens:,} tokens in", f"{self.output_tokens:,} out"]
        if self.cached_tokens:
            parts.append(f"the first {self.cached_tokens:,} cached")
        return ", ".join(parts)


def _check_traffic(numbers: Mapping[str, Any]) -> None:
    if numbers.get("n", 0) > _MOST_AT_ONCE:
        raise SettingsError(
            f"In --workload, n is how many requests run at once, up to {_MOST_AT_ONCE:,}. For a "
            f"backlog, write total={numbers['n']}, and add hours=8 for a deadline."
        )
    for key, needed in _NEEDS.items():
        if key in numbers and needed not in numbers:
            raise SettingsError(f"In --workload, {key}= needs {needed}=.")
    for key, other in _CONFLICTS:
        if key in numbers and other in numbers:
            raise SettingsError(f"One --workload cannot have both {key}= and {other}=.")


class Occupancy(NamedTuple):
    workload: str
    image_tokens: int
    tokens: int  # of one request, as it ends
    requests: int  # at once
    limited_by: str
    video_tokens: int = 0
    audio_tokens: int = 0
    cached_tokens: int = 0  # that they share, and do not compute

    def __str__(self) -> str:
        return (
            f"{self.requests:,} requests at once, limited by {self.limited_by}. Each has "
            f"{self.workload}: {self.tokens:,} tokens."
        )


def occupancy(
    plan: Plan,
    shape: RequestShape,
    media_tokens: Mapping[str, int],
    max_parts: Mapping[str, int],
    paging: Paging,
    chunk: int,
) -> Occupancy:
    """Both mappings are by the kind of media. A prefill's window needs room for a `chunk`."""
    prompt = sum(media_tokens.values()) + shape.input_tokens
    tokens = max(1, prompt + shape.output_tokens)
    # A hit is of whole pages, and a prompt's last token is always computed.
    hit = min(shape.cached_tokens, max(0, prompt - 1)) // PAGE * PAGE if plan.prefix_caching else 0
    pages = paging.pages_for(tokens)
    shared = shared_pages(paging, hit)
    for_one_prefill = paging.pages_for(tokens, chunk) - pages
    bounds = {
        "--max-num-seqs": plan.max_num_seqs,
        "the KV cache": (plan.kv_cache_tokens // PAGE - for_one_prefill - shared)
        // (pages - shared),
    }
    if not plan.fits:
        bounds = {"the memory": 0}
    elif tokens > plan.max_model_len:
        bounds = {"the context": 0}
    elif any(shape.counts[kind] > most for kind, most in max_parts.items()):
        bounds = {"--limit-mm-per-prompt": 0}
    limit = min(bounds, key=bounds.__getitem__)
    images, video, audio = (media_tokens.get(kind, 0) for kind in (IMAGE, VIDEO, AUDIO))
    return Occupancy(str(shape), images, tokens, bounds[limit], limit, video, audio, hit)


def shared_pages(paging: Paging, cached_tokens: int) -> int:
    """Each request's sliding window moves on from the prefix, so only the full layers share it."""
    return cached_tokens // PAGE if paging.has_full_layers else 0
