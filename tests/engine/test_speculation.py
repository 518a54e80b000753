"""Drafts change how soon tokens come, and never which."""

import json
import random
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmm import LLM, ModelError, SamplingParams, SettingsError
from jaxmm.engine.setup import open_model
from jaxmm.loading.checkpoint import open_checkpoint
from jaxmm.ops.calls import Ops
from jaxmm.ops.kernel import Chip
from jaxmm.ops.paging import Paging
from jaxmm.ops.selection import Selection
from jaxmm.options.settings import Settings
from jaxmm.runtime.unpacking import unpack
from tests.models.test_families import GREEDY, assert_matches
from tests.support import (
    DATA,
    GIVEN_POOL,
    SMALL,
    TINY,
    assert_same,
    expected_cases,
    is_idle,
    needs_gpu_compiler,
    start_tight,
    tiny_copy,
    user,
    wait_until,
)

NGRAM = {"method": "ngram", "num_speculative_tokens": 3}
MTP = {"method": "mtp", "num_speculative_tokens": 3}
ONE_REQUEST = {**SMALL, **GIVEN_POOL, "max_num_seqs": 1}
CLOSING = list(b"</think>")  # the tiny model's tokens are bytes
LONG_REPLY = SamplingParams(temperature=0, ignore_eos=True, max_tokens=130)


def drafter_of(llm):
    return llm._engine._loop._stepper._scheduler.drafter


@contextmanager
def forcing(llm, guess):
    """Every step that can have drafts has these."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafter_of(llm), "guess", guess)
        patch.setattr(drafter_of(llm), "_least_gain", 0)
        yield


def from_known(texts, error_rate):
    """Guesses from whichever of these texts a request is writing, and spoils some tokens."""
    rng = random.Random(0)

    def guess(request, count):
        text = next((t for t in texts if t[: len(request.token_ids)] == request.token_ids), [])
        right = text[request.computed : request.computed + count]
        return [(token + 1) % 256 if rng.random() < error_rate else token for token in right]

    return guess


def with_draft_layer(folder, family):
    tiny_copy(folder, source=DATA / f"tiny-{family}")
    tensors = load_file(folder / "model.safetensors")
    tensors |= load_file(DATA / f"drafts/{family}.safetensors")
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("qwen3-vl", {}, marks=pytest.mark.slow),
        pytest.param("qwen3.5", {}, marks=pytest.mark.matrix),
        pytest.param("qwen3-vl-moe", {"async_scheduling": False}, marks=pytest.mark.matrix),
        pytest.param("qwen3.5-moe", {"tensor_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("phi3-vision", {}, marks=pytest.mark.matrix),  # it changes its rotary table
    ],
)
def test_greedy_tokens_are_transformers_with_right_wrong_and_mixed_drafts(family, settings):
    folder = DATA / f"tiny-{family}"
    cases = list(expected_cases(folder / "expected.json").values())
    texts = [case["prompt_ids"] + case["token_ids"] for case in cases]
    with start_tight(folder, speculative_config=NGRAM, **settings) as llm:
        shares = []
        for error_rate in (0, 1, 0.3):
            before = llm.stats
            with forcing(llm, from_known(texts, error_rate)):
                assert_matches(llm.chat([case["messages"] for case in cases], GREEDY), cases)
            wait_until(lambda: is_idle(llm))
            after = llm.stats
            accepted = after.accepted_tokens - before.accepted_tokens
            shares.append(accepted / (after.draft_tokens - before.draft_tokens))
            assert after.generated_tokens - before.generated_tokens == 32 * len(cases)
        assert shares[0] == 1 and shares[1] < 0.1 < shares[2] < 0.8
        assert llm.stats.compilations_after_ready == 0


@needs_gpu_compiler
@pytest.mark.matrix
def test_on_interpreted_triton_kernels(tmp_path):
    folder = with_draft_layer(tmp_path, "qwen3.5-moe")
    case = expected_cases(folder / "expected.json")["text"]
    settings = {"kernels": "triton", "max_num_seqs": 1, "max_num_batched_tokens": 256}
    with start_tight(
        folder, speculative_config=MTP, kv_cache_memory_bytes="2MiB", **settings
    ) as llm:
        with forcing(llm, from_known([case["prompt_ids"] + case["token_ids"]], 0.3)):
            params = SamplingParams(max_tokens=12, temperature=0, logprobs=0)
            assert_matches([llm.chat(case["messages"], params)], [case], tokens=12)
        assert 0 < llm.stats.accepted_tokens < llm.stats.draft_tokens


@pytest.fixture(scope="module")
def llm():
    template = (TINY / "chat_template.jinja").read_text() + "{{ '<think>\n' if enable_thinking }}"
    with start_tight(TINY, chat_template=template, speculative_config=NGRAM) as started:
        yield started


def test_every_option_gives_the_reply_that_it_gives_without_drafts(llm):
    rng = random.Random(0)
    params = [
        SamplingParams(
            max_tokens=rng.choice([2, 30, 150]),
            temperature=rng.choice([0, 1.5]),
            top_p=rng.choice([1, 0.8]),
            seed=number,
            logprobs=2,
            stop=rng.choice([None, None, ["a", "%%"]]),
            stop_token_ids=rng.choice([None, rng.sample(range(256), 8)]),
            frequency_penalty=rng.choice([0, 0.5]),
            repetition_penalty=rng.choice([1, 1.3]),
            min_tokens=rng.choice([0, 2]),
            **rng.choice(
                [
                    {},
                    {},
                    {"logit_bias": {7: 4}},
                    {"allowed_token_ids": list(range(100, 120))},
                    {"bad_words": ["ab", "c"]},
                    {"structured_outputs": {"regex": "[a-z]{3,70}"}},
                ]
            ),
        )
        for number in range(32)
    ]
    prompts = [user(f"{number}" + "x" * rng.randrange(100)) for number in range(32)]
    with forcing(llm, lambda request, count: []):
        plain = llm.chat(prompts, params)
    texts = [reply.prompt_token_ids + reply.token_ids + [0] * 3 for reply in plain]
    with forcing(llm, from_known(texts, 0.15)):
        drafted = llm.chat(prompts, params)
    assert llm.stats.accepted_by_position[-1] > 20
    for one, other in zip(plain, drafted, strict=True):
        assert_same(one, other)
        assert (one.text, one.finish_reason) == (other.text, other.finish_reason)


def test_min_tokens_holds_back_an_end_that_is_drafted(llm):
    params = SamplingParams(min_tokens=9, logit_bias={7: 100}, stop_token_ids=[7], temperature=0)
    with forcing(llm, lambda request, count: [7] * count):
        [reply] = llm.generate("a", params)
    assert reply.token_ids.index(7) == 9 == len(reply.token_ids) - 1


@pytest.mark.slow
def test_sampled_tokens_follow_the_models_distribution_whatever_is_drafted(llm):
    """Four tokens from a choice of two, against the probabilities of all 16 texts."""
    ids = [97, 98]
    prompt = [5, 6]

    @cache
    def odds_of_first(before):
        scored = SamplingParams(max_tokens=1, prompt_logprobs=0)
        replies = llm.generate([{"prompt_token_ids": [*prompt, *before, i]} for i in ids], scored)
        first, second = (reply.prompt_logprobs[-1].logprob for reply in replies)
        return 1 / (1 + np.exp((second - first) / 2))

    def probability(text):
        odds = [odds_of_first(text[:i]) for i in range(len(text))]
        return np.prod([p if t == ids[0] else 1 - p for t, p in zip(text, odds, strict=True)])

    runs = 800
    params = [
        SamplingParams(max_tokens=4, temperature=2, allowed_token_ids=ids, seed=seed)
        for seed in range(runs)
    ]
    before = llm.stats
    replies = []
    with forcing(llm, lambda request, count: [ids[0]] * count):
        for start in range(0, runs, 4):  # a step that admits a request has no drafts
            replies += llm.generate([{"prompt_token_ids": prompt}] * 4, params[start : start + 4])
    assert llm.stats.accepted_tokens - before.accepted_tokens > runs / 8

    texts = [tuple(ids[bit] for bit in bits) for bits in np.ndindex(2, 2, 2, 2)]
    seen = np.array([sum(tuple(reply.token_ids) == text for reply in replies) for text in texts])
    expected = runs * np.array([probability(text) for text in texts])
    assert ((seen - expected) ** 2 / expected).sum() < 37.7  # chi-squared at 15 degrees, p = 0.001


def test_ngram_drafts_a_reply_that_goes_round_in_a_loop(llm):
    before = llm.stats
    params = SamplingParams(max_tokens=60, allowed_token_ids=[97])
    assert llm.generate("aaa", params)[0].text == "a" * 60
    assert llm.stats.accepted_tokens - before.accepted_tokens > 36


def closed_by_hand(llm, messages, budget):
    """A request that stops at the budget, the mark, and a second request that goes on from it."""
    prompt = llm.tokenize(messages, reasoning_effort="low")

    def after(written, count):
        params = replace(LONG_REPLY, max_tokens=count)
        return llm.generate([{"prompt_token_ids": prompt + written}], params)[0].token_ids

    closed = (after([], budget) if budget else []) + CLOSING
    return prompt + closed + after(closed, LONG_REPLY.max_tokens - len(closed))


def test_a_budget_closes_a_thought_under_overlapped_steps_drafts_and_preemption(llm):
    budgets = (0, 1, 17, 63, 70, 99)
    prompts = [user(f"{budget}" + "x" * budget) for budget in budgets]
    with forcing(llm, lambda request, count: []):
        texts = [closed_by_hand(llm, *case) for case in zip(prompts, budgets, strict=True)]
        unlimited = llm.chat(prompts, LONG_REPLY, reasoning_effort="low")
    endless = [reply.prompt_token_ids + reply.token_ids for reply in unlimited]
    params = [replace(LONG_REPLY, thinking_token_budget=budget) for budget in budgets]
    before = llm.stats
    # The first drafts are what the model would write with no budget, so it accepts them all.
    for guess in (from_known(endless + texts, 0), from_known(texts, 0.3), lambda *_: []):
        with forcing(llm, guess):
            replies = llm.chat(prompts, params, reasoning_effort="low")
        assert [reply.prompt_token_ids + reply.token_ids for reply in replies] == texts
        assert [reply.reasoning_tokens for reply in replies] == [b + len(CLOSING) for b in budgets]
    assert llm.stats.preemptions > before.preemptions


def test_a_thought_keeps_its_drafts_until_the_budget_is_near(llm):
    params = SamplingParams(max_tokens=60, allowed_token_ids=[97], thinking_token_budget=60)
    before = llm.stats.accepted_tokens
    with forcing(llm, lambda request, count: [97] * count):
        assert llm.chat(user("a"), params, reasoning_effort="low").reasoning == "a" * 60
    assert llm.stats.accepted_tokens - before > 24


def test_after_a_budget_the_format_binds_the_answer_and_no_rule_keeps_the_thought_open(llm):
    params = SamplingParams(
        thinking_token_budget=3,
        structured_outputs={"choice": ["yes"]},
        allowed_token_ids=[*b"yes", 256],
        min_tokens=12,
        logit_bias={ord("e"): 100},
        n=2,
    )
    reply = llm.chat(user("Hi"), params, reasoning_effort="low")
    assert [(one.reasoning, one.text) for one in reply.outputs] == [("eee", "yes")] * 2


def test_a_budget_with_a_raw_prompt_that_opens_a_thought_and_one_that_does_not(llm):
    params = SamplingParams(max_tokens=12, allowed_token_ids=[97], thinking_token_budget=2)
    replies = llm.generate(["Hi<think>\n", "Hi"], params)
    assert [reply.text for reply in replies] == ["aa</think>aa", "a" * 12]
    [unlimited] = llm.generate("Hi<think>", replace(params, thinking_token_budget=-1))
    assert unlimited.text == "a" * 12


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [pytest.param("qwen3.5", marks=pytest.mark.matrix), "qwen3.5-moe"]
)
def test_the_draft_layer_guesses_as_pytorchs_does(tmp_path, family):
    folder = with_draft_layer(tmp_path, family)
    cases = expected_cases(folder / "expected.json")
    expected = json.loads((DATA / f"drafts/{family}.json").read_text())
    blueprint = open_model(folder, Settings(dtype="float32", speculative_config=MTP))

    with LLM(folder, **ONE_REQUEST, speculative_config=MTP) as llm:
        runner = llm._engine._loop._stepper._runner
        layout = runner.buckets.text_layout(runner.buckets.verifies[0])

        @jax.jit
        def peek(resident, buffer):
            """What the step's own program is about to guess, which it does not return."""
            others = (resident[name] for name in ("images", "last_tokens", "rejected"))
            tokens, _, _ = unpack(layout.split(buffer), *others, resident["page_table"], Paging())
            live = tokens.batch.query_starts[-1:]
            ops = Ops(Selection("xla", Chip(0, 0, 0), gpu=False), live, 1, True, 3)
            decoder = blueprint.with_weights(resident["weights"]).decoder
            ids, _ = decoder.draft.guess(ops, decoder, tokens, resident["caches"])
            return tokens.batch.kv_lengths[0] - live[0], live[0], ids

        def peek_and_call(name, *inputs, call=runner._state.call):
            if name.startswith("verify"):
                index, live, ids = peek(runner._state.resident, inputs[0])
                guesses[int(index)] = ids[1:live].tolist()
            return call(name, *inputs)

        runner._state.call = peek_and_call
        for name, case in [*cases.items(), ("two_images", cases["two_images"])]:
            text = case["prompt_ids"] + case["token_ids"]
            own = drafter_of(llm).guess
            for guess in (own, from_known([text], 0.3)):  # the second moves on by several tokens
                guesses = {}
                before = llm.stats.accepted_tokens
                with forcing(llm, guess):
                    reply = llm.chat(case["messages"], GREEDY)
                assert_matches([reply], [case])
                assert len(guesses) > 8
                for index, found in guesses.items():
                    assert found == expected[name][index - reply.prompt_tokens][: len(found)]
                if guess is own:
                    right = sum(shared(found, text[i + 1 :]) for i, found in guesses.items())
                    assert llm.stats.accepted_tokens - before == right
        assert reply.cached_tokens > 0


@pytest.mark.slow
def test_a_quantised_decoder_answers_the_same_with_its_draft_layer(tmp_path):
    folder = with_draft_layer(tmp_path, "qwen3.5")
    messages = expected_cases(folder / "expected.json")["text"]["messages"]
    settings = {"quantization": "fp8", "kv_cache_dtype": "fp8", "language_model_only": True}
    with LLM(folder, **ONE_REQUEST, **settings, speculative_config=MTP) as llm:
        with forcing(llm, lambda request, count: []):
            plain = llm.chat(messages, GREEDY)
        with forcing(llm, drafter_of(llm).guess):
            assert_same(llm.chat(messages, GREEDY), plain)
        assert llm.stats.draft_tokens > 32


def shared(one, other):
    return next((i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))


def test_mtp_is_refused_where_there_is_no_draft_layer(tmp_path):
    settings = Settings(speculative_config=MTP)
    with pytest.raises(SettingsError, match="has none"):
        open_model(DATA / "tiny-qwen3-vl", settings)
    published = {"num_nextn_predict_layers": 1}
    tiny_copy(
        tmp_path, lambda config: config["text_config"].update(published), DATA / "tiny-glm-ocr"
    )
    with pytest.raises(SettingsError, match=r"has one of another kind.*ngram works"):
        open_model(tmp_path, settings)
    with pytest.raises(ModelError, match=r"mtp\.fc\.weight"):
        open_checkpoint(open_model(DATA / "tiny-qwen3.5-moe", settings))
