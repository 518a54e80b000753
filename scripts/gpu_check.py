"""Everything that needs a card, with no network, weights or FastAPI, in two runs of 8 minutes.

    python scripts/gpu_check.py --out DIR
    python scripts/gpu_check.py --out DIR --parts speed

Each part runs in its own process under its own time limit, and rewrites DIR/PART.json after every
result, so a failure loses nothing else. With no GPU it rehearses the same code at tiny sizes.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from importlib.util import find_spec
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # it need not be installed

SECONDS = {"kernels": 110, "timings": 160, "memory": 200, "speed": 470}
GPU_TRIAL_SECONDS = 30  # so that one kernel that hangs leaves time for the rest
CPU_SECONDS = 600


def kernels(out):
    """Each kernel against the reference."""
    from jaxmm.bench.checks import check_kernels

    yield from _in_child(check_kernels)


def timings(out):
    """Each kernel beside its rivals and the card's limits."""
    from jaxmm.bench.kernels import time_kernels

    yield from _in_child(time_kernels)


def _in_child(rows):
    from jaxmm.bench.machine import Machine
    from jaxmm.tuning.child import Child

    with Child() as child:
        machine = Machine.find(child)
        problems = [*machine.problems, *filter(None, [machine.unavailable("triton")])]
        yield {**machine.to_dict(), "failure": " ".join(problems) or None}
        yield from rows(child, machine)


def memory(out):
    """Planned against measured peak memory, for dummy weights under the worst load."""
    os.environ.setdefault("JAXMM_CACHE_DIR", str(out / "cache"))
    os.environ.setdefault("JAXMM_TUNE_SECONDS", "0")  # default tiles only, to keep within the time

    import jax

    from jaxmm import LLM
    from jaxmm.memory.target import ALLOCATOR_BYTES, attached_gpu

    driver = attached_gpu()
    (out / "model").mkdir(exist_ok=True)
    (out / "model/config.json").write_text(json.dumps(_config(real=bool(driver))))
    free_before = driver.memory()[0] if driver else None
    small = {} if driver else {"max_num_seqs": 1, "max_num_batched_tokens": 32}
    started = time.monotonic()
    with LLM(out / "model", load_format="dummy", **small) as llm:
        plan = llm.plan
        yield {"plan": plan.to_dict(), "start_seconds": time.monotonic() - started}
        live = sum(array.nbytes for array in jax.live_arrays())
        yield _within("live arrays after start-up", live, plan.resident_bytes)

        started = time.monotonic()
        with _lowest_free_memory(driver) as lowest:
            requests = _worst_load(llm)
        stats = llm.stats
        yield {"requests": requests, "seconds": time.monotonic() - started, **vars(stats)}
        yield _within("compilations after start-up", stats.compilations_after_ready, 0)
        if driver:
            peak = jax.devices()[0].memory_stats()["peak_bytes_in_use"]
            exact = plan.total_bytes - plan.reserve_bytes
            in_pool = _within("peak in XLA's pool", peak, exact + ALLOCATOR_BYTES)
            yield {**in_pool, "planned_without_rounding": exact}
            yield _within("peak at the driver", free_before - min(lowest), plan.budget_bytes)


def _within(what, measured, planned):
    failure = f"{measured - planned} over the plan" if measured > planned else None
    return {"what": what, "measured": measured, "planned": planned, "failure": failure}


def _config(real):
    """The shape of a 2B SmolVLM, with grouped KV heads, or a toy."""
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    vision = dict(zip(keys, (1152, 4304, 27, 16) if real else (72, 64, 1, 1), strict=True))
    text = dict(zip(keys, (2048, 8192, 24, 16) if real else (64, 64, 1, 1), strict=True))
    text |= {"model_type": "llama", "vocab_size": 49280, "num_key_value_heads": 4 if real else 1}
    return {
        "model_type": "idefics3",
        "scale_factor": 3,
        "vision_config": {**vision, "patch_size": 14, "image_size": 378 if real else 42},
        "text_config": {**text, "max_position_embeddings": 16384 if real else 1024},
    }


def _worst_load(llm):
    """A full batch with the costliest sampling, largest images, and a prompt of a whole context."""
    import numpy as np
    from PIL import Image

    from jaxmm import SamplingParams

    def ask(*parts):
        return [{"role": "user", "content": list(parts)}]

    rng, plan = np.random.default_rng(0), llm.plan
    pictures = (Image.fromarray(rng.integers(0, 256, (99, 99, 3), np.uint8)) for _ in range(8))
    asks = [ask({"type": "text", "text": f"Question {i}"}) for i in range(plan.max_num_seqs)]
    asks += [ask({"type": "image", "image": picture}) for picture in pictures]
    asks.append(ask({"type": "text", "text": "x" * (plan.max_model_len - 100)}))
    params = [
        SamplingParams(max_tokens=8 + i % 48, top_p=0.9, top_k=50, logprobs=20, ignore_eos=True)
        for i in range(len(asks))
    ]
    return len(llm.chat(asks, params))


@contextlib.contextmanager
def _lowest_free_memory(driver):
    readings, done = [], threading.Event()

    def watch():
        while driver and not done.wait(0.02):
            readings.append(driver.memory()[0])

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()


def speed(out):
    """A model of Qwen2.5-VL-7B's shape: a lone decode step, and captioning beside transformers."""
    os.environ.setdefault("JAXMM_CACHE_DIR", str(out / "cache"))
    os.environ.setdefault("JAXMM_TUNE_SECONDS", "0")

    from compare_transformers import dummy_qwen, run_transformers

    from jaxmm import AsyncLLM
    from jaxmm.bench.baselines import copy_bytes_per_second
    from jaxmm.bench.load import run_library
    from jaxmm.bench.workloads import Session, sessions
    from jaxmm.memory.target import attached_gpu
    from jaxmm.tuning.child import Child

    real = bool(attached_gpu())
    count, concurrency, length = (256, 128, None) if real else (2, 2, 2)
    folder, work = dummy_qwen(out / "qwen", real), sessions("captioning", count, 0, length)
    with Child() as child:  # which, like transformers, is gone before the engine takes the card
        bandwidth = child.call(copy_bytes_per_second)
    theirs = (
        run_transformers(sys.executable, folder, work, concurrency, dummy=True)
        if find_spec("torch")
        else None
    )

    small = {} if real else {"max_num_seqs": 2, "max_num_batched_tokens": 32}
    with AsyncLLM(
        folder, load_format="dummy", max_image_tokens=1024 if real else 16, **small
    ) as llm:
        alone = [Session([[{"type": "text", "text": "Go on."}]], 256 if real else 4)]
        step = asyncio.run(run_library(llm, alone, 1))["between_tokens_seconds"]["median"]
        # A step reads neither the tower nor the embedding table.
        read = _decoder_bytes(folder) / bandwidth
        yield {
            "what": "batch-1 decode step",
            "seconds": step,
            "over_reading_weights": step / read,
            "target": 1.3,
        }
        ours = asyncio.run(run_library(llm, work, concurrency))
    ratio = theirs and ours["tokens_per_second"] / theirs["tokens_per_second"]
    yield {"what": "captioning", "jaxmm": ours, "transformers": theirs, "ratio": ratio, "target": 8}


def _decoder_bytes(folder):
    from jaxmm.config import Settings
    from jaxmm.runtime.planner import open_model

    blueprint = open_model(folder, Settings())
    pairs = zip(blueprint.names, blueprint.weights, strict=True)
    return sum(
        2 * w.size for name, w in pairs if name.startswith(("decoder-layers", "decoder-head"))
    )


PARTS = {part.__name__: part for part in (kernels, timings, memory, speed)}


def write(path, content):
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content, indent=1))
    draft.replace(path)


def run_part(name, out):
    rows = []
    for row in PARTS[name](out):
        rows.append(row)
        write(out / f"{name}.json", rows)
        print(json.dumps(row), flush=True)
    # A rival library's failure is recorded, but is not ours.
    return any(row.get("failure") and row.get("backend") not in ("cudnn", "sdpa") for row in rows)


def supervise(name, out, seconds):
    started = time.monotonic()
    (out / f"{name}.json").unlink(missing_ok=True)
    with (out / f"{name}.log").open("w") as log:
        command = [sys.executable, __file__, "--out", out, "--inside", name]
        process = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "failed" if process.wait(seconds) else "ok"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with any child that hangs on the card
            process.wait()
    return {"status": status, "seconds": round(time.monotonic() - started, 1)}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="the folder for the results")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS)[:3])
    parser.add_argument("--seconds", type=float, help="a time limit for each part")
    parser.add_argument("--inside", choices=PARTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    out = arguments.out.resolve()
    if arguments.inside:
        return run_part(arguments.inside, out)

    from jaxmm.compat import has_nvidia_driver

    out.mkdir(parents=True, exist_ok=True)
    if has_nvidia_driver():
        os.environ.setdefault("JAXMM_TRIAL_SECONDS", str(GPU_TRIAL_SECONDS))
    summary = {}
    for name in arguments.parts:
        seconds = arguments.seconds or (SECONDS[name] if has_nvidia_driver() else CPU_SECONDS)
        summary[name] = supervise(name, out, seconds)
        write(out / "summary.json", summary)
        print(f"{name}: {summary[name]['status']} after {summary[name]['seconds']} s", flush=True)
    if "speed" not in arguments.parts:
        print("The engine's speed targets are a run of their own: --parts speed")
    return any(part["status"] != "ok" for part in summary.values())


if __name__ == "__main__":
    sys.exit(main())
