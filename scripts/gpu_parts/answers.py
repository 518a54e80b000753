"""Each tiny checkpoint through the whole engine and its kernels, against transformers' answers."""

import asyncio
import json
import math
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from gpu_parts import features
from gpu_parts.compare import TOLERANCE, compare
from gpu_parts.features import FP8_KV, MTP, NGRAM, SNAPSHOTS
from gpu_parts.run import Finding
from gpu_parts.sharing import call_alone, in_parallel, processes_at_once
from gpu_parts.wheels import ROOT
from jaxmm import AsyncLLM, SamplingParams
from jaxmm.common.units import GIB, MIB, PAGE, cdiv
from jaxmm.isolation.children import ChildError

DATA = ROOT / "tests/data"
ENGINE_BYTES = 2 * GIB
# The interpreters need seconds for a step, so they answer briefly. Drafts need a few more steps.
INTERPRETED_TOKENS = 3
INTERPRETED_TOKENS_WITH_DRAFTS = 10


class Trial(NamedTuple):
    checkpoint: Path
    kernels: str
    dtype: str
    feature: str = ""

    @property
    def title(self):
        return f"{self.checkpoint.name} {self.kernels} {self.dtype} {self.feature}".strip()

    @property
    def tolerance(self):
        """In an FP8 cache a value near a tie may take either code, even in float32."""
        return TOLERANCE["float16" if self.feature == FP8_KV else self.dtype]

    @property
    def has_experts(self):
        config = (self.checkpoint / "config.json").read_text()
        return '"num_experts_per_tok"' in config or '"enable_moe_block": true' in config

    @property
    def can_be_judged(self):
        """Whether a right answer can be told from a wrong one.

        In bfloat16 a router too often picks another expert. In 16 bits, FP8 tensor cores round the
        activations, which the expected values do not; the `kernels` part checks those.
        """
        if self.has_experts and self.dtype == "bfloat16":
            return False
        if self.checkpoint.name == "tiny-gemma3" and self.dtype == "float16":  # which it refuses
            return False
        has_fp8_weights = self.checkpoint.name.endswith(("fp8", "modelopt"))
        return self.dtype == "float32" or not has_fp8_weights


def check(run):
    # A trial would drop a wrong kernel, and the answers would then be another back end's.
    os.environ["JAXMM_TRIALS"] = "off"
    trials = [trial for trial in all_trials(run) if run.only in trial.title]
    if not trials:
        yield Finding("No answer was checked.", {}, f"no title holds {run.only!r}")
    count = processes_at_once(run.machine, ENGINE_BYTES)
    yield from in_parallel(partial(check_one, machine=run.machine), trials, count)


def all_trials(run):
    """In case the part is cut short, the features come first, and then what a server runs.

    In 16 bits `auto` takes Pallas attention on Hopper, for heads of 32 or more, and Triton for the
    rest. Only Triton has float32, where the tolerance is tightest.
    """
    if run.kernels == "xla":
        settings = [("xla", "bfloat16"), ("xla", "float32")]
    else:
        settings = [("auto", "bfloat16"), ("triton", "float32"), ("auto", "float16")]
    served, exact, *_ = settings
    trials = [
        Trial(DATA / "quantised/internvl-odd+compressed-nvfp4", *exact, FP8_KV),
        Trial(DATA / "tiny-qwen3-vl", *served, NGRAM),
        Trial(DATA / "tiny-qwen3.5-moe", *exact, MTP),
    ]
    tiny = [file.parent for file in DATA.glob("tiny-*/expected.json")]  # one has only clips
    folders = [*sorted(DATA.glob("quantised/*")), *sorted(tiny)]
    for setting in settings:
        for folder in folders:
            is_hybrid = '"linear_attention"' in (folder / "config.json").read_text()
            trials.append(Trial(folder, *setting, SNAPSHOTS if is_hybrid else ""))
    return [trial for trial in trials if trial.can_be_judged]


def check_one(trial, machine):
    figures = {**trial._asdict(), "checkpoint": trial.checkpoint.name}
    line = f"  {trial.title:<55}"
    try:
        backends, replies, why_unused = call_alone(trial.title, partial(answer, trial, machine.gpu))
    except ChildError as error:
        return Finding(line, {**figures, "right": None}, str(error))

    tolerance = trial.tolerance
    may_reroute = trial.has_experts and trial.dtype != "float32"
    comparisons = [
        (name, compare(reply, case, tolerance, may_reroute=may_reroute))
        for name, reply, case in replies
    ]
    faults = [f"{name}: {each.fault}" for name, each in comparisons if each.fault]
    figures["backends"] = backends
    used = {name for names in backends.values() for name in names.split("+")}
    line += f"{'+'.join(sorted(used)):<14}"
    if machine.stand_in:
        failure = None if faults else "the stand-in's zeros passed for the right answer"
        return Finding(f"{line}ran; not judged", {**figures, "right": None}, failure)

    error = max(each.error for _, each in comparisons)
    tokens = sum(each.tokens for _, each in comparisons)
    figures |= {"right": not faults, "tokens": tokens, "tolerance": tolerance}
    figures["error"] = error if math.isfinite(error) else None  # JSON has no infinity
    line += f"{tokens:>4} tokens, error {error:.1e}, tolerance {tolerance:.1e}"
    return Finding(line, figures, "; ".join(faults) or why_unused)


def answer(trial, gpu):
    """The back ends that ran; each case's name, reply and expected values; and `why_unused`."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = trial.checkpoint
        if trial.feature == MTP:
            folder = features.with_draft_layer(folder, Path(scratch))
        return asyncio.run(ask_an_engine(trial, folder, gpu))


async def ask_an_engine(trial, folder, gpu):
    cases = expected_cases(trial)
    has_drafts = trial.feature in (NGRAM, MTP)
    brief = INTERPRETED_TOKENS_WITH_DRAFTS if has_drafts else INTERPRETED_TOKENS
    interpreted = not gpu and trial.kernels == "triton"
    if interpreted:
        cases = {"two_images": cases["two_images"]}
    longest = max(len(case["prompt_ids"]) + len(case["token_ids"]) for case in cases.values())
    llm = AsyncLLM(
        folder,
        kernels=trial.kernels,
        dtype=trial.dtype,
        # Many engines share a card. On the CPU the defaults are small already.
        memory=ENGINE_BYTES if gpu else None,
        kv_cache_memory_bytes=64 * MIB if gpu else None,
        max_model_len=cdiv(longest, PAGE) * PAGE,
        max_num_seqs=1 if interpreted else 4,
        max_num_batched_tokens=128,  # so that chunks end inside prompts and share steps
        **features.SETTINGS.get(trial.feature, {}),
    )

    async def ask(name, case):
        length = brief if interpreted else len(case["token_ids"])
        params = SamplingParams(max_tokens=length, temperature=0, logprobs=20, ignore_eos=True)
        kwargs = dict(case.get("mm_processor_kwargs", {}))
        kwargs.pop("return_mm_token_type_ids", None)  # it shapes only transformers' own result
        return name, await llm.chat(case["messages"], params, mm_processor_kwargs=kwargs), case

    async with llm:
        replies = await asyncio.gather(*(ask(name, case) for name, case in cases.items()))
        if has_drafts:
            features.draft_from(llm, [x["prompt_ids"] + x["token_ids"] for x in cases.values()])
            asks = (ask(f"{name} with known drafts", case) for name, case in cases.items())
            replies += await asyncio.gather(*asks)
        replies.append(await ask("two_images again, alone", cases["two_images"]))
        _, repeated, _ = replies[-1]
        why_unused = features.why_unused(trial.feature, llm.plan, llm.stats, repeated)
        return llm.plan.kernels, replies, why_unused


def expected_cases(trial):
    file = "expected-fp8-kv.json" if trial.feature == FP8_KV else "expected.json"
    cases = json.loads((trial.checkpoint / file).read_text())
    for case in cases.values():
        for part in case["messages"][0]["content"]:
            if part["type"] == "image":
                part["image"] = ROOT / part["image"]
    return cases
