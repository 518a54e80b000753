"""What runs in a grammar's own process: llguidance's compiler and its matchers."""

import re
import resource
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxmm.errors import RequestError, first_line

# In llguidance's errors: a position in the grammar, and the lines that quote the grammar.
_GRAMMAR_QUOTES = re.compile(r"^at \d+\(\d+\): |\n *\d* *\|.*")
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Mask(NamedTuple):
    bits: bytes  # one for each token, set if it may come next
    error: str  # empty if there is none
    cpu_seconds: float  # that it took


class Masks(NamedTuple):
    masks: list[Mask]
    process_bytes: int  # the most memory that the process has held, beyond what it shares


class GrammarState:
    """The fork server builds it once, since the token trie takes a second."""

    def __init__(self, tokenizer_json: Any, vocab: int, eos: list[int]) -> None:
        import llguidance

        self.llguidance = llguidance
        self.trie: Any = None
        self.trie_error = ""
        try:
            self.trie = llguidance.LLTokenizer(tokenizer_json, vocab, eos)
        except ValueError as error:
            self.trie_error = first_line(error)
        self.start: Any = None  # the matcher that the others are copies of
        self.matchers: dict[int, Any] = {}
        self.shared_bytes = 0


def compile_grammar(state: GrammarState, grammar: str) -> Masks:
    """The mask of the first token."""
    if state.trie is None:
        raise RequestError(
            f"llguidance cannot read this model's tokenizer: {state.trie_error:.300}"
        )
    began = time.thread_time()
    state.shared_bytes = _peak_bytes()
    limits = state.llguidance.LLParserLimits(verbose_errors=False)  # which would echo the request
    try:
        state.start = state.llguidance.LLMatcher(state.trie, grammar, log_level=0, limits=limits)
    except ValueError as error:
        raise RequestError(f"The output format is not valid: {first_line(error):.300}") from None
    mask = _mask(state.start, began)  # some faults show only now
    if mask.error:
        cause = " ".join(_GRAMMAR_QUOTES.sub("", mask.error).split())
        raise RequestError(f"The output format cannot be compiled: {cause:.300}")
    return Masks([mask], _peak_bytes() - state.shared_bytes)


def advance(
    state: GrammarState, feeds: Mapping[int, Sequence[int]], finished: Sequence[int]
) -> Masks:
    """Feeds each numbered matcher its tokens, making it if it is new. Frees the `finished` ones."""
    for number in finished:
        state.matchers.pop(number, None)
    masks = []
    for number, tokens in feeds.items():
        began = time.thread_time()
        if number not in state.matchers:
            state.matchers[number] = state.start.deep_copy()
        matcher = state.matchers[number]
        for token in tokens:
            matcher.consume_token(token)
        masks.append(_mask(matcher, began))
    return Masks(masks, _peak_bytes() - state.shared_bytes)


def _mask(matcher: Any, began: float) -> Mask:
    bits = b"" if matcher.is_error() else matcher.compute_bitmask()
    return Mask(bits, matcher.get_error(), time.thread_time() - began)


def _peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
