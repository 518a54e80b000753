"""Launching a step before reading the last must change no token."""

import random

from jaxmm import SamplingParams
from tests.support import TINY, is_idle, noise, start_tight, user, wait_until


def run(seed, **settings):
    """Streams that stop in every way, under preemption, of which some are dropped part-way."""
    rng, streams = random.Random(seed), []
    with start_tight(TINY, **settings) as llm:
        for number in range(40):
            params = SamplingParams(
                max_tokens=rng.choice([1, 30, 120]),
                temperature=rng.choice([0, 1.5]),
                seed=number,
                stop=rng.choice([None, ["a", "%%"]]),
                stop_token_ids=rng.choice([None, rng.sample(range(256), 8)]),
                frequency_penalty=rng.choice([0, 0.5]),
                min_tokens=rng.choice([0, 1]),
                structured_outputs=rng.choice([None, None, {"regex": "[a-z]{3,70}"}]),
            )
            images = [{"url": noise(40, 40, rng.randrange(3)), "detail": "low"}] * rng.randrange(2)
            messages = user("x" * rng.randrange(100), *images)
            streams.append((llm.stream(messages, params), rng.choice([3, 999, 999])))
        pieces = [[next(stream)] for stream, _ in streams]
        for own, (stream, most) in zip(pieces, streams, strict=True):
            own += [piece for _, piece in zip(range(most), stream, strict=False)]
            stream.close()
        wait_until(lambda: is_idle(llm))
        assert llm.stats.preemptions
    return [[(piece.token_ids, piece.text, piece.finish_reason) for piece in own] for own in pieces]


def test_overlapped_and_synchronous_runs_give_the_same_tokens():
    overlapped = run(0)
    assert overlapped == run(0, async_scheduling=False)
    assert {own[-1][2] for own in overlapped} == {"stop", "length", None}
