"""Planned against measured memory, for dummy weights under the worst load."""

import contextlib
import json
import threading
import time

import jax
import numpy as np
from PIL import Image

from gpu_parts import plan_checks
from gpu_parts.run import Finding, model_folder
from jaxmm import LLM, SamplingParams
from jaxmm.memory.target import attached_gpu

# The widths of a 2B SmolVLM, with grouped KV heads. It has few layers: depth makes compiling slow,
# but adds little to the temporaries, and the KV cache fills the card whatever the depth.
WIDE = {
    "model_type": "idefics3",
    "scale_factor": 3,
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 2,
        "num_attention_heads": 16,
        "patch_size": 14,
        "image_size": 378,
    },
    "text_config": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "vocab_size": 49280,
        "max_position_embeddings": 16384,
    },
}
TOY = {
    **WIDE,
    "vision_config": {
        "hidden_size": 72,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "patch_size": 14,
        "image_size": 42,
    },
    "text_config": {
        **WIDE["text_config"],
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "max_position_embeddings": 1024,
    },
}
TOY_SETTINGS = {"max_num_seqs": 1, "max_num_batched_tokens": 2}


def check(run):
    folder = model_folder("memory-toy" if run.small else "memory")
    (folder / "config.json").write_text(json.dumps(TOY if run.small else WIDE))
    driver = attached_gpu()
    settings = dict(TOY_SETTINGS) if run.small else {}
    if run.small and driver:
        settings["memory"] = "4GiB"
    free_before = driver.memory()[0] if driver else None

    started = time.monotonic()
    with LLM(folder, load_format="dummy", kernels=run.kernels, **settings) as llm:
        yield plan_checks.started(llm.plan, time.monotonic() - started)
        yield from plan_checks.after_start(llm.plan)

        before = llm.stats
        started = time.monotonic()
        with free_memory_readings(driver) as readings:
            requests = worst_load(llm)
        seconds = time.monotonic() - started
        after = llm.stats
        figures = {"what": "load", "requests": requests, "seconds": seconds, **vars(after)}
        yield Finding(f"  {requests} requests in {seconds:.1f} s", figures)
        yield from plan_checks.after_load(llm.plan, before, after, jax.devices()[0].memory_stats())
        if driver:
            taken = free_before - min(readings)
            yield plan_checks.at_most("peak bytes at the driver", taken, llm.plan.budget_bytes)


def worst_load(llm):
    """A full batch with the costliest sampling, largest images, and a prompt of a whole context."""

    def ask(part):
        return [{"role": "user", "content": [part]}]

    rng = np.random.default_rng(0)
    # This family scales a square picture of any size to its largest grid of tiles.
    pictures = [Image.fromarray(rng.integers(0, 256, (99, 99, 3), np.uint8)) for _ in range(8)]
    asks = [ask({"type": "text", "text": f"Question {i}"}) for i in range(llm.plan.max_num_seqs)]
    asks += [ask({"type": "image", "image": picture}) for picture in pictures]
    asks.append(ask({"type": "text", "text": "x" * (llm.plan.max_model_len - 100)}))
    params = [
        SamplingParams(max_tokens=8 + i % 48, top_p=0.9, top_k=50, logprobs=20, ignore_eos=True)
        for i in range(len(asks))
    ]
    return len(llm.chat(asks, params))


@contextlib.contextmanager
def free_memory_readings(driver):
    """A list that gains the card's free bytes every 20 ms, and once more at the end."""
    readings = []
    if not driver:
        yield readings
        return
    done = threading.Event()

    def watch():
        while not done.wait(0.02):
            readings.append(driver.memory()[0])

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield readings
    finally:
        done.set()
        thread.join()
    readings.append(driver.memory()[0])
