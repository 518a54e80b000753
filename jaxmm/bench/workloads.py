"""Seeded workloads: sessions of one or more turns, with pictures drawn on the spot."""

import base64
import io
import random
import wave
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

_WORDS = "the a total invoice date item price order table report figure north value account".split()  # noqa: SIM905


class Session(NamedTuple):
    turns: list[list[dict[str, Any]]]  # each user message's parts; replies go between them
    output_tokens: int  # of each reply


def _photo(rng: random.Random, width: int, height: int) -> Image.Image:
    """Smooth colour under grain, which costs a JPEG decoder what a photograph does."""
    noise = np.random.default_rng(rng.getrandbits(32))
    coarse = Image.fromarray(noise.integers(0, 240, (9, 12, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))
    return Image.fromarray(np.minimum(smooth, 239) + noise.integers(0, 16, smooth.shape, np.uint8))


def _text_page(rng: random.Random, width: int, height: int) -> Image.Image:
    page = Image.new("RGB", (width, height), "white")
    for top in range(40, height - 40, 36):
        line = " ".join(rng.choices(_WORDS, k=width // 70))
        ImageDraw.Draw(page).text((40, top), line, "black", font_size=20)
    return page


def _media_part(kind: str, container: str, data: io.BytesIO) -> dict[str, Any]:
    url = f"data:{kind}/{container};base64,{base64.b64encode(data.getvalue()).decode()}"
    return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def _image_part(image: Image.Image, container: str) -> dict[str, Any]:
    data = io.BytesIO()
    image.save(data, container, quality=90)
    return _media_part("image", container, data)


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}


def photo_part(rng: random.Random, width: int, height: int) -> dict[str, Any]:
    return _image_part(_photo(rng, width, height), "jpeg")


def _captioning(rng: random.Random) -> Session:
    size = rng.choice([(640, 480), (640, 427), (480, 640), (500, 375), (640, 360)])
    return Session([[photo_part(rng, *size), _text("Describe this image in one sentence.")]], 64)


def _documents(rng: random.Random) -> Session:
    page = _text_page(rng, *rng.choice([(1240, 1754), (1275, 1650)]))  # A4 and Letter at 150 dpi
    return Session([[_image_part(page, "png"), _text("Transcribe this page as Markdown.")]], 256)


def _many_images(rng: random.Random) -> Session:
    photos = [photo_part(rng, rng.randrange(224, 448), rng.randrange(224, 448)) for _ in range(8)]
    return Session([[*photos, _text("Which of these images are alike, and how?")]], 64)


def _screenshots(rng: random.Random) -> Session:
    turns = [
        [
            _image_part(_text_page(rng, 1280, 720), "png"),
            _text(f"Step {step}: what should I click next?"),
        ]
        for step in range(1, 5)
    ]
    return Session(turns, 32)


def _videos(rng: random.Random) -> Session:
    """Ten seconds of a pan across a photograph, at 640x360."""
    import av

    scene = np.asarray(_photo(rng, 1120, 360))
    data = io.BytesIO()
    with av.open(data, "w", "mp4") as container:
        stream = container.add_stream("libx264", 24, {"preset": "veryfast"}, width=640, height=360)
        for left in range(0, 480, 2):
            frame = av.VideoFrame.from_ndarray(scene[:, left : left + 640], "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return Session([[_media_part("video", "mp4", data), _text("What happens in this video?")]], 64)


def _audio(rng: random.Random) -> Session:
    """Thirty seconds of noise, which costs what speech does."""
    data = io.BytesIO()
    with wave.open(data, "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(rng.randbytes(2 * 30 * 16_000))
    return Session([[_media_part("audio", "wav", data), _text("Transcribe this.")]], 128)


WORKLOADS: dict[str, Callable[[random.Random], Session]] = {
    "captioning": _captioning,
    "documents": _documents,
    "many-images": _many_images,
    "screenshots": _screenshots,
    "videos": _videos,
    "audio": _audio,
}


def sessions(workload: str, count: int, seed: int, output_tokens: int | None) -> list[Session]:
    """No image repeats, so the caches help only where a session's turns share a history."""
    made = []
    for number in range(count):
        session = WORKLOADS[workload](random.Random(f"{workload} {seed} {number}"))
        made.append(session._replace(output_tokens=output_tokens or session.output_tokens))
    return made
