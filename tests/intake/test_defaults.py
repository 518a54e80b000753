"""What a request gets when it leaves an option out, or asks for more output than there is."""

import numpy as np
import pytest
from transformers import AutoTokenizer

from jaxmm import LLM, RawPrompt, RequestError, SamplingParams, SettingsError
from jaxmm.chat.messages import parse_prompt
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.intake.defaults import Defaults
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.processors import Processors
from jaxmm.ops.sampling_rows import SAMPLED
from jaxmm.params import PromptOptions
from jaxmm.reply import join
from tests.support import TINY

CONTEXT = 100
PROMPT = [1] * 40


def builder_of(config=None, overrides=None, *, added=(), special=True):
    pretrained = AutoTokenizer.from_pretrained(TINY)
    pretrained.add_tokens(list(added), special_tokens=special)
    tokenizer = Tokenizer(pretrained, "{{ messages }}", Processors())
    prompts = PromptBuilder(tokenizer, Processors(), CONTEXT, 0, {})
    return JobBuilder(prompts, Defaults(config or {}, overrides), tokenizer.size)


def job_of(builder, **options):
    conversation = parse_prompt(RawPrompt(PROMPT))
    [job] = builder.build(conversation, SamplingParams(**options), PromptOptions())
    return job


def room(builder, **options):
    return job_of(builder, **options).request.max_length - len(PROMPT)


def reply_if_it_writes(builder, text, **options):
    job = job_of(builder, **options)
    pieces = []
    for token in builder.tokenizer.backend.encode(text).ids:
        job.request.token_ids.append(token)
        pieces.append(job.accept(np.zeros(1, SAMPLED), 0))
        if pieces[-1].finish_reason:
            break
    return join(pieces)[0]


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({}, "<doctag>a</doctag>"),
        ({"include_stop_str_in_output": True}, "<doctag>a</doctag>"),
        ({"ignore_eos": True}, "<doctag>a</doctag>b"),
        ({"stop": ["</doctag>", "<end>"]}, "<doctag>a"),
        ({"skip_special_tokens": True}, "a"),
        ({"skip_special_tokens": False, "ignore_eos": True}, "<doctag>a</doctag><end>b"),
    ],
)
def test_markup_in_special_tokens_is_kept_without_the_end_token(options, text):
    builder = builder_of(added=["<doctag>", "</doctag>"])
    assert reply_if_it_writes(builder, "<doctag>a</doctag><end>b", **options).text == text


def test_other_models_leave_their_special_tokens_out():
    assert reply_if_it_writes(builder_of(added=["<ref>"]), "<ref>a").text == "a"
    with_plain_markup = builder_of(added=["<fcel>"], special=False)
    assert reply_if_it_writes(with_plain_markup, "<fcel>a<global-img>").text == "<fcel>a"


def test_max_tokens_of_the_whole_context_means_as_many_as_fit():
    builder = builder_of({"max_new_tokens": 5})
    assert [room(builder, max_tokens=count) for count in (60, CONTEXT, 10**6)] == [60] * 3
    for options in ({"max_tokens": CONTEXT - 1}, {"max_tokens": CONTEXT, "min_tokens": 61}):
        with pytest.raises(RequestError, match="maximum context length is 100"):
            room(builder, **options)


def test_generate_lowers_a_max_tokens_that_chat_refuses(tiny_llm):
    prompt = [1] * 2040
    params = SamplingParams(max_tokens=100, ignore_eos=True)
    for given in (params, [params]):
        [reply] = tiny_llm.generate([prompt], given)
        assert (len(reply.token_ids), reply.finish_reason) == (8, "length")
    with pytest.raises(RequestError, match="maximum context length"):
        tiny_llm.chat(RawPrompt(prompt), params)


def test_a_request_wins_over_the_overrides_and_they_over_the_model():
    config = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1}
    builder = builder_of(config, {"temperature": 0.2, "top_k": 5, "min_p": None})
    sampling = job_of(builder, top_k=3).request.sampling
    assert (sampling.top_k, sampling.temperature, sampling.top_p, sampling.min_p) == (
        3,
        0.2,
        0.8,
        0,
    )
    assert job_of(builder_of(config, {"do_sample": False})).request.sampling.temperature == 0


def test_only_an_overridden_max_new_tokens_is_a_cap():
    config = {"max_new_tokens": 5}
    assert [room(builder_of(config), max_tokens=count) for count in (None, 30)] == [5, 30]
    capped = builder_of(config, {"max_new_tokens": 20})
    assert [room(capped, max_tokens=count) for count in (None, 9, 99, 999)] == [20, 9, 20, 20]
    assert room(builder_of(config, {"max_new_tokens": 80})) == 60
    with pytest.raises(RequestError, match="min_tokens is above 20"):
        room(capped, min_tokens=21)


def test_loop_control_comes_from_the_overrides_until_a_request_turns_it_off():
    detection = {"repetition_detection": {"max_pattern_size": 1, "min_count": 2}}
    builder = builder_of({}, detection)
    assert reply_if_it_writes(builder, "aaa").text == "aa"
    assert reply_if_it_writes(builder, "aaa", repetition_detection={}).text == "aaa"
    assert reply_if_it_writes(builder_of(detection), "aaa").text == "aaa"
    banning = builder_of({}, {"no_repeat_ngram_size": 2})
    assert job_of(banning).restricted and not job_of(banning, no_repeat_ngram_size=0).restricted


def test_a_whitelist_is_held_to_the_vocabulary():
    with pytest.raises(RequestError, match="whitelist_token_ids has a token id above"):
        job_of(builder_of(), vllm_xargs={"ngram_size": 2, "whitelist_token_ids": [9999]})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_tokens": 9}, "takes max_new_tokens, .* not 'max_tokens'"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"temperature": "hot"}, "temperature must be"),
        ({"do_sample": "false"}, "do_sample must be true or false"),
        ({"vllm_xargs": {"a": 1}}, "'a' in vllm_xargs"),
        ("{temperature: 0}", "is not JSON"),
    ],
)
def test_wrong_overrides_are_refused_at_the_start(overrides, message):
    with pytest.raises(SettingsError, match=f"override_generation_config.*{message}"):
        LLM(TINY, override_generation_config=overrides)
