"""What a script for vLLM types first, and the sampling options that came from it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from jaxmm import LLM, RawPrompt, RequestError, SamplingParams, SettingsError
from jaxmm.common.progress import console
from tests.support import (
    DATA,
    HOUSE,
    SMALL,
    TINY,
    assert_same,
    expected_cases,
    jaxmm_in_process,
    logprobs,
    noise,
    start_tight,
    user,
)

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
    with pytest.raises(RequestError, match="audio through chat"):
        tiny_llm.generate({"prompt": "a", "multi_modal_data": {"audio": []}})


def test_what_vllms_scripts_pass_is_accepted_if_harmless_and_else_refused_by_name(tiny_llm):
    params = replace(GREEDY, logprobs=0, spaces_between_special_tokens=False)
    prompt = {"prompt": "ab", "multi_modal_uuids": {"image": []}}
    first, second = tiny_llm.generate([prompt] * 2, params, lora_request=None)
    assert first.token_ids == tiny_llm.generate("ab", GREEDY)[0].token_ids
    assert first.request_id and first.request_id != second.request_id
    assert first.outputs[0].cumulative_logprob == pytest.approx(sum(logprobs(first)))
    with pytest.raises(RequestError, match="lora_request is a LoRARequest"):
        tiny_llm.generate("ab", lora_request=object())
    with pytest.raises(RequestError, match="best_of is not an option"):
        SamplingParams(best_of=2)


def test_the_tokenizer_and_the_default_params_are_the_models_own(tiny_llm):
    tokenizer = tiny_llm.get_tokenizer()
    text = tokenizer.apply_chat_template(user("Hi"), tokenize=False, add_generation_prompt=True)
    assert tokenizer.encode(text, add_special_tokens=False) == tiny_llm.tokenize(user("Hi"))
    tokenizer("a long text", truncation=True, max_length=2)  # which changes only the copy
    assert len(tiny_llm.tokenize(RawPrompt("a long text", add_special_tokens=False))) == 11
    assert tiny_llm.get_default_sampling_params().top_k == tiny_llm.generation_config.get("top_k")


def test_errors_name_the_keywords_that_the_caller_typed(tiny_llm):
    with pytest.raises(SettingsError, match="max_num_seqs=9 is above max_num_batched_tokens=8,"):
        LLM(TINY, max_num_seqs=9, max_num_batched_tokens=8)
    too_many = user(*[noise(8, 8)] * 4097)
    with pytest.raises(RequestError, match=r"\(limit_mm_per_prompt\)"):
        tiny_llm.chat(too_many)
    [error] = tiny_llm.chat([too_many], return_exceptions=True)
    assert "(limit_mm_per_prompt)" in str(error)
    done = jaxmm_in_process("generate", TINY, "Hi", "--max-model-len=99999")
    assert "--max-model-len 99999 is above" in done.stderr


def test_a_context_error_advises_a_longer_one_only_if_the_model_has_it(tiny_llm):
    with pytest.raises(RequestError, match="maximum context length") as raised:
        tiny_llm.generate("a" * 3000)
    assert tiny_llm.plan.max_model_len == 2048 and "max_model_len" not in str(raised.value)
    with start_tight(TINY) as llm, pytest.raises(RequestError, match="longer max_model_len"):
        llm.generate("a" * 400)


@pytest.fixture(scope="module")
def qwen():
    with LLM(
        DATA / "tiny-qwen3-vl", **SMALL, mm_processor_kwargs={"max_pixels": 100 * 16**2}
    ) as llm:
        yield llm


@pytest.mark.slow
def test_qwens_recipe_for_vllm_gives_the_prompt_of_a_chat(qwen):
    """qwen-vl-utils hands over media that it has sized, and frames as float channels."""
    image = noise(32, 16)
    frames = np.stack([np.asarray(noise(32, 32, seed)) for seed in range(4)])
    video = {"type": "video", "video": frames, "sample_fps": 0.5}
    video |= {"resized_width": 32, "resized_height": 32}
    picture = {"type": "image", "image": image, "max_pixels": 32 * 16, "min_pixels": 1}
    messages = [{"role": "user", "content": [video, picture, {"type": "text", "text": "Hi"}]}]
    marks = "".join(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("video", "image"))
    text = qwen.get_tokenizer().apply_chat_template(
        user(f"{marks}Hi"), tokenize=False, add_generation_prompt=True
    )
    metadata = {"fps": 30.0, "frames_indices": [0, 60, 120, 180], "total_num_frames": 181}
    media = {"image": [image], "video": [(np.float32(frames.transpose(0, 3, 1, 2)), metadata)]}
    kwargs = {"do_resize": False, "do_sample_frames": False}
    prompt = {"prompt": text, "multi_modal_data": media, "mm_processor_kwargs": kwargs}
    params = replace(GREEDY, logprobs=0)
    [reply] = qwen.generate(prompt, params)
    chat = qwen.chat(messages, params)
    assert (reply.image_tokens, reply.video_tokens) == (2, 8)
    assert reply.prompt_token_ids == chat.prompt_token_ids
    assert_same(reply, chat)


@pytest.mark.slow
def test_a_refusal_says_where_the_image_cap_came_from(qwen):
    with pytest.raises(RequestError, match=r"141 an image .*engine's mm_processor_kwargs"):
        qwen.chat(user(noise(640, 640)), mm_processor_kwargs={"do_resize": False})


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
