"""Loop control in one job, against the plainest statement of each rule."""

import random
import re

import numpy as np
import pytest

from jaxmm import RequestError, SamplingParams
from jaxmm.chat.expectation import Expectation
from jaxmm.ops.sampling_rows import SAMPLED
from jaxmm.outputs.job import Job
from jaxmm.outputs.token_rules import TokenRules
from jaxmm.reply import join
from jaxmm.scheduler.prompt import Prompt
from jaxmm.scheduler.request import Request, Sampling
from tests.outputs.test_job import END, pieces_of, tiny_tokenizer

VOCAB = 277
NO_ROW = np.zeros(1, SAMPLED)


def job_of(prompt, room, expected=Expectation(), **options):  # noqa: B008
    params = SamplingParams(**options)
    tokenizer = tiny_tokenizer()
    prompt = Prompt(list(prompt), np.zeros((3, len(prompt))), [])
    request = Request(prompt, len(prompt.token_ids) + room, Sampling())
    rules = TokenRules(params, tokenizer, VOCAB) if params.allowed_token_ids else None
    return Job(request, params, tokenizer, {END}, None, 0, expected, rules, joins_pieces=True)


def banned_ids(job):
    """For the next token, with none in flight before it."""
    job.request.tokens_in_flight = 1
    bits = job.banned(VOCAB)
    job.request.tokens_in_flight = 0
    words = [] if bits is None else bits.tolist()
    return {32 * at + bit for at, word in enumerate(words) for bit in range(32) if word >> bit & 1}


def write(job, token):
    job.request.token_ids.append(token)
    return job.accept(NO_ROW, 0)


def echoing_text(rng, length):
    """Few letters, in stretches that are often copies of what came just before."""
    text = ""
    while len(text) < length:
        text += rng.choice("abc") + text[-rng.randint(1, 9) :] * rng.choice([0, 0, 1, 1, 2, 4])
    return text[:length]


def repeats(text, size, whitelist=""):
    """The letters that would end an n-gram which the text already holds."""
    start = text[len(text) - size + 1 :]
    return {ord(x) for x in "abc" if len(text) >= size and start + x in text and x not in whitelist}


def test_detection_ends_a_reply_where_a_regex_first_finds_a_loop():
    rng = random.Random(0)
    reasons = []
    for _ in range(300):
        text = echoing_text(rng, 60)
        least, count, min_tokens = rng.randint(0, 5), rng.randint(2, 5), rng.choice([0, 0, 25])
        most = least + rng.randint(1, 5)
        loop = re.compile(rf"(.{{{max(least, 1)},{most}}})\1{{{count - 1}}}$")
        ends = (end for end in range(min_tokens, len(text)) if loop.search(text[:end]))
        end = next(ends, len(text))

        detection = {"min_pattern_size": least, "max_pattern_size": most, "min_count": count}
        job = job_of(b"ab" * 9, len(text), repetition_detection=detection, min_tokens=min_tokens)
        for token in text.encode():
            job.request.token_ids.append(token)
            if job.may_hold(token):
                job.release()
            elif (last := job.accept(NO_ROW, 0)).finish_reason:
                break
        assert len(job.request.token_ids) - job.request.prompt_length == end
        assert last.finish_reason == ("repetition" if end < len(text) else "length")
        reasons.append(last.finish_reason)
    assert 50 < reasons.count("repetition") < 250


def test_a_loop_gives_out_held_text_and_yields_to_a_stop():
    detection = {"max_pattern_size": 1, "min_count": 3}
    [reply] = join(pieces_of(b"xaaabc", repetition_detection=detection, stop="aaab"))
    assert (reply.text, reply.finish_reason) == ("xaaa", "repetition")
    assert reply.stop_reason == "repetition_detected"
    [reply] = join(pieces_of(b"xaaabc", repetition_detection=detection, stop="aaa"))
    assert (reply.text, reply.finish_reason, reply.stop_reason) == ("x", "stop", "aaa")


@pytest.mark.parametrize("off", [{}, {"max_pattern_size": 0, "min_count": 2}])
def test_detection_can_be_turned_off(off):
    assert pieces_of(b"aaaa", repetition_detection=off)[-1].finish_reason == "length"


@pytest.mark.parametrize("size", [1, 2, 3, 6, 12])
def test_each_ban_is_of_the_tokens_that_would_repeat_an_ngram_in_its_own_scope(size):
    rng = random.Random(size)
    for _ in range(8):
        whole = echoing_text(rng, 70)
        cut, window = rng.choice([1, 5, 30]), size + rng.randint(0, 9)
        prompt, output = whole[:cut], whole[cut:]
        windowed = {"ngram_size": size, "window_size": window, "whitelist_token_ids": {ord("c")}}
        options = [
            {"no_repeat_ngram_size": size},
            {"vllm_xargs": {"no_repeat_ngram_size": size, "debug": False}},
            {"vllm_xargs": windowed},
            {"no_repeat_ngram_size": size + 1, "vllm_xargs": windowed},
        ]
        jobs = [job_of(prompt.encode(), len(output), **each) for each in options]
        for length, token in enumerate(output.encode()):
            written = output[:length]
            in_window = repeats(written[-window:], size, whitelist="c")
            assert [banned_ids(job) for job in jobs] == [
                repeats(prompt + written, size),
                repeats(written, size),
                in_window,
                repeats(prompt + written, size + 1) | in_window,
            ]
            for job in jobs:
                write(job, token)


def test_a_window_is_100_tokens_unless_it_is_given():
    for gap, expected in [(97, {2}), (98, set())]:
        job = job_of([0], 200, vllm_xargs={"ngram_size": 2})
        for token in [1, 2, *range(100, 100 + gap), 1]:
            write(job, token)
        assert banned_ids(job) == expected


def test_a_prompts_token_beyond_the_vocabulary_needs_no_ban():
    assert banned_ids(job_of([5, 9999], 9, no_repeat_ngram_size=1)) == {5}


def test_a_reply_ends_when_the_whole_vocabulary_is_banned():
    job = job_of(range(VOCAB), 9, no_repeat_ngram_size=1, logprobs=0)
    assert banned_ids(job) == set()
    piece = write(job, 97)
    assert (piece.token_ids, piece.text, piece.logprobs) == ([], "", [])
    assert (piece.finish_reason, piece.stop_reason) == ("repetition", None) and piece.timing


@pytest.mark.parametrize("thinking", [False, True])
def test_a_dead_end_gives_out_held_text_and_counts_no_token(thinking):
    options = {"no_repeat_ngram_size": 1, "allowed_token_ids": list(b"a<"), "stop": "<b"}
    job = job_of([0], 9, Expectation(thinking=thinking), **options)
    pieces = []
    for token in b"a<a":
        banned_ids(job)
        pieces.append(write(job, token))
    assert pieces[1].text == pieces[1].reasoning == ""
    [reply] = join(pieces)
    assert (reply.reasoning if thinking else reply.text) == "a<"
    assert (reply.token_ids, reply.reasoning_tokens) == (list(b"a<"), 2 * thinking)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("repetition_detection", 3, "must be an object"),
        ("repetition_detection", {"max_size": 3}, "'max_size' in repetition_detection"),
        ("repetition_detection", {"max_pattern_size": 3}, "min_count of at least 2"),
        ("repetition_detection", {"max_pattern_size": 4097}, "max_pattern_size .* to 4096"),
        ("repetition_detection", {"min_pattern_size": 2, "min_count": 2}, "is above max_pattern"),
        ("repetition_detection", {"max_pattern_size": 2, "min_count": 2.5}, "min_count .* whole"),
        ("no_repeat_ngram_size", 257, "no_repeat_ngram_size .* from 0 to 256"),
        ("vllm_xargs", {"top_n_sigma": 1}, "'top_n_sigma' in vllm_xargs"),
        ("vllm_xargs", {"no_repeat_ngram_size": 257}, "vllm_xargs.no_repeat_ngram_size"),
        ("vllm_xargs", {"ngram_size": 0}, "ngram_size .* from 1 to 256"),
        ("vllm_xargs", {"ngram_size": 101}, r"window_size \(100\) is below"),
        ("vllm_xargs", {"window_size": 9}, "need ngram_size"),
        ("vllm_xargs", {"no_repeat_ngram_size": 2, "whitelist_token_ids": []}, "need ngram_size"),
        ("vllm_xargs", {"ngram_size": 2, "whitelist_token_ids": "1"}, "list of up to 1024"),
        ("vllm_xargs", {"ngram_size": 2, "whitelist_token_ids": [[1]]}, "Each of vllm_xargs.white"),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, value, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**{name: value})
