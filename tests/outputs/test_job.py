from functools import cache

import numpy as np
import pytest

from jaxmm import SamplingParams
from jaxmm.chat.expectation import Expectation
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.chat.tools import parse_tools
from jaxmm.media.processors import Processors
from jaxmm.model_files.folder import ModelFolder
from jaxmm.models.idefics3.processor import Idefics3Processor
from jaxmm.models.phi3_vision.processor import Phi3VisionProcessor
from jaxmm.ops.sampling_rows import SAMPLED
from jaxmm.outputs.grammar import Grammars
from jaxmm.outputs.job import Job
from jaxmm.params import PromptOptions
from jaxmm.reply import join
from jaxmm.scheduler.prompt import Prompt
from jaxmm.scheduler.request import Request, Sampling
from tests.support import SHARED, TINY, TOOLS, needs_shared

END = 256
THINKING = Expectation(thinking=True, tools=parse_tools(PromptOptions(tools=TOOLS)))
ASK = '<tool_call>\n{"name": "weather", "arguments": {"city": "Q:", "days": 2}}\n</tool_call>'


@cache
def tiny_tokenizer(*added):
    """The tiny model's tokens are bytes."""
    folder = ModelFolder(TINY)
    tokenizer = Tokenizer.load(folder, Processors(Idefics3Processor(folder)))
    tokenizer.size += tokenizer.backend.add_tokens(list(added))
    return tokenizer


def pieces_of(tokens, expected=Expectation(), **params):  # noqa: B008
    request = Request(Prompt([0], np.zeros((3, 1)), []), 1 + len(tokens), Sampling())
    job = Job(request, SamplingParams(**params), tiny_tokenizer(), {END}, expected=expected)
    pieces = []
    for token in tokens:
        request.token_ids.append(token)
        pieces.append(job.accept(np.array([(token, -1.0)], SAMPLED), 0))
        if pieces[-1].finish_reason:
            break
    return pieces


def test_characters_that_span_tokens_are_streamed_whole():
    text = "a🦜𠜎é"
    pieces = pieces_of(text.encode(), logprobs=0)
    assert [piece.text for piece in pieces if piece.text] == list(text)
    assert b"".join(piece.logprobs[0].utf8 for piece in pieces) == text.encode()


@pytest.mark.parametrize(
    ("tokens", "stop", "text", "reason"),
    [
        (b"one STOP two", "STOP", "one ", "stop"),
        (b"aaab", ["aab"], "a", "stop"),
        (b"x STO y", "STOP", "x STO y", "length"),
        (b"x STO", "STOP", "x STO", "length"),
        ([*b"x STO", END, 65], "STOP", "x STO", "stop"),
        (b"abcd", ["bcd", "c"], "ab", "stop"),
    ],
)
def test_no_part_of_a_stop_string_is_streamed(tokens, stop, text, reason):
    pieces = pieces_of(tokens, stop=stop)
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (text, reason)


@pytest.mark.parametrize(
    ("tokens", "params", "text", "stop_reason"),
    [
        (b"ab.cd", {"stop": "."}, "ab", "."),
        (b"ab.cd", {"stop": ".", "include_stop_str_in_output": True}, "ab.", "."),
        (b"a.b.c", {"stop": ".", "min_tokens": 2}, "a.b", "."),
        (b"abc", {"stop_token_ids": [98]}, "a", 98),
        ([97, END, 98], {}, "a", None),
        ([97, END, 98], {"ignore_eos": True}, "ab", None),
        ([97, END, 98], {"ignore_eos": True, "skip_special_tokens": False}, "a<end>b", None),
    ],
)
def test_what_ends_a_reply_and_what_it_shows(tokens, params, text, stop_reason):
    pieces = pieces_of(tokens, **params)
    assert ("".join(piece.text for piece in pieces), pieces[-1].stop_reason) == (text, stop_reason)


@pytest.mark.parametrize(
    ("written", "stop", "reasoning", "text", "calls", "stop_reason"),
    [
        ("Q: a</think>\n\nYes. Q: b", "Q:", "Q: a", "Yes. ", 0, "Q:"),
        ("a\nb\n</think>\n\nYes.\nNo.", "\n", "a\nb", "Yes.", 0, "\n"),
        (f"a</think>{ASK}", "Q:", "a", "", 1, None),
        (f"a</think>Q:{ASK}", "Q:", "a", "", 0, "Q:"),
        ("a</think>b", "</think>", "a", "", 0, "</think>"),
        (f"a</think>{ASK}{ASK}", "</tool_call>", "a", "", 1, "</tool_call>"),
    ],
)
def test_stop_strings_apply_to_the_answer(written, stop, reasoning, text, calls, stop_reason):
    [reply] = join(pieces_of(written.encode(), THINKING, stop=stop))
    assert (reply.reasoning, reply.text) == (reasoning, text)
    assert (len(reply.tool_calls), reply.stop_reason) == (calls, stop_reason)


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        ("a\ufffd".encode(), "a\ufffd"),
        ([*"\ufffd\ufffd".encode(), END], "\ufffd\ufffd"),
        ("a\ufffdb".encode(), "a\ufffdb"),
        ("a\ufffd🦜".encode()[:-1], "a\ufffd"),
        ("a\ufffd".encode()[:-1], "a"),
    ],
)
def test_a_written_replacement_character_is_kept_and_a_cut_off_character_is_not(tokens, text):
    assert join(pieces_of(tokens))[0].text == text


@pytest.mark.parametrize(
    ("tokens", "offsets"),
    [
        ("éab".encode(), [0, 0, 1, 2]),
        ([*"\ufffda".encode(), END], [0, 0, 0, 1, 2]),
        (b"a\xc3bc", [0, 1, 2, 3]),
    ],
)
def test_each_token_knows_the_character_where_it_starts(tokens, offsets):
    [reply] = join(pieces_of(tokens, logprobs=0))
    assert [entry.text_offset for entry in reply.logprobs] == offsets


@pytest.mark.parametrize("added", [(), ("<tool_call>", "</tool_call>")], ids=["spelled", "tokens"])
def test_a_required_call_that_ends_a_thought_is_bound_by_its_grammar(added):
    tokenizer = tiny_tokenizer(*added)
    tools = parse_tools(PromptOptions(tools=TOOLS, tool_choice="required"))
    expected = Expectation(thinking=True, tools=tools)
    matcher = Grammars(tokenizer, 0, [END]).matcher(SamplingParams(), expected)
    request = Request(Prompt([0], np.zeros((3, 1)), []), 999, Sampling())
    job = Job(request, SamplingParams(), tokenizer, {END}, matcher, expected=expected)

    def allowed():
        bans = np.unpackbits(job.banned(tokenizer.size).view(np.uint8), bitorder="little")
        return set(np.flatnonzero(bans[: tokenizer.size] == 0))

    def write(text):
        for token in tokenizer.backend.encode(text).ids:
            request.token_ids.append(token)
            yield job.accept(None, 0)

    pieces = [*write("Hm.\n")]
    assert allowed() == set(range(tokenizer.size)) - {END}
    pieces += write("<tool_call>")
    assert allowed() == {ord("\n")}
    pieces += write(ASK.removeprefix("<tool_call>") + "<end>")
    [reply] = join(pieces)
    assert (reply.reasoning, reply.reasoning_tokens, reply.text) == ("Hm.", 4, "")
    assert ([call.name for call in reply.tool_calls], reply.finish_reason) == (
        ["weather"],
        "tool_calls",
    )


@needs_shared
def test_byte_fallback_tokens_keep_a_continuations_space_and_survive_a_broken_character():
    folder = ModelFolder(SHARED / "model-configs/Phi-3-vision-128k-instruct")
    tokenizer = Tokenizer.load(folder, Processors(Phi3VisionProcessor(folder)))
    request = Request(Prompt([1], np.zeros((3, 1)), []), 99, Sampling())
    job = Job(request, SamplingParams(), tokenizer, set(), expected=Expectation(continues=True))
    text = ""
    for token in ("▁a", "<0x0A>", "<0xF0>", "<0x9F>", "▁the"):
        request.token_ids.append(tokenizer.backend.token_to_id(token))
        text += job.accept(None, 0).text
    assert text == " a\n the"


@pytest.mark.parametrize(
    ("wanted", "budget", "written"),
    [
        ("<think>abcdef", 2, "<think>ab</think>"),
        ("<think>abcdef", 0, "<think></think>"),
        ("<think>a</thing", 4, "<think>a</think>"),
        ("<think>a</think>bcdefgh", 12, "<think>a</think>bcdefgh"),
        ("No thought <think>abc", 0, "No thought <think>abc"),
    ],
)
def test_a_budget_counts_from_the_mark_with_which_the_model_opens_a_thought(
    wanted, budget, written
):
    tokenizer = tiny_tokenizer()
    request = Request(Prompt([0], np.zeros((3, 1)), []), 999, Sampling())
    params = SamplingParams(thinking_token_budget=budget)
    job = Job(request, params, tokenizer, {END}, expected=Expectation(may_think=True))
    for place in range(len(written)):
        request.tokens_in_flight = 1
        bans = job.banned(tokenizer.size)
        if bans is None:
            token = ord(wanted[place])
        else:
            [token] = np.flatnonzero(np.unpackbits(~bans.view(np.uint8), bitorder="little"))
        request.token_ids.append(int(token))
        job.accept(None, 0)
    assert bytes(request.token_ids[1:]).decode() == written
