"""A start as a new user has it: a 7B model, default settings, empty caches, and trials on."""

import contextlib
import logging
import math
import os
import tempfile
import time
from logging.handlers import BufferingHandler
from unittest.mock import patch

import jax
from measurements.compare_transformers import dummy_qwen

from gpu_parts import plan_checks
from gpu_parts.run import Finding, model_folder
from gpu_parts.wheels import ROOT
from jaxmm import LLM, SamplingParams
from jaxmm.common.cache import DiskCache

CACHES = ("JAXMM_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
TOY_SETTINGS = {"max_image_tokens": 16, "max_num_seqs": 1, "max_num_batched_tokens": 32}
REPLY_TOKENS = 8


def check(run):
    name = "first-start-toy" if run.small else "first-start"
    model = dummy_qwen(model_folder(name), real=not run.small)
    settings = dict(TOY_SETTINGS) if run.small else {}
    if run.small and run.machine.gpu:
        settings["memory"] = "4GiB"

    warnings = jaxmms_warnings()
    with as_a_new_user():
        started = time.monotonic()
        with LLM(model, load_format="dummy", kernels=run.kernels, **settings) as llm:
            yield plan_checks.started(llm.plan, time.monotonic() - started)
            if run.machine.gpu:
                yield trials_made(llm.plan)
            yield from plan_checks.after_start(llm.plan)
            before = llm.stats
            yield first_reply(llm)
            allocator = jax.devices()[0].memory_stats()
            yield from plan_checks.after_load(llm.plan, before, llm.stats, allocator)
    # An engine that drops a kernel goes on with the next back end, and only warns.
    for warning in warnings:
        yield Finding("  a warning", {"what": "warning"}, warning.getMessage())


@contextlib.contextmanager
def as_a_new_user():
    with tempfile.TemporaryDirectory() as empty:
        folders = {variable: f"{empty}/{variable}" for variable in CACHES}
        with patch.dict(os.environ, JAXMM_TRIALS="on", **folders):
            yield


def jaxmms_warnings():
    """A list that gains the record of each one."""
    handler = BufferingHandler(capacity=math.inf)
    handler.setLevel(logging.WARNING)
    logging.basicConfig()  # so that the log has them too, in case the start fails
    logging.getLogger("jaxmm").addHandler(handler)
    return handler.buffer


def trials_made(plan):
    count = len(list(DiskCache("kernels").folder.glob("*")))
    chosen = ", ".join(f"{op} on {backend}" for op, backend in plan.kernels.items())
    figures = {"what": "trials", "count": count}
    return Finding(f"  {count} trials chose {chosen}", figures, None if count else "none ran")


def first_reply(llm):
    """Dummy weights have no right answer, but NaN from any kernel would reach the logits."""
    picture = {"type": "image", "image": str(ROOT / "docs/house.png")}
    messages = [{"role": "user", "content": [picture, {"type": "text", "text": "What is it?"}]}]
    started = time.monotonic()
    reply = llm.chat(messages, SamplingParams(max_tokens=REPLY_TOKENS, logprobs=0, ignore_eos=True))
    seconds = time.monotonic() - started
    finite = sum(math.isfinite(entry.logprob) for entry in reply.logprobs)
    failure = None if finite == REPLY_TOKENS else f"{finite} tokens have a finite log-probability"
    line = f"  the first reply: {REPLY_TOKENS} tokens in {seconds:.2f} s"
    return Finding(line, {"what": "first reply", "seconds": seconds}, failure)
