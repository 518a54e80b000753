"""One request's output on the host: its text, when it ends, and which tokens may come next."""

import time
from collections.abc import Set

import numpy as np

from jaxmm.chat.expectation import Expectation
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.common.units import cdiv
from jaxmm.errors import RequestError
from jaxmm.media.parts import AUDIO, IMAGE, VIDEO
from jaxmm.outputs.detokenizer import Detokenizer
from jaxmm.outputs.matcher import Matcher
from jaxmm.outputs.parser import Parsed, ReplyParser
from jaxmm.outputs.thought_budget import ThoughtBudget
from jaxmm.outputs.token_rules import TokenRules
from jaxmm.params import SamplingParams
from jaxmm.reply import FinishReason, Reply, Timing, TokenLogprob, join
from jaxmm.scheduler.request import Request

_WORD_BITS = 32


class Job:
    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        tokenizer: Tokenizer,
        eos: Set[int],
        matcher: Matcher | None = None,
        index: int = 0,
        expected: Expectation = Expectation(),  # noqa: B008
        rules: TokenRules | None = None,
        joins_pieces: bool = False,
    ) -> None:
        self.request = request
        self.matcher = matcher
        self.index = index
        self.joins_pieces = joins_pieces  # whether its listener takes several tokens in one piece
        self._budget = ThoughtBudget.of(  # None again once the thought is over
            request, params.thinking_token_budget, tokenizer, expected, has_grammar=bool(matcher)
        )
        # Whether it ever bans a token.
        self.restricted = bool(matcher or rules or params.min_tokens or self._budget)
        self._rules = rules
        self._scores: list[TokenLogprob | None] = [None]  # of its prompt's tokens so far
        self._params = params
        self._tokenizer = tokenizer
        self._stop_ids = set(params.stop_token_ids or ())
        self._end_ids = set(self._stop_ids)
        # A grammar that is complete allows nothing but an end token, so that cannot be ignored.
        if matcher or not params.ignore_eos:
            self._end_ids.update(eos)
        self._hidden_ids = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._parser = ReplyParser(expected, params, has_grammar=matcher is not None)
        self._must_call = expected.tools is not None and expected.tools.required
        keep_first_space = expected.continues or matcher is not None
        self._detokenizer = Detokenizer(tokenizer, keep_first_space=keep_first_space)
        self._min_length = request.prompt_length + (params.min_tokens or 0)
        self._bans_follow_output = matcher is not None or bool(rules and rules.reads_output)
        self._media_tokens = request.prompt.tokens_by_kind()
        self._first_token_at = 0.0
        self._accepted = request.prompt_length  # tokens that are in the prompt or in a piece
        self._reads_every_token = (
            bool(matcher or params.stop_strings) or params.logprobs is not None
        )
        self._may_hold = False  # never the first token

    @property
    def needs_last_token(self) -> bool:
        """Whether its next bans depend on a token that is still on the device."""
        may_close_thought = self._budget is not None and self._budget.is_due
        bans_follow_it = self._bans_follow_output or may_close_thought
        return bans_follow_it and self.request.has_earlier_token_in_flight

    def may_draft(self) -> bool:
        """All the tokens that a step gives a request have the same bans."""
        bans_may_change = self._bans_follow_output or (self._budget and self._budget.is_near)
        return not bans_may_change and self.request.known > self._min_length

    def add_score(self, index: int, sampled: np.void) -> None:
        """Takes the `SAMPLED` row of a token of its prompt. After a preemption some come twice."""
        if index == len(self._scores):
            token = self.request.token_ids[index]
            self._scores.append(self._logprob(token, sampled, self._params.prompt_logprobs or 0))

    def may_hold(self, token: int) -> bool:
        """Whether the request's newest token may wait for `release`, since nothing hangs on it."""
        return (
            self._may_hold
            and token not in self._end_ids
            and len(self.request.token_ids) < self.request.max_length
        )

    def release(self, newest_too: bool = True) -> Reply:
        """One piece for the tokens that have been held. There must be some."""
        request = self.request
        tokens = request.token_ids[self._accepted : None if newest_too else -1]
        self._accepted += len(tokens)
        texts = [self._detokenizer.step(t) if t not in self._hidden_ids else "" for t in tokens]
        if self._parser.is_plain:
            return self._piece(tokens, Parsed(text="".join(texts)))
        pieces = []
        for token, text in zip(tokens, texts, strict=True):
            pieces.append(self._parsed_piece(token, text, last=False))
        return join(pieces)[0]

    def accept(self, sampled: np.ndarray, row: int) -> Reply:
        """The piece for the request's newest token, if none is held. `sampled` is a `SAMPLED`."""
        request = self.request
        token = request.token_ids[-1]
        parser = self._parser
        was_thinking = parser.thinking
        self._accepted += 1
        if not self._first_token_at:
            self._first_token_at = time.monotonic()

        logprobs = None
        if self._params.logprobs is not None:
            offset = self._detokenizer.offset_of(token if self._is_shown(token) else None)
            logprobs = [self._logprob(token, sampled[row], self._params.logprobs, offset)]
        last = token in self._end_ids or len(request.token_ids) >= request.max_length
        text = self._detokenizer.step(token) if self._is_shown(token) else ""
        if last:
            text += self._detokenizer.finish()
        if self._budget:
            self._budget.see(text)
            if self._budget.is_over:
                self._budget = None
        self._may_hold = self.joins_pieces and not (self._reads_every_token or self._budget)
        piece = self._parsed_piece(token, text, last=last)
        piece.logprobs = logprobs
        if self._params.prompt_logprobs is not None and self._accepted == request.prompt_length + 1:
            piece.prompt_logprobs = self._scores

        stop = parser.stop
        if last or stop:
            piece.finish_reason = self._finish_reason(stop is not None or token in self._end_ids)
            piece.stop_reason = stop or (token if token in self._stop_ids else None)
            piece.timing = self._timing()
            if self.matcher:
                self.matcher.close()
        elif self.matcher:
            for bound in self._bound_tokens(token, was_thinking):
                if not self.matcher.consume_token(bound):
                    cause = self.matcher.error
                    raise RequestError(f"The output format is too complex: {cause:.300}")
        return piece

    def banned(self, vocab: int) -> np.ndarray | None:
        """One bit for each token that the step now being launched must not sample, if any."""
        if self._budget and (all_but_closing := self._budget.bans(vocab)) is not None:
            return all_but_closing
        words = cdiv(vocab, _WORD_BITS)
        bans = self._grammar_bans(words)
        if self._rules:
            ruled_out = self._rules.bans(self.request.token_ids, self.request.prompt_length)
            bans = ruled_out if bans is None else bans | ruled_out
            if not (~bans).any():
                raise RequestError(
                    "allowed_token_ids and bad_words leave no token that may come next."
                )
        owes_call = self._must_call and self._parser.thinking  # the grammar has yet to begin
        if self.request.known > self._min_length and not owes_call:
            return bans
        with_ends = np.zeros(words, np.uint32) if bans is None else bans.copy()
        for token in self._end_ids:
            word, bit = divmod(token, _WORD_BITS)
            with_ends[word] |= 1 << bit
        any_allowed = (~with_ends).any()  # a grammar may leave nothing but an end token
        return with_ends if any_allowed else bans

    def _parsed_piece(self, token: int, text: str, *, last: bool) -> Reply:
        parser = self._parser
        if parser.is_plain:
            return self._piece([token], Parsed(text=text))
        earlier_thought_tokens = parser.thought_tokens
        parsed = parser.feed(text, last, may_stop=self._accepted > self._min_length)
        return self._piece([token], parsed, parser.thought_tokens - earlier_thought_tokens)

    def _piece(self, tokens: list[int], parsed: Parsed, reasoning_tokens: int = 0) -> Reply:
        return Reply(
            text=parsed.text,
            token_ids=tokens,
            prompt_tokens=self.request.prompt_length,
            finish_reason=None,
            cached_tokens=self.request.cached_tokens or 0,
            image_tokens=self._media_tokens[IMAGE],
            video_tokens=self._media_tokens[VIDEO],
            audio_tokens=self._media_tokens[AUDIO],
            reasoning=parsed.reasoning,
            reasoning_tokens=reasoning_tokens,
            tool_calls=parsed.calls,
            index=self.index,
            prompt_token_ids=self.request.prompt.token_ids,
        )

    def _grammar_bans(self, words: int) -> np.ndarray | None:
        if not self.matcher or self._parser.thinking:
            return None
        return ~np.frombuffer(self.matcher.compute_bitmask(), np.uint32)[:words]

    def _bound_tokens(self, token: int, was_thinking: bool) -> list[int]:
        """What the grammar must read for this token. It reads no thought."""
        if not was_thinking:
            return [token]
        call = self._parser.call_after_thought
        return self._tokenizer.backend.encode(call, add_special_tokens=False).ids if call else []

    def _is_shown(self, token: int) -> bool:
        if token in self._hidden_ids:
            return False
        return token not in self._end_ids or self._params.include_stop_str_in_output

    def _logprob(self, token: int, sampled: np.void, tops: int, offset: int = 0) -> TokenLogprob:
        """The row holds the sampled token first, and then the likeliest tokens."""
        ids = sampled["ids"]
        logprobs = sampled["logprobs"]
        tokenizer = self._tokenizer
        end = 1 + tops
        top = []
        for other, logprob in zip(ids[1:end].tolist(), logprobs[1:end].tolist(), strict=True):
            special = other in tokenizer.special_ids
            top.append(TokenLogprob(other, tokenizer.token_bytes(other), logprob, special=special))
        return TokenLogprob(
            token,
            tokenizer.token_bytes(token),
            float(logprobs[0]),
            top,
            special=token in tokenizer.special_ids,
            text_offset=offset,
        )

    def _finish_reason(self, stopped: bool) -> FinishReason:
        if not stopped:
            return "length"
        return "tool_calls" if self._parser.call_count else "stop"

    def _timing(self) -> Timing:
        return Timing(
            queued=self.request.admitted_at - self.request.queued_at,
            prefill=self._first_token_at - self.request.admitted_at,
            decode=time.monotonic() - self._first_token_at,
        )
