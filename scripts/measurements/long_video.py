"""The time and the host memory that preparing a 720p video takes, at one minute and at ten.

  python -m scripts.measurements.long_video MODEL [--frames N] [--key-seconds S]

MODEL needs only its configs. Memory is the peak, over this process and its decoders together, of
the proportional set size.
"""

import argparse
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from jaxmm.chat.messages import parse_prompt
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.engine.setup import open_model
from jaxmm.intake.opening import open_part
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.decoders import Decoders
from jaxmm.options.settings import Settings
from jaxmm.params import PromptOptions

FPS = 30
SCENE_SECONDS = 60
MIB = 2**20


def write_scene(path, key_seconds):
    """A minute's pan over blurred noise, in H.264 with B-frames at 2.5 Mbit/s."""
    noise = np.random.default_rng(0).integers(0, 256, (90, 1060, 3), np.uint8)
    scene = np.asarray(Image.fromarray(noise).resize((8480, 720), Image.Resampling.BICUBIC))
    options = {"preset": "superfast", "g": str(round(key_seconds * FPS)), "b": "2500k"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FPS, options, width=1280, height=720)
        for left in range(0, 4 * FPS * SCENE_SECONDS, 4):
            frame = av.VideoFrame.from_ndarray(scene[:, left : left + 1280], "rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def write_repeated(scene, path, times):
    with av.open(str(path), "w") as container:
        stream = None
        for repeat in range(times):
            with av.open(str(scene)) as source:
                stream = stream or container.add_stream_from_template(source.streams.video[0])
                for packet in source.demux():
                    if packet.size:
                        shift = int(repeat * SCENE_SECONDS / packet.time_base)
                        packet.pts += shift
                        packet.dts += shift
                        packet.stream = stream
                        container.mux(packet)


def memory_now():
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def measure(builder, decoders, path, frames):
    """The file goes in as bytes, as a server gets it."""
    done = threading.Event()
    peaks = [memory_now()]

    def watch():
        while not done.wait(0.1):
            peaks.append(memory_now())

    threading.Thread(target=watch).start()
    began = time.perf_counter()
    part = {"type": "video", "video": path.read_bytes(), "num_frames": frames}
    conversation = parse_prompt([{"role": "user", "content": [part]}])
    opened = conversation.with_media([open_part(conversation.media[0], decoders)])
    prompt = builder.decode(builder.measure(opened, PromptOptions()))
    seconds = time.perf_counter() - began
    done.set()
    print(
        f"{path.stem}, {path.stat().st_size / MIB:.0f} MiB, {frames or 'default'} frames: "
        f"{len(prompt.token_ids):,} tokens in {seconds:.1f} s; memory rose from "
        f"{peaks[0] / MIB:.0f} to {max(peaks) / MIB:.0f} MiB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--frames", type=int, action="append", help="Default: 32 and 120.")
    parser.add_argument("--key-seconds", type=float, default=2, help="Between key frames.")
    arguments = parser.parse_args()
    processors = open_model(arguments.model, Settings()).processors
    builder = PromptBuilder(Tokenizer.of_bytes(processors), processors, 262_144, 16_384, {})
    decoders = Decoders()
    with tempfile.TemporaryDirectory() as folder:
        short = Path(folder, "one minute.mp4")
        long = Path(folder, "ten minutes.mp4")
        write_scene(short, arguments.key_seconds)
        write_repeated(short, long, 10)
        measure(builder, decoders, short, 2)  # which starts the decoders
        for frames in arguments.frames or (32, 120):
            measure(builder, decoders, short, frames)
            measure(builder, decoders, long, frames)
        measure(builder, decoders, long, None)


if __name__ == "__main__":
    main()
