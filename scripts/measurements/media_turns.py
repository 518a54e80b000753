"""How long a small PDF takes to prepare, alone and while two long clips are being decoded.

  python -m scripts.measurements.media_turns MODEL

MODEL needs only its configs. The clips are five minutes of 720p H.264, and the PDF is one page.
It exits with status 1 if the PDF ever takes over three times as long as alone, plus half a second.
"""

import argparse
import asyncio
import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image, ImageDraw

from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.engine.setup import open_model
from jaxmm.intake.backlog import Backlog
from jaxmm.intake.defaults import Defaults
from jaxmm.intake.intake import CallOptions, Entry, Intake
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.intake.sender import Sender
from jaxmm.media.fetch import Fetcher
from jaxmm.options.settings import Settings
from jaxmm.params import PromptOptions, SamplingParams
from scripts.measurements.long_video import write_repeated, write_scene

TIMES = 10


def one_page():
    page = Image.new("1", (595, 842), "white")
    ImageDraw.Draw(page).text((50, 50), "Invoice 1234")
    data = io.BytesIO()
    page.save(data, "PDF")
    return data.getvalue()


async def prepare(intake, kind, source):
    conversation = intake.parse([{"role": "user", "content": [{"type": kind, kind: source}]}])
    entry = Entry(conversation, SamplingParams(), sender=Sender(object()))
    async with intake.prepared(entry, CallOptions(PromptOptions())):
        pass


async def seconds_for(intake, pdf):
    await asyncio.sleep(0.33)
    began = time.perf_counter()
    await prepare(intake, "file", pdf)
    return time.perf_counter() - began


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    processors = open_model(parser.parse_args().model, Settings()).processors
    prompts = PromptBuilder(Tokenizer.of_bytes(processors), processors, 262_144, 16_384, {})
    intake = Intake(JobBuilder(prompts, Defaults({}), 2**18), Fetcher([], None), Backlog(None))
    pdf = one_page()
    with tempfile.TemporaryDirectory() as folder:
        minute, clip = Path(folder, "minute.mp4"), Path(folder, "clip.mp4")
        write_scene(minute, key_seconds=2)
        write_repeated(minute, clip, 5)
        await seconds_for(intake, pdf)  # which starts the decoders
        alone = statistics.median([await seconds_for(intake, pdf) for _ in range(TIMES)])
        began = time.perf_counter()
        clips = [asyncio.create_task(prepare(intake, "video", clip)) for _ in range(2)]
        beside = [await seconds_for(intake, pdf) for _ in range(TIMES)]
        if any(each.done() for each in clips):
            sys.exit("A clip ended before the last PDF did.")
        await asyncio.gather(*clips)
    print(
        f"The PDF took {alone:.2f} s alone. Beside the clips it took a median of "
        f"{statistics.median(beside):.2f} s, and at most {max(beside):.2f} s. "
        f"The clips took {time.perf_counter() - began:.0f} s."
    )
    intake.close()
    sys.exit(max(beside) > 3 * alone + 0.5)


if __name__ == "__main__":
    asyncio.run(main())
