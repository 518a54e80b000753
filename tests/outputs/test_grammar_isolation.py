"""No output format can end this process, hold it up for long, or take memory without bound."""

import json
import os
import random
import signal
import threading
import time
from concurrent.futures import CancelledError, ThreadPoolExecutor

import llguidance
import numpy as np
import pytest

from jaxmm import OverloadedError, RequestError, SamplingParams
from jaxmm.chat.expectation import Expectation
from jaxmm.chat.formats.json_calls import JsonCalls
from jaxmm.chat.formats.xml_calls import XmlCalls
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.chat.tools import parse_tools
from jaxmm.intake.backlog import Backlog
from jaxmm.intake.defaults import Defaults
from jaxmm.intake.intake import CallOptions, Entry, Intake
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.prompt_builder import PromptBuilder
from jaxmm.intake.sender import Sender
from jaxmm.isolation.children import Child, ForkServer
from jaxmm.media.fetch import Fetcher
from jaxmm.media.processors import Processors
from jaxmm.outputs.grammar import Grammars
from jaxmm.params import PromptOptions
from tests.isolation import faults
from tests.support import user, wait_until

END = 256


def required(count):
    return {"type": "object", "required": [f"p{i}" for i in range(count)]}


def free_properties(count):
    properties = {f"p{i}": True for i in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


SLOW = required(60_000)  # several seconds


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.of_bytes(Processors())


@pytest.fixture
def grammars(tokenizer):
    grammars = Grammars(tokenizer, 0, [END])
    yield grammars
    grammars.close()


@pytest.fixture
def forks(monkeypatch):
    """The id of each process that is forked."""
    pids = []
    real = ForkServer.fork

    def fork(server):
        child = real(server)
        pids.append(child.pid)
        return child

    monkeypatch.setattr(ForkServer, "fork", fork)
    return pids


@pytest.fixture
def stopped(monkeypatch, forks, request):
    """Set once the first child has been stopped, before or after it is sent its grammar."""
    event = threading.Event()
    real = Child.send

    def stop(child):
        if not event.is_set():
            os.kill(child.pid, signal.SIGSTOP)
            event.set()

    def send(child, *arguments, **options):
        if request.param == "before sending":
            stop(child)
        real(child, *arguments, **options)
        stop(child)

    monkeypatch.setattr(Child, "send", send)
    monkeypatch.setattr("jaxmm.isolation.children._WAIT_FACTOR", 100)  # so no time limit ends it
    return event


def matcher_of(grammars, *others, **outputs):
    return grammars.matcher(SamplingParams(structured_outputs=outputs), Expectation(), *others)


def allowed(matcher):
    bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
    return np.flatnonzero(bits).tolist()


def test_a_schema_that_crashes_the_compiler_is_refused_and_remembered(grammars, forks):
    for _ in range(3):
        with pytest.raises(RequestError, match="too large or too complex: its compiler"):
            matcher_of(grammars, json=free_properties(30_000))
    assert len(forks) == 1
    assert allowed(matcher_of(grammars, json=free_properties(30))) == [ord("{")]


def test_only_the_same_salt_shares_a_compiled_grammar(grammars, forks):
    for salt in (None, "a", "b", "a", None):
        matcher_of(grammars, lambda: False, salt, regex="salted")
    assert len(forks) == 3


def test_compiling_has_a_time_limit(grammars, monkeypatch):
    monkeypatch.setattr("jaxmm.outputs.matcher.COMPILE_SECONDS", 0.3)
    monkeypatch.setattr("jaxmm.isolation.children._WAIT_FACTOR", 100)
    with pytest.raises(RequestError, match=r"took over 0\.3 s of CPU time"):
        matcher_of(grammars, json=SLOW)


def test_compiling_has_a_memory_limit(tokenizer, monkeypatch):
    monkeypatch.setattr("jaxmm.outputs.grammar.PROCESS_BYTES", 16 * 2**20)
    grammars = Grammars(tokenizer, 0, [END])
    assert allowed(matcher_of(grammars, regex="a")) == [ord("a")]
    with pytest.raises(RequestError, match="its compiler crashed"):
        matcher_of(grammars, json={"const": "x" * 500_000})
    grammars.close()


@pytest.mark.parametrize("stopped", ["before sending", "after sending"], indirect=True)
@pytest.mark.parametrize("method", ["prepare", "check"])
def test_compiling_ends_when_its_future_is_cancelled(tokenizer, forks, stopped, method):
    before = faults.descendants()
    builder = JobBuilder(
        PromptBuilder(tokenizer, Processors(), 2048, 0, {}), Defaults({}), tokenizer.size
    )
    intake = Intake(builder, Fetcher((), None), Backlog(None))
    params = SamplingParams(structured_outputs={"json": SLOW})
    entry = Entry(intake.parse(user("Hi")), params, sender=Sender(object()))
    arguments = entry, CallOptions(PromptOptions())

    async def prepare():
        async with intake.prepared(*arguments):
            pass

    intake.loop.start()
    with intake.loop.running(
        prepare() if method == "prepare" else intake.check(*arguments)
    ) as work:
        wait_until(stopped.is_set)
        assert work.cancel()
    wait_until(lambda: not faults.is_alive(forks[0]))
    intake.close()
    assert faults.descendants() <= before


def submit_waiter(pool, grammars, schema):
    """Returns once the request waits for its grammar, which is when it asks if it is cancelled."""
    waits = threading.Event()
    future = pool.submit(matcher_of, grammars, waits.set, json=schema)
    wait_until(waits.is_set)
    return future


@pytest.mark.parametrize("stopped", ["before sending"], indirect=True)
def test_requests_share_one_compiling_even_if_the_first_leaves(grammars, forks, stopped):
    first_left = threading.Event()
    with ThreadPoolExecutor(5) as pool:
        first = pool.submit(matcher_of, grammars, first_left.is_set, json=required(3))
        wait_until(stopped.is_set)
        others = [submit_waiter(pool, grammars, required(3)) for _ in range(4)]
        first_left.set()
        with pytest.raises(CancelledError):
            first.result()
        os.kill(forks[0], signal.SIGCONT)
    assert [allowed(other.result()) for other in others] == [[ord("{")]] * 4
    assert len(forks) == 1


@pytest.mark.parametrize("stopped", ["before sending"], indirect=True)
def test_a_request_that_leaves_its_grammar_half_sent_harms_no_other(grammars, forks, stopped):
    schema = {"const": "x" * 500_000}  # more than a socket holds
    first_left = threading.Event()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(matcher_of, grammars, first_left.is_set, json=schema)
        wait_until(stopped.is_set)
        other = submit_waiter(pool, grammars, schema)
        first_left.set()
        with pytest.raises(CancelledError):
            first.result()
    assert allowed(other.result()) == [ord('"')]
    assert len(forks) == 2
    wait_until(lambda: not faults.is_alive(forks[0]))


def test_only_running_requests_hold_native_matchers(grammars, forks):
    matchers = [matcher_of(grammars, json={"const": "x" * 102 * 1024}) for _ in range(1024)]
    grammar = matchers[0]._grammar
    for matcher in matchers[:6]:
        assert matcher.consume_token(ord('"'))
        assert allowed(matcher) == [ord("x")]
        matcher.close()
    assert len(forks) == 1
    assert grammar.bytes < 128 * 2**20
    grammar._child.send(faults.count_matchers, cpu_seconds=10)
    assert grammar._child.receive() == 1  # the last is freed with the next token


def test_the_cache_is_bounded_and_never_drops_a_grammar_in_use(grammars, forks, monkeypatch):
    monkeypatch.setattr("jaxmm.outputs.grammar_cache._MAX_RECENT", 2)
    monkeypatch.setattr("jaxmm.outputs.grammar_cache._MAX_GRAMMARS", 4)
    held = [matcher_of(grammars, regex="ab")]
    for count in range(10):
        matcher_of(grammars, regex=f"c{count}")
    wait_until(lambda: sum(map(faults.is_alive, forks)) == 3)
    held += [matcher_of(grammars, regex=regex) for regex in ("ab", "d", "e", "f")]
    assert len(forks) == 14
    with pytest.raises(OverloadedError, match="have 4 output formats"):
        matcher_of(grammars, regex="g")
    held.pop().close()
    assert allowed(matcher_of(grammars, regex="g")) == [ord("g")]
    assert held[0].consume_token(ord("a"))
    assert allowed(held[0]) == [ord("b")]


def test_no_grammar_is_compiled_while_those_in_use_fill_the_memory(grammars, monkeypatch):
    monkeypatch.setattr("jaxmm.outputs.grammar_cache._MAX_BYTES", 20 * 2**20)
    large = matcher_of(grammars, json={"const": "x" * 102 * 1024})
    with pytest.raises(OverloadedError, match="The limits are"):
        matcher_of(grammars, regex="a")
    large.close()
    assert allowed(matcher_of(grammars, regex="a")) == [ord("a")]


@pytest.mark.parametrize("fault", [faults.advance_or_crash, faults.advance_or_spin])
def test_a_fault_in_a_mask_fails_one_of_a_grammars_requests(grammars, monkeypatch, fault):
    monkeypatch.setattr("jaxmm.outputs.matcher.advance", fault)
    monkeypatch.setattr("jaxmm.outputs.matcher._BATCH_SECONDS", 0.5)
    texts = [b"a1", b"b2", b"c!", b"a3"]
    matchers = [matcher_of(grammars, regex="a.x|b.y|c.z") for _ in texts]
    for position in range(2):
        for matcher, text in zip(matchers, texts, strict=True):
            assert matcher.consume_token(text[position])
        if position == 0:  # so that the next tokens share a batch
            assert all(map(allowed, matchers))
    assert [bytes(allowed(matchers[row])) for row in (3, 0, 1)] == [b"x", b"x", b"y"]
    with pytest.raises(RequestError, match=r"its matcher (crashed|took over|gave no answer)"):
        matchers[2].compute_bitmask()


def test_a_process_that_is_killed_from_outside_fails_no_request(grammars, forks):
    matcher = matcher_of(grammars, regex="abc")
    assert matcher.consume_token(ord("a"))
    assert allowed(matcher) == [ord("b")]
    os.kill(forks[0], signal.SIGKILL)
    wait_until(lambda: not faults.is_alive(forks[0]))
    assert matcher.consume_token(ord("b"))
    assert allowed(matcher) == [ord("c")]


def test_masks_that_are_slow_on_average_fail_their_request(grammars, monkeypatch):
    monkeypatch.setattr("jaxmm.outputs.matcher._MASK_SECONDS", 0)
    monkeypatch.setattr("jaxmm.outputs.matcher._MASK_CREDIT_SECONDS", 0.005)
    matcher = matcher_of(grammars, regex="a*")
    with pytest.raises(RequestError, match="too slow"):
        for _ in range(100_000):
            matcher.compute_bitmask()
            matcher.consume_token(ord("a"))


def test_a_large_batch_gets_the_masks_of_llguidance_itself(tokenizer):
    vocab = 250_000  # so that a batch of masks overfills the socket
    grammars = Grammars(tokenizer, vocab, [END])
    trie = llguidance.LLTokenizer(tokenizer.backend.to_str(), vocab, [END])
    regex = "(a[0-4]|b[5-9]x|cd)*"
    reference = llguidance.LLMatcher(trie, llguidance.LLMatcher.grammar_from_regex(regex))
    pairs = [(matcher_of(grammars, regex=regex), reference.deep_copy()) for _ in range(600)]
    rng = random.Random(0)
    for _ in range(4):
        masks = [ours.compute_bitmask() for ours, _ in pairs]
        assert masks == [theirs.compute_bitmask() for _, theirs in pairs]
        for (ours, theirs), mask in zip(pairs, masks, strict=True):
            token = rng.choice([byte for byte in range(128) if mask[byte // 8] >> byte % 8 & 1])
            assert ours.consume_token(token) and theirs.consume_token(token)
    assert not pairs[0][0].consume_token(ord("?"))
    grammars.close()


def size(rng, most):
    """From 1 to `most`, with each order of magnitude as likely."""
    return int(most ** rng.random())


def random_regex(rng):
    count = size(rng, 2000)
    atom = rng.choice(["a", ".", "[a-z]", r"\w", "(a|ab)", "a?", r"\p{L}", "(.*a)"])
    return rng.choice(
        [
            atom * count,
            "(" * count + atom + rng.choice([")", ")*", ")+", "){2}"]) * count,
            f"(({atom}{{{size(rng, 10**6)}}}){{1,{count}}}){{{size(rng, 1000)}}}",
            "|".join(f"{atom}{i}" for i in range(count)),
            f".*{atom}.{{{count}}}",
            "[" * count + "a" + "]" * count,
        ]
    )


def random_schema(rng, depth=2):
    def inner():
        return random_schema(rng, depth - 1) if depth else rng.choice([{}, {"type": "null"}])

    count = size(rng, 50_000)
    names = [f"p{i}" for i in range(count)]
    union = rng.choice(["anyOf", "allOf", "oneOf"])
    match rng.randrange(11):
        case 0:
            return {**free_properties(count), "required": names[:: rng.randint(1, 9)]}
        case 1:
            return {**required(count), "additionalProperties": inner()}
        case 2:
            return {"enum": [name * rng.randint(1, 3) for name in names]}
        case 3:
            return {"const": rng.choice(["x" * count * 10, names, dict.fromkeys(names)])}
        case 4:
            return {union: [True] * count + [inner(), inner()]}
        case 5:
            return {"type": "array", "prefixItems": [True] * count, "items": inner()}
        case 6:
            return {"type": "array", "items": inner(), "minItems": count, "maxItems": count**2}
        case 7:
            return {"type": "string", "pattern": random_regex(rng), "maxLength": count**2}
        case 8:
            return {"type": "number", "multipleOf": count / 7, "maximum": 10.0 ** size(rng, 300)}
        case 9:
            schema = inner()
            for _ in range(size(rng, 100)):
                schema = rng.choice([{"items": schema}, {union: [schema, {"type": "array"}]}])
            return schema
    links = size(rng, 500)
    definitions = {}
    for i in range(links):
        targets = [{"$ref": f"#/$defs/d{rng.choice([i + 1, 0]) % links}"} for _ in range(2)]
        definitions[f"d{i}"] = rng.choice([{union: targets}, {"prefixItems": targets}])
    return {"$ref": "#/$defs/d0", "$defs": definitions}


def random_request(rng):
    kind = rng.choice(["json", "json", "regex", "choice", "tools"])
    if kind == "tools":
        parameters = {"type": "object", "properties": {"value": random_schema(rng)}}
        functions = [{"name": f"f{i}"} for i in range(size(rng, 128))]
        functions[0]["parameters"] = parameters
        tools = [{"type": "function", "function": function} for function in functions]
        use = parse_tools(PromptOptions(tools=tools, tool_choice="required"))
        call_format = rng.choice([JsonCalls(), XmlCalls()])
        return SamplingParams(), Expectation(tools=use, call_format=call_format)
    if kind == "json":
        value = json.dumps(random_schema(rng))
    elif kind == "regex":
        value = random_regex(rng)
    else:
        value = [f"{i:b}" for i in range(size(rng, 50_000))]
    return SamplingParams(structured_outputs={kind: value}), Expectation()


@pytest.mark.parametrize(
    ("seeds", "compile_seconds"),
    [
        pytest.param(range(120), 0.5, marks=pytest.mark.slow),
        pytest.param(range(120, 220), 5, marks=pytest.mark.matrix),
    ],
)
def test_generated_formats_are_served_or_refused_in_bounded_time(
    grammars, monkeypatch, seeds, compile_seconds
):
    monkeypatch.setattr("jaxmm.outputs.matcher.COMPILE_SECONDS", compile_seconds)
    monkeypatch.setattr("jaxmm.isolation.children._WAIT_FACTOR", 30)  # the host may be busy
    served = 0
    for seed in seeds:
        rng = random.Random(seed)
        began = time.monotonic()
        try:
            matcher = grammars.matcher(*random_request(rng))
            for _ in range(30):
                token = rng.choice(allowed(matcher))
                if token == END:
                    break
                matcher.consume_token(token)
            served += 1
        except RequestError:
            pass
        assert time.monotonic() - began < 60, seed
    assert len(seeds) / 4 < served < len(seeds)
    assert allowed(matcher_of(grammars, regex="a")) == [ord("a")]
