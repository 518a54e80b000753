"""How many requests of a given shape a plan holds at once."""

import re
from collections.abc import Mapping
from typing import NamedTuple, Self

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
_TOKENS = re.compile(r"(?P<side>in|out)(?:put)?=(?P<count>\d{1,9})")
_AT_ONCE = re.compile(r"n=([1-9]\d{0,8})")


class RequestShape(NamedTuple):
    images: tuple[tuple[int, int, int], ...]  # each a count, a width and a height
    input_tokens: int  # of text
    output_tokens: int
    at_once: int | None = None  # how many the user wants to serve; None for as many as fit
    videos: tuple[tuple[int, ...], ...] = ()  # each a width, a height and seconds
    audio_seconds: tuple[int, ...] = ()

    @classmethod
    def parse(cls, text: str) -> Self:
        """From --workload: `in`, `out`, `n`, and any number of media.

        Those are `image=[COUNTx]WIDTHxHEIGHT`, `video=WIDTHxHEIGHTxSECONDSs` and `audio=SECONDSs`.
        """
        images = []
        videos = []
        audio = []
        tokens = {"in": 0, "out": 0}
        at_once = None
        for item in text.lower().replace(" ", "").split(","):
            if match := _IMAGES.fullmatch(item):
                count, width, height = map(int, match.groups(default="1"))
                images.append((count, width, height))
            elif match := _VIDEO.fullmatch(item):
                videos.append(tuple(map(int, match.groups())))
            elif match := _AUDIO.fullmatch(item):
                audio.append(int(match[1]))
            elif match := _TOKENS.fullmatch(item):
                tokens[match["side"]] = int(match["count"])
            elif match := _AT_ONCE.fullmatch(item):
                at_once = int(match[1])
            else:
                raise SettingsError(
                    f"--workload is like {EXAMPLE},n=50, and may have video=1280x720x60s or "
                    f"audio=60s. It cannot hold {item!r:.40}."
                )
        return cls(tuple(images), tokens["in"], tokens["out"], at_once, tuple(videos), tuple(audio))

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
        return ", ".join(
            [*parts, f"{self.input_tokens:,} tokens in", f"{self.output_tokens:,} out"]
        )


class Occupancy(NamedTuple):
    workload: str
    image_tokens: int
    tokens: int  # of one request, as it ends
    requests: int  # at once, sharing no prefix
    limited_by: str
    video_tokens: int = 0
    audio_tokens: int = 0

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
    tokens = max(1, sum(media_tokens.values()) + shape.input_tokens + shape.output_tokens)
    pages = paging.pages_for(tokens)
    for_one_prefill = paging.pages_for(tokens, chunk) - pages
    bounds = {
        "--max-num-seqs": plan.max_num_seqs,
        "the KV cache": (plan.kv_cache_tokens // PAGE - for_one_prefill) // pages,
    }
    if not plan.fits:
        bounds = {"the memory": 0}
    elif tokens > plan.max_model_len:
        bounds = {"the context": 0}
    elif any(shape.counts[kind] > most for kind, most in max_parts.items()):
        bounds = {"--limit-mm-per-prompt": 0}
    limit = min(bounds, key=bounds.__getitem__)
    images, video, audio = (media_tokens.get(kind, 0) for kind in (IMAGE, VIDEO, AUDIO))
    return Occupancy(str(shape), images, tokens, bounds[limit], limit, video, audio)
