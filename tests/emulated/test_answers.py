"""The whole engine in bfloat16, with every kernel executed from its PTX for an H100."""

import json
import sys

import pytest

from jaxmm import LLM, SamplingParams, compat
from jaxmm.engine import setup
from tests.emulator import emulate
from tests.support import DATA, HOUSE, QUANTISED, ROOT, TINY, needs_gpu_compiler, user

sys.path.insert(0, str(ROOT / "scripts"))

from gpu_parts.compare import TOLERANCE, compare

pytestmark = [needs_gpu_compiler, pytest.mark.slow, pytest.mark.usefixtures("own_cache")]

both_back_ends = pytest.mark.parametrize("kernels", ["pallas", "triton"])
ATTENTION = {"vit_attention", "prefill_attention", "decode_attention"}
# A kernel's name ends with its operation's, except for these.
KERNEL_NAMES = {
    "rms_norm": "_norm",
    "layer_norm": "_norm",
    "gated_silu": "_gated",
    "route": "_sort",
    "delta_prefill": "_scan",
    "delta_decode": "_decode",
}


@pytest.fixture(autouse=True)
def no_interpreters(monkeypatch):
    """Neither is there to fall back on."""
    monkeypatch.delattr(compat, "interpret_triton")
    monkeypatch.delattr(compat, "mosaic_interpreter")


@pytest.fixture
def few_sms(monkeypatch):
    """On 132 SMs, most of a tiny model's time would go on blocks that have no work."""
    monkeypatch.setattr(setup, "_INTERPRETED_CHIP", setup._INTERPRETED_CHIP._replace(sms=4))


def answer(model, kernels, messages, params, *, limits, **options):
    """The reply, once it is known that each operation's kernel ran for it."""
    with emulate() as emulation, LLM(model, kernels=kernels, **limits) as llm:
        emulation.launches.clear()  # those of the warm-up
        reply = llm.chat(messages, params, **options)
    assert {ran.target for ran in emulation.launches} == {"sm_90a"}
    assert llm.plan.kernels.keys() > ATTENTION
    for op, backend in llm.plan.kernels.items():
        assert backend == (kernels if op in ATTENTION else "triton")
        ran = emulation.kernels("mosaic" if backend == "pallas" else "triton")
        assert any(name.endswith(KERNEL_NAMES.get(op, op)) for name in ran), f"{op} is not in {ran}"
    return reply


def check_tiny(checkpoint, kernels, dtype, tokens):
    """Returns the reply and transformers' tokens, which may part only at a tie."""
    case = json.loads((checkpoint / "expected.json").read_text())["one_image"]
    image, text = case["messages"][0]["content"]
    assert ROOT / image["image"] == HOUSE
    question = user(HOUSE, text["text"])
    params = SamplingParams(max_tokens=tokens, temperature=0, logprobs=20, ignore_eos=True)
    # The prompt takes two chunks.
    limits = {"dtype": dtype, "max_num_seqs": 1, "max_num_batched_tokens": 64, "max_model_len": 192}
    options = dict(case.get("mm_processor_kwargs", {}))
    options.pop("return_mm_token_type_ids", None)  # it shapes only transformers' own result
    reply = answer(
        checkpoint, kernels, question, params, limits=limits, mm_processor_kwargs=options
    )
    assert compare(reply, case, TOLERANCE[dtype]).fault is None
    return reply, case["token_ids"]


@both_back_ends
@pytest.mark.usefixtures("few_sms")
def test_a_tiny_checkpoint_gives_transformers_answer_about_the_house(kernels):
    reply, expected = check_tiny(TINY, kernels, "bfloat16", tokens=12)
    # The sixth token is the first whose runner-up lies within bfloat16's rounding of it.
    assert list(reply.token_ids[:5]) == expected[:5]


@pytest.mark.matrix
@pytest.mark.usefixtures("few_sms")
@pytest.mark.parametrize(
    ("checkpoint", "kernels", "dtype"),
    [
        (DATA / "tiny-qwen3-vl", "pallas", "bfloat16"),
        (DATA / "tiny-qwen3.5", "triton", "bfloat16"),
        # In bfloat16 a router too often picks another expert.
        (QUANTISED / "qwen3.5-moe+compressed-int4", "triton", "float16"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_other_families_give_transformers_answers(checkpoint, kernels, dtype):
    """They add the delta rule, the experts and the quantised products."""
    check_tiny(checkpoint, kernels, dtype, tokens=6)


@pytest.mark.matrix
@both_back_ends
def test_the_published_weights_answer_the_readmes_question(smolvlm, kernels):
    """On all of an H100's SMs, so these are the binaries and the grids that a card gets."""
    limits = {"max_num_seqs": 1, "max_num_batched_tokens": 96, "max_model_len": 128}
    limits |= {"dtype": "bfloat16", "max_image_tokens": 64}
    question = user(HOUSE, "What color is the house?")
    reply = answer(smolvlm, kernels, question, SamplingParams(temperature=0), limits=limits)
    assert reply.text.strip() == "The house is red."
