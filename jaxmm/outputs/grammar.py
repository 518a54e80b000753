"""Turns a request's output format and tools into one llguidance grammar."""

import json
from collections.abc import Collection, Mapping
from functools import partial

from jaxmm.chat import lark
from jaxmm.chat.expectation import Expectation
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.errors import RequestError, first_line
from jaxmm.isolation.channel import Cancelled, never
from jaxmm.isolation.children import ForkServer
from jaxmm.outputs import grammar_child
from jaxmm.outputs.grammar_cache import GrammarCache
from jaxmm.outputs.matcher import PROCESS_BYTES, Matcher
from jaxmm.params import SamplingParams

MAX_REGEX = 4096  # characters
_MAX_GRAMMAR = 1_000_000  # characters


class Grammars:
    def __init__(self, tokenizer: Tokenizer, vocab: int, eos: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._eos = sorted(eos)
        self._vocab = max(vocab, tokenizer.size)
        set_up = partial(grammar_child.GrammarState, _AsJson(tokenizer), self._vocab, self._eos)
        self._server = ForkServer(set_up, PROCESS_BYTES)
        self._cache = GrammarCache(self._server)

    def matcher(
        self,
        params: SamplingParams,
        expected: Expectation,
        cancelled: Cancelled = never,
        salt: str | None = None,
    ) -> Matcher | None:
        """A matcher at the start of the request's grammar, or None if its output is free."""
        try:
            grammar = self._grammar(_answer_rule(params), expected)
            return None if grammar is None else self._compile(grammar, cancelled, salt)
        except RequestError:
            raise
        except (ValueError, TypeError, RecursionError) as error:
            cause = first_line(error)
            raise RequestError(f"The output format is not valid: {cause:.300}") from None

    def close(self) -> None:
        """Ends the grammars' processes."""
        self._server.close()

    def _grammar(self, answer: str | None, expected: Expectation) -> str | None:
        """The grammar in Lark. It is not fed a thought's text, nor the mark that closes it."""
        tools = expected.tools
        binds_calls = tools is not None and (tools.required or tools.enforced)
        if not answer and not binds_calls:
            return None
        marks = lark.Marks(self._tokenizer.backend.token_to_id)
        start = expected.reasoning_format.start_rule(
            marks, is_open=expected.thinking, may_open=expected.may_think_first
        )
        reply = (
            expected.call_format.grammar(tools, answer, marks) if tools else [f"reply: {answer}"]
        )
        return "\n".join([f"start: {start}", *reply])

    def _compile(self, grammar: str, cancelled: Cancelled, salt: str | None) -> Matcher:
        if len(grammar) > _MAX_GRAMMAR:
            raise RequestError(f"The output format is over {_MAX_GRAMMAR:,} characters.")
        lark.import_llguidance()
        if not self._eos:
            raise RequestError("Structured output needs an end token, and this model has none.")
        return Matcher(self._cache.compiled(grammar, cancelled, salt))


class _AsJson:
    """A tokenizer that is pickled as its JSON, so that the text is made only when it is needed."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (self._tokenizer.backend.to_str(),)


def _answer_rule(params: SamplingParams) -> str | None:
    """Lark that matches an answer in the request's output format, or None if it has none."""
    given = params.structured_outputs or {}
    if not isinstance(given, Mapping):
        raise RequestError("structured_outputs must be an object.")
    asked = [(kind, value) for kind, value in given.items() if value not in (None, False)]
    match params.response_format:
        case None | {"type": "text"}:
            pass
        case {"type": "json_object"}:
            asked.append(("json_object", True))
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            asked.append(("json", schema))
        case _:
            raise RequestError(
                "response_format's type is text, json_object, or json_schema with a schema."
            )
    match asked:
        case []:
            return None
        case [("json_object", True)]:
            return lark.json_value({"type": "object"})
        case [("json", schema)]:
            return lark.json_value(json.loads(schema) if isinstance(schema, str) else schema)
        case [("regex", str(regex))]:
            if len(regex) > MAX_REGEX:
                raise RequestError(f"The regex is over the limit of {MAX_REGEX:,} characters.")
            return lark.regex(regex)
        case [("choice", [_, *_] as choices)] if all(isinstance(c, str) and c for c in choices):
            return lark.one_of(choices)
    kinds = " and ".join(str(kind) for kind, _ in asked)
    raise RequestError(
        "A request takes one output format: response_format, or structured_outputs with json (a "
        f"schema), json_object, regex or choice (strings). It has {kinds:.200}."
    )
