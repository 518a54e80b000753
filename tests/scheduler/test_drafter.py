"""What is drafted, and when drafting stops by itself."""

import pytest

from jaxmm import SettingsError
from jaxmm.options.settings import Settings
from jaxmm.options.speculation import Speculation
from jaxmm.scheduler.drafter import Drafting, Verdict
from jaxmm.scheduler.limits import SchedulerLimits
from jaxmm.scheduler.lookup import Lookup
from jaxmm.scheduler.scheduler import Scheduler
from tests.scheduler.test_scheduler import make_request


@pytest.mark.parametrize(
    ("text", "unread", "guess"),
    [
        ("the cat sat. the", 0, " cat"),
        ("the cat sat. the", 2, "at s"),
        ("a red fox, the fog, a red fo", 0, "x, t"),  # the longest match, not the latest
        ("xyz12 xyz34 -xyz", 0, "34 -"),
        ("ababab", 0, "abab"),
        ("no repeats", 0, ""),
        ("ab", 0, ""),
    ],
)
def test_lookup_continues_the_longest_earlier_match(text, unread, guess):
    request = make_request([list(text.encode())], 99)
    request.computed = len(text) + unread
    assert bytes(Lookup(Speculation("ngram", 4))(request, 4)).decode() == guess


def drafted_steps(is_right, steps, requests=1):
    drafting = Drafting(Speculation("mtp", 3), most_requests=2, break_even=0.25)
    scheduler = Scheduler(SchedulerLimits(4, 64, 1, 99, 1, drafting=drafting))
    for _ in range(requests):
        scheduler.add(make_request([[1]], 9999))
    found = []
    for number in range(steps):
        step = scheduler.schedule()
        found += [number] if step.drafts else []
        for request in scheduler.running:
            drafted = len(step.drafts.get(request, ()))
            accepted = drafted if is_right(number) else 0
            if drafted:
                scheduler.take_back(Verdict(request, drafted, accepted))
            for _ in range(1 + accepted):
                scheduler.append(request, 0)
    return found


def test_wrong_drafts_are_soon_given_up_and_seldom_tried_again():
    assert 0 < len(drafted_steps(lambda step: False, 500)) < 15


def test_drafts_come_back_when_they_are_right_again():
    found = drafted_steps(lambda step: step >= 100, 300)
    assert len([step for step in found if step >= 200]) > 85


def test_a_reply_that_strays_and_then_copies_its_prompt_has_drafts_again_at_once():
    prompt = list(range(100, 200))
    strays = [token for start in range(100, 140, 5) for token in (start, start + 1, start + 2, 0)]
    text = prompt + strays + prompt[40:] + [0] * 4
    drafting = Drafting(Speculation("ngram", 4), most_requests=1, break_even=0.25)
    scheduler = Scheduler(SchedulerLimits(1, 128, 1, 99, 1, drafting=drafting))
    scheduler.add(request := make_request([prompt], 9999))
    drafted_at = []
    while len(request.token_ids) < len(text) - 4:
        known = len(request.token_ids)
        drafts = scheduler.schedule().drafts.get(request, [])
        accepted = sum(drafts[: i + 1] == text[known : known + i + 1] for i in range(len(drafts)))
        if drafts:
            drafted_at.append(known - len(prompt) - len(strays))
            scheduler.take_back(Verdict(request, len(drafts), accepted))
        for token in text[known : known + 1 + accepted]:
            scheduler.append(request, token)
    assert not [place for place in drafted_at if -12 < place < 0]
    assert 0 < min(place for place in drafted_at if place >= 0) < 10


def test_one_miss_does_not_misplace_all_later_drafts_while_steps_overlap():
    text = list(range(100, 160))
    drafting = Drafting(Speculation("ngram", 3), most_requests=1, break_even=0)
    scheduler = Scheduler(SchedulerLimits(1, 128, 1, 99, 1, drafting=drafting))
    scheduler.add(request := make_request([text[:1]], 9999))
    spoilt = [*text[:3], 0, *text[4:]]
    scheduler.drafter.guess = lambda request, count: spoilt[request.computed :][:count]
    in_flight = scheduler.schedule()
    for _ in range(12):
        step, in_flight = in_flight, scheduler.schedule()
        known = len(request.token_ids)
        drafts = step.drafts.get(request, [])
        accepted = sum(drafts[: i + 1] == text[known : known + i + 1] for i in range(len(drafts)))
        if drafts:
            scheduler.take_back(Verdict(request, len(drafts), accepted))
        for token in text[known : known + 1 + accepted]:
            scheduler.append(request, token)
    assert len(request.token_ids) > 32  # one token a step would give 13


def test_a_large_batch_has_no_drafts():
    assert drafted_steps(lambda step: True, 9, requests=2)
    assert not drafted_steps(lambda step: True, 99, requests=3)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"method": "ngram"}, ("ngram", 5, 3, 6)),
        ({"model": "[ngram]", "prompt_lookup_max": 2}, ("ngram", 5, 2, 2)),
        ({"method": "ngram", "prompt_lookup_min": 9}, ("ngram", 5, 9, 9)),
        ({"method": "qwen3_next_mtp", "num_speculative_tokens": 1}, ("mtp", 1, 3, 6)),
    ],
)
def test_vllms_spellings_are_read(config, expected):
    assert Settings.parse({"speculative_config": config}).speculation == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("ngram", "must be a JSON object"),
        ({}, "ngram or mtp, not None"),
        ({"method": "eagle3", "model": "a/b"}, "not 'eagle3'"),
        ({"method": "mtp", "prompt_lookup_max": 3}, "and not prompt_lookup_max"),
        ({"method": "mtp", "num_speculative_tokens": 8}, "from 1 to 7, not 8"),
        ({"method": "mtp", "num_speculative_tokens": True}, "not True"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "from 4 to"),
        ({"method": "ngram", "num_speculative_tokens": 6}, "no room for a token and the 6"),
    ],
)
def test_a_bad_config_is_refused_by_name(config, message):
    with pytest.raises(SettingsError, match=message):
        Settings.parse({"speculative_config": config, "max_num_batched_tokens": 6})


def test_keys_that_choose_vllms_kernels_get_a_notice(caplog):
    Settings.parse({"speculative_config": {"method": "mtp", "moe_backend": "triton"}})
    assert "speculative-config.moe_backend" in caplog.text
