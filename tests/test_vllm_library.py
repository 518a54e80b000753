"""What a script for vLLM types first, and the sampling options that came from it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from jaxmm import RawPrompt, RequestError, SamplingParams
from jaxmm.common.progress import console
from tests.support import HOUSE, TINY, expected_cases, noise, start_tight, user

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)
SCORED = json.loads((TINY / "prompt-logprobs.json").read_text())


def test_generate_and_chat_as_vllm_spells_them(tiny_llm):
    image = Image.open(HOUSE)
    parts = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "Hi"}]
    chat = tiny_llm.chat(
        messages=[{"role": "user", "content": parts}], sampling_params=GREEDY, use_tqdm=False
    )
    text = "user: <image>Hi<end>assistant:"
    [one] = tiny_llm.generate({"prompt": text, "multi_modal_data": {"image": image}}, GREEDY)
    assert (one.outputs[0].text, one.prompt) == (chat.text, text)
    assert one.prompt_token_ids == chat.prompt_token_ids
    a, b = tiny_llm.generate(["ab", {"prompt_token_ids": [97, 98]}], sampling_params=GREEDY)
    assert a.token_ids == b.token_ids == tiny_llm.generate("ab", GREEDY)[0].outputs[0].token_ids
    with pytest.raises(RequestError, match="video and audio through chat"):
        tiny_llm.generate({"prompt": "a", "multi_modal_data": {"video": []}})


@pytest.mark.parametrize(("options", "shown"), [({}, True), ({"use_tqdm": False}, False)])
def test_a_long_list_shows_a_bar_on_a_terminal(tiny_llm, monkeypatch, capsys, options, shown):
    monkeypatch.setattr(console, "_force_terminal", True)
    tiny_llm.generate(["a"] * 5, GREEDY, **options)
    assert ("Answering 5 prompts" in capsys.readouterr().err) == shown


def assert_scored(reply, expected):
    first, *entries = reply.prompt_logprobs
    assert first is None
    assert [entry.token_id for entry in entries] == list(reply.prompt_token_ids[1:])
    np.testing.assert_allclose(
        [e.logprob for e in entries], expected["logprobs"], atol=1e-3, rtol=0
    )
    assert [entry.top[0].token_id for entry in entries] == expected["likeliest"]


def test_prompt_logprobs_match_transformers_also_when_the_prompt_is_cached(tiny_llm):
    cases = expected_cases(TINY / "expected.json")
    for name, expected in SCORED.items():
        case = cases[name]
        options = {"mm_processor_kwargs": case["mm_processor_kwargs"]}
        tiny_llm.chat(case["messages"], GREEDY, **options)
        params = [GREEDY, replace(GREEDY, prompt_logprobs=1, n=2), GREEDY]
        replies = tiny_llm.chat([case["messages"]] * 3, params, **options)
        assert all(reply.token_ids == case["token_ids"][:8] for reply in replies)
        assert replies[0].prompt_logprobs is None
        assert len(replies[1].choices) == 2
        for choice in replies[1].choices:
            assert_scored(choice, expected)


@pytest.mark.slow
def test_prompt_logprobs_through_a_preemption():
    ids = expected_cases(TINY / "expected.json")["text"]["prompt_ids"][:250]
    expected = {key: values[:249] for key, values in SCORED["text"].items()}
    with start_tight(TINY) as llm:
        params = [replace(GREEDY, max_tokens=60), replace(GREEDY, prompt_logprobs=1)]
        _, scored = llm.chat([RawPrompt([7] * 30), RawPrompt(ids)], params)
        assert llm.stats.preemptions > 0
    assert_scored(scored, expected)


def test_only_the_same_salt_shares_the_cache(tiny_llm):
    asked = user("Salt. " * 30)
    salts = None, "a", "b", "a"
    hits = [tiny_llm.chat(asked, GREEDY, cache_salt=salt).cached_tokens for salt in salts]
    assert hits == [0, 0, 0, 192]


def test_only_the_same_salt_shares_an_images_embeddings(tiny_llm):
    image = noise(64, 64, seed=417)
    encoded = []
    for question, salt in enumerate([None, "a", "b", "a"]):
        before = tiny_llm.stats.encoded_images
        tiny_llm.chat(user(f"{question}?", image), GREEDY, cache_salt=salt)
        encoded.append(tiny_llm.stats.encoded_images - before)
    assert encoded == [1, 1, 1, 0]


def test_allowed_tokens_and_bad_words(tiny_llm):
    letters = SamplingParams(max_tokens=300, temperature=50, seed=0, allowed_token_ids=[*b"abc"])
    free = tiny_llm.chat(user("Hi"), letters).text
    assert set(free) == set("abc") and "ab" in free and "cca" in free
    bound = tiny_llm.chat(user("Hi"), replace(letters, bad_words=["ab", "cca"])).text
    assert set(bound) == set("abc") and "ab" not in bound and "cca" not in bound and "cc" in bound
    with pytest.raises(RequestError, match="leave no token"):
        tiny_llm.chat(user("Hi"), replace(letters, bad_words=list("abc")))
