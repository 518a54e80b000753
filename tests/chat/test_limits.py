"""What the chat template and the tokenizer are given: just within each limit, and far beyond."""

import numpy as np
import pytest

from jaxmm import RawPrompt, RequestError, SamplingParams
from jaxmm.chat.messages import parse_prompt
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.intake.defaults import Defaults
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.media.processors import Processors
from jaxmm.params import PromptOptions
from tests.support import measure, user

CONTEXT = 512
CHARACTERS = 4_194_304


@pytest.fixture(scope="module")
def builder():
    return PromptBuilder(Tokenizer.of_bytes(Processors()), Processors(), CONTEXT, 0, {})


def count(builder, prompt, **options):
    return len(measure(builder, prompt, **options).token_ids)


def nested(depth, width=1):
    """Each level holds the next one `width` times, as only the library can be given it."""
    value = []
    for _ in range(depth - 1):
        value = [value] * width
    return value


def endless():
    value = []
    value.append(value)
    return value


def as_variable(value):
    return {"prompt": user("Hi"), "chat_template_kwargs": {"x": value}}


def as_tool(value):
    return {"prompt": user("Hi"), "tools": [{"function": {"name": "f", "description": value}}]}


def as_arguments(value):
    call = {"function": {"name": "f", "arguments": {"x": value}}}
    return {"prompt": [{"role": "assistant", "tool_calls": [call]}]}


@pytest.mark.parametrize("place", [as_variable, as_tool, as_arguments])
def test_depth_and_width_are_bounded_wherever_json_may_stand(builder, place):
    assert count(builder, **place(nested(122)))
    for value, message in [
        (nested(100_000), "may nest 128 deep"),
        (endless(), "may nest 128 deep"),
        (nested(100, width=2), "over 250,000 values"),
        (nested(5, width=10_000), "over 250,000 values"),
        (["x" * 10**6] * 10**5, f"over {CHARACTERS} characters"),
    ]:
        with pytest.raises(RequestError, match=message):
            count(builder, **place(value))


def test_values_just_within_the_limit_are_taken(builder):
    assert count(builder, **as_variable([0] * 249_990)) == count(builder, user("Hi"))


def test_arguments_given_as_text_count_as_their_values(builder):
    call = {"function": {"name": "f", "arguments": f'{{"x": {[0] * 300_000}}}'}}
    with pytest.raises(RequestError, match=r"a call's arguments.*over 250,000 values"):
        count(builder, [{"role": "assistant", "tool_calls": [call]}])


def test_a_variable_counts_once_for_each_message(builder):
    variables = {"eos_token": "x" * (CHARACTERS - 1000)}
    assert count(builder, user("Hi"), chat_template_kwargs=variables)
    with pytest.raises(RequestError, match=f"chat_template_kwargs.*over {CHARACTERS} characters"):
        count(builder, user("Hi") * 10_000, chat_template_kwargs=variables)


def test_vast_text_is_refused_before_the_template_or_the_tokenizer_sees_it(builder):
    text = " " * (10 * CHARACTERS)
    for prompt in (user(text), RawPrompt(text)):
        with pytest.raises(RequestError, match=f"context length is 512.*{CHARACTERS} characters"):
            count(builder, prompt)


def test_parts_are_counted_before_they_are_read(builder):
    part = {"type": "text", "text": ""}
    assert count(builder, [{"role": "user", "content": [part] * 50_000}])
    for key in ("content", "tool_calls"):
        with pytest.raises(RequestError, match="2,000,000 parts and tool calls"):
            parse_prompt([{"role": "assistant", key: [None] * 1000}] * 2000)


class Untouchable(list):
    def __iter__(self):
        raise AssertionError("The ids were looked at.")


def test_the_count_of_token_ids_is_checked_before_any_id(builder):
    jobs = JobBuilder(builder, Defaults({}), 257)

    def build(ids, **params):
        return jobs.build(parse_prompt(RawPrompt(ids)), SamplingParams(**params), PromptOptions())

    vast = Untouchable([1] * 2_200_000)
    with pytest.raises(RequestError, match=r"context length is 512 tokens\. The request needs 22"):
        build(vast)
    with pytest.raises(RequestError, match="over 524288 of text"):
        count(builder, RawPrompt(vast))
    with pytest.raises(RequestError, match="limit is 2,097,152"):
        builder.tokenizer.decode(vast)

    assert build([np.int32(1)] * (CONTEXT - 1))[0].request.token_ids == [1] * (CONTEXT - 1)
    for wrong in (-1, 257, 1.0, True, "1", None):
        with pytest.raises(RequestError, match="token id"):
            build([1, wrong])
    with pytest.raises(RequestError, match="context length"):
        build([1, 1], max_tokens=CONTEXT - 1)
    [job] = build([1, 1], max_tokens=CONTEXT - 1, clip_max_tokens=True)
    assert job.request.max_length == CONTEXT
