"""Closes a thought that has used its `thinking_token_budget`."""

from typing import Self

import numpy as np

from jaxmm.chat.expectation import Expectation
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.options.speculation import MOST_DRAFTS
from jaxmm.outputs.parser import ReplyParser
from jaxmm.outputs.token_rules import token_bits
from jaxmm.params import PromptOptions
from jaxmm.scheduler.request import Request

# What the step in flight and the next one can add to a request, if both have drafts.
_MOST_UNREAD = 2 * (MOST_DRAFTS + 1)
_PROMPT_END = 32  # tokens, which hold the opening mark if the prompt ends with it


class ThoughtBudget:
    """Once the budget is used, it bans every token but the next of the closing mark.

    Until the budget is near, the request keeps its drafts and its steps overlap.
    """

    def __init__(
        self,
        request: Request,
        tokens: int,
        parser: ReplyParser,
        closing_ids: list[int],
        reopening_id: int | None = None,
    ) -> None:
        self.reopening_id = reopening_id  # the token that could open a later thought
        self._request = request
        self._tokens = tokens
        self._parser = parser
        self._closing_ids = closing_ids
        self._due = request.prompt_length + tokens  # the length at which the thought is closed

    @classmethod
    def of(
        cls,
        request: Request,
        tokens: int | None,
        tokenizer: Tokenizer,
        expected: Expectation,
        *,
        has_grammar: bool,
    ) -> Self | None:
        """None if there is no budget, or the reply can have no thought."""
        if tokens is None or tokens < 0:
            return None
        if not (expected.may_think or expected.thinking or has_grammar):
            # The reply to a raw prompt is not split, but it may still begin with a thought.
            ending = request.token_ids[-_PROMPT_END:]
            text = tokenizer.backend.decode(ending, skip_special_tokens=False)
            expected = tokenizer.template.expectation(text, None, PromptOptions())
        parser = ReplyParser(expected, has_grammar=has_grammar)
        if not parser.may_think:
            return None
        form = expected.reasoning_format
        closing = tokenizer.backend.encode(form.closing, add_special_tokens=False)
        reopening_id = tokenizer.backend.token_to_id(form.opening) if form.label else None
        return cls(request, tokens, parser, closing.ids, reopening_id)

    @property
    def is_over(self) -> bool:
        """Whether the thought has ended, or the reply has begun without one."""
        return not self._parser.may_think

    @property
    def is_near(self) -> bool:
        """Whether drafts could carry the thought past the budget."""
        return len(self._request.token_ids) + _MOST_UNREAD > self._due

    @property
    def is_due(self) -> bool:
        """Whether the token of the step now being launched would pass the budget."""
        return self._request.known > self._due

    def see(self, text: str) -> None:
        """Takes the text of the request's newest token."""
        if not self._parser.is_in_thought_text:  # the count starts after the mark and its label
            self._due = len(self._request.token_ids) + self._tokens
        self._parser.feed(text, last=False)

    def bans(self, vocab: int) -> np.ndarray | None:
        """For the step now being launched. If it `is_due`, all earlier tokens must be seen."""
        if not (self.is_due and self._parser.is_in_thought_text):
            return None
        closing = self._closing_ids
        written = len(closing) - 1  # of the mark's tokens, which the model may have begun itself
        while written and self._request.token_ids[-written:] != closing[:written]:
            written -= 1
        return ~token_bits([closing[written]], vocab)
