"""Times the host's work, and counts a GPU's padding, with the device stubbed out.

Usage: scripts/run python scripts/measurements/host_times.py
"""

import base64
import io
import json
import random
import statistics
import tempfile
import time
import tracemalloc
from collections import Counter
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from jaxmm import RawPrompt, SamplingParams
from jaxmm.bench.workloads import photo_part, sessions
from jaxmm.chat.messages import parse_prompt
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.intake.defaults import Defaults
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.opening import open_part
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.decoders import Decoders
from jaxmm.media.processor import VISION, CropSizes
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.qwen.processor import QwenProcessor
from jaxmm.ops.sampling_rows import SAMPLED
from jaxmm.params import PromptOptions
from jaxmm.scheduler.buckets import choose_buckets
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.packing import pack_text
from jaxmm.scheduler.scheduler import Scheduler
from jaxmm.scheduler.vision_packing import pack_vision, placed_crops

DECODERS = Decoders()


def qwen_job_builder():
    """Qwen2.5-VL's resize rule, with a token for each byte of text."""
    with tempfile.TemporaryDirectory() as path:
        Path(path, "config.json").write_text(json.dumps({"model_type": "qwen2_5_vl"}))
        rule = QwenProcessor(ModelFolder(path))
    return JobBuilder(
        PromptBuilder(Tokenizer.of_bytes(Processors(rule)), Processors(rule), 2**20, 16384, {}),
        Defaults({}),
        1000,
    )


def job_for(builder, prompt, length):
    params = SamplingParams(max_tokens=length, ignore_eos=True)
    conversation = parse_prompt(prompt)
    opened = conversation.with_media([open_part(part, DECODERS) for part in conversation.media])
    return builder.build(opened, params, PromptOptions(), 0)[0]


def gpu_engine(requests):
    """The scheduler and the buckets that a GPU gets by default."""
    crops = CropSizes(min_patches=4, max_patches=65536, patches_per_row=Fraction(4))
    buckets = choose_buckets(gpu=True, requests=requests, step_tokens=4096, crops={VISION: crops})
    return Scheduler(SchedulerLimits(requests, 4096, 65536, 100_000, 16384 + 4096)), buckets


def step_milliseconds(builder, count):
    """Medians for schedule, pack and update, and for turning the tokens into streamed text."""
    scheduler, buckets = gpu_engine(count)
    rng = random.Random(0)
    jobs = {}
    for _ in range(count):
        job = job_for(builder, RawPrompt(rng.choices(range(256), k=rng.randrange(50, 400))), 999)
        scheduler.add(job.request)
        jobs[job.request] = job
    sampled = np.zeros(count, SAMPLED)
    times = []
    while len(times) < 200:
        began = time.perf_counter()
        step = scheduler.schedule()
        pack_text(step, buckets)
        requests = step.sampling
        for request in requests:
            scheduler.append(request, 97)
        updated = time.perf_counter()
        for row, request in enumerate(requests):
            jobs[request].accept(sampled, row)
        if len(step.decodes) == count:
            times.append((updated - began, time.perf_counter() - updated))
    return [1000 * statistics.median(column) for column in zip(*times, strict=True)]


def padding(builder, workload, count=48, concurrency=32):
    """Of tokens and of patches. A client sends its next request as soon as it has a reply."""
    scheduler, buckets = gpu_engine(256)
    work = Counter()
    waiting = iter(sessions(workload, count, 0, None))
    owners = {}

    def send(session, history):
        messages = [*history, {"role": "user", "content": session.turns[len(history) // 2]}]
        request = job_for(builder, messages, session.output_tokens).request
        owners[request] = session, messages
        scheduler.add(request)

    for _, session in zip(range(concurrency), waiting, strict=False):
        send(session, [])
    while owners:
        step = scheduler.schedule()
        crops, calls = (
            placed_crops(step.encodes, buckets.encoders[VISION]),
            pack_text(step, buckets),
        )
        patches = sum(placed.image.patches for placed in step.encodes)
        padded = sum(bucket.tokens for bucket, _ in calls)
        work.update(tokens=step.tokens, padded_tokens=padded, patches=patches)
        while crops:
            taken, pixels, _ = pack_vision(crops, buckets.encoders[VISION], buckets.most_patches)
            work["padded_patches"] += len(pixels)
            del crops[:taken]
        for request in step.sampling:
            scheduler.append(request, 97)
            if len(request.token_ids) == request.max_length:
                scheduler.finish(request)
                session, messages = owners.pop(request)
                if len(messages) // 2 + 1 < len(session.turns):
                    send(
                        session,
                        [*messages, {"role": "assistant", "content": "a" * session.output_tokens}],
                    )
                elif session := next(waiting, None):
                    send(session, [])
    return [1 - work[kind] / work[f"padded_{kind}"] for kind in ("tokens", "patches")]


def image_milliseconds(builder):
    """From a JPEG to the model's input: ours, transformers', and their largest difference."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    data = base64.b64decode(
        photo_part(random.Random(0), 1800, 1200)["image_url"]["url"].split(",")[1]
    )
    processor = Qwen2VLImageProcessorPil(min_pixels=3136, max_pixels=12845056)
    ways = (
        lambda: job_for(builder, RawPrompt("<|image_pad|>", [data]), 1).request.prompt.images[0],
        lambda: processor(Image.open(io.BytesIO(data)))["pixel_values"],
    )
    times = [[_seconds(way) for way in ways] for _ in range(9)]
    image, theirs = (way() for way in ways)
    pixels = image.crops[0].pixels.reshape(image.rows, 4, 14, 14, 3)[image.order]
    ours = (pixels / 255 - processor.image_mean) / processor.image_std
    theirs = np.asarray(theirs).reshape(-1, 4, 3, 2, 14, 14)[:, :, :, 0].transpose(0, 1, 3, 4, 2)
    medians = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    return *medians, np.abs(ours - theirs).max()


def growth(builder, scale):
    """Milliseconds and peak MiB to prepare, schedule and pack a prompt of images and text."""
    rng, images = random.Random(0), 20 * scale
    parts = [photo_part(rng, 224, 224) for _ in range(images)]
    text = {"type": "text", "text": "a" * 400}
    messages = [{"role": "user", "content": [text, part]} for part in parts]

    def work():
        scheduler, buckets = gpu_engine(256)
        scheduler.add(request := job_for(builder, messages, 1).request)
        while not request.decoding:
            step = scheduler.schedule()
            pack_text(step, buckets)
            crops = placed_crops(step.encodes, buckets.encoders[VISION])
            while crops:
                del crops[
                    : pack_vision(crops, buckets.encoders[VISION], buckets.most_patches).crops
                ]
        return request.prompt_length

    seconds = statistics.median(_seconds(work) for _ in range(5))
    tracemalloc.start()
    tokens, peak = work(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return images, tokens, 1000 * seconds, peak / 2**20


def _seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


if __name__ == "__main__":
    builder = qwen_job_builder()
    for count in (256, 2560):
        line = "{} requests: {:.2f} ms to schedule, pack and update, {:.2f} ms for their text"
        print(line.format(count, *step_milliseconds(builder, count)))
    line = "An 1800x1200 JPEG: {:.0f} ms, transformers {:.0f} ms, largest difference {:.0e}"
    print(line.format(*image_milliseconds(builder)))
    for scale in (1, 10, 100):
        print("{} images in {:,} tokens: {:.0f} ms, {:.1f} MiB".format(*growth(builder, scale)))
    for workload in ("captioning", "documents", "many-images", "screenshots"):
        print(
            "{}: {:.1%} of tokens and {:.1%} of patches are padding".format(
                workload, *padding(builder, workload)
            )
        )
