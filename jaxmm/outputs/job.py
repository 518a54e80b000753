"""One request's output on the host: its text, when it ends, and which tokens may come next."""

import time
from collections.abc import Set

import numpy as np

from jaxmm.chat.expectation import Expectation
from jaxmm.chat.mark_tokens import marked
from jaxmm.chat.tokenizer import Tokenizer
from jaxmm.common.units import cdiv
from jaxmm.errors import RequestError
from jaxmm.media.parts import AUDIO, IMAGE, VIDEO
from jaxmm.options.loop_control import detection_of
from jaxmm.outputs.detokenizer import Detokenizer
from jaxmm.outputs.loops import LoopDetector, NgramBan
from jaxmm.outputs.matcher import Matcher
from jaxmm.outputs.parser import Parsed, ReplyParser
from jaxmm.outputs.thought_budget import ThoughtBudget
from jaxmm.outputs.token_rules import TokenRules, bans_all, token_bits
from jaxmm.params import SamplingParams
from jaxmm.reply import Reply, Timing, TokenLogprob, join
from jaxmm.scheduler.request import Request

_WORD_BITS = 32


def _hidden_ids(params: SamplingParams, tokenizer: Tokenizer, eos: Set[int]) -> Set[int]:
    """The tokens that add no text."""
    if params.skip_special_tokens is None:
        return eos if tokenizer.writes_markup else tokenizer.special_ids
    return tokenizer.special_ids if params.skip_special_tokens else frozenset()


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
        self._reopening_id: int | None = None  # banned once a thought with a budget is over
        self._ngram_bans = [NgramBan(request, rule) for rule in params.ngram_rules]
        self._is_stuck = False  # whether those have left no token that may come next
        self._detector: LoopDetector | None = None
        if params.repetition_detection and (detection := detection_of(params.repetition_detection)):
            self._detector = LoopDetector(request, detection, params.min_tokens or 0)
        # Whether it ever bans a token.
        self.restricted = any((matcher, rules, params.min_tokens, self._budget, self._ngram_bans))
        self._rules = rules
        self._scores: list[TokenLogprob | None] = [None]  # of its prompt's tokens so far
        self._params = params
        self._tokenizer = tokenizer
        self._stop_ids = set(params.stop_token_ids or ())
        self._end_ids = set(self._stop_ids)
        # A grammar that is complete allows nothing but an end token, so that cannot be ignored.
        if matcher or not params.ignore_eos:
            self._end_ids.update(eos)
        self._hidden_ids = _hidden_ids(params, tokenizer, eos)
        self._parser = ReplyParser(expected, params, has_grammar=matcher is not None)
        self._marks_are_tokens = expected.marks_are_tokens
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
        may_repeat = any(ban.is_due for ban in self._ngram_bans)
        bans_follow_it = self._bans_follow_output or may_close_thought or may_repeat
        return bans_follow_it and self.request.has_earlier_token_in_flight

    def may_draft(self) -> bool:
        """All the tokens that a step gives a request have the same bans."""
        may_close_thought = self._budget is not None and self._budget.is_near
        may_repeat = any(ban.is_near for ban in self._ngram_bans)
        bans_may_change = self._bans_follow_output or may_close_thought or may_repeat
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
            and not self._is_stuck
            and not (self._detector and self._detector.sees_loop())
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
        is_first = not self._first_token_at
        if is_first:
            self._first_token_at = time.monotonic()
        piece = self._piece_at_dead_end() if self._is_stuck else self._token_piece(sampled, row)
        if is_first and self._params.prompt_logprobs is not None:
            piece.prompt_logprobs = self._scores
        if piece.finish_reason:
            piece.timing = self._timing()
            if self.matcher:
                self.matcher.close()
            # A long call keeps its jobs until it ends, so these let go of their arrays now.
            self._detector = None
            self._ngram_bans = []
        return piece

    def banned(self, vocab: int) -> np.ndarray | None:
        """One bit for each token that the step now being launched must not sample, if any."""
        if self._budget and (all_but_closing := self._budget.bans(vocab)) is not None:
            return all_but_closing
        bans = self._bans_but_for_repeats(vocab)
        with_repeats = bans
        for ngram_ban in self._ngram_bans:
            if (repeats := ngram_ban.bans(vocab)) is not None:
                with_repeats = repeats if with_repeats is None else with_repeats | repeats
                self._is_stuck = bans_all(with_repeats, vocab)
        return bans if self._is_stuck else with_repeats  # the step must still sample something

    def _token_piece(self, sampled: np.ndarray, row: int) -> Reply:
        request = self.request
        token = request.token_ids[-1]
        parser = self._parser
        was_thinking = parser.thinking
        self._accepted += 1

        logprobs = None
        if self._params.logprobs is not None:
            offset = self._detokenizer.offset_of(token if self._is_shown(token) else None)
            logprobs = [self._logprob(token, sampled[row], self._params.logprobs, offset)]
        is_full = len(request.token_ids) >= request.max_length
        loops = self._detector is not None and self._detector.sees_loop()
        last = token in self._end_ids or is_full or loops
        text = self._detokenizer.step(token) if self._is_shown(token) else ""
        if last:
            text += self._detokenizer.finish()
        if self._budget:
            self._budget.see(self._marked(token, text))
            if self._budget.is_over:
                self._reopening_id = self._budget.reopening_id
                self._budget = None
        self._may_hold = self.joins_pieces and not (self._reads_every_token or self._budget)
        piece = self._parsed_piece(token, text, last=last)
        piece.logprobs = logprobs

        stop = parser.stop
        if stop or token in self._end_ids:
            piece.finish_reason = "tool_calls" if parser.call_count else "stop"
            piece.stop_reason = stop or (token if token in self._stop_ids else None)
        elif is_full:
            piece.finish_reason = "length"
        elif loops:
            piece.finish_reason = "repetition"
            piece.stop_reason = "repetition_detected"  # as in vLLM
        elif self.matcher:
            for bound in self._bound_tokens(token, was_thinking):
                if not self.matcher.consume_token(bound):
                    cause = self.matcher.error
                    raise RequestError(f"The output format is too complex: {cause:.300}")
        return piece

    def _piece_at_dead_end(self) -> Reply:
        """The text that was held back. The newest token was banned, so it is left out."""
        parser = self._parser
        text = self._detokenizer.finish()
        earlier_thought_tokens = parser.thought_tokens
        parsed = Parsed(text=text) if parser.is_plain else parser.feed(text, True, cut_off=True)
        # The parser takes each text that it is fed for a token's.
        thought_tokens = min(parser.thought_tokens, self._accepted - self.request.prompt_length)
        piece = self._piece([], parsed, thought_tokens - earlier_thought_tokens)
        piece.logprobs = None if self._params.logprobs is None else []
        piece.finish_reason = "repetition"
        return piece

    def _bans_but_for_repeats(self, vocab: int) -> np.ndarray | None:
        words = cdiv(vocab, _WORD_BITS)
        bans = self._grammar_bans(words)
        if self._reopening_id is not None:
            reopening = token_bits([self._reopening_id], vocab)
            bans = reopening if bans is None else bans | reopening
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
        may_stop = self._accepted > self._min_length
        if self._marks_are_tokens:
            text = self._marked(token, text)
        parsed = parser.feed(text, last, may_stop=may_stop, cut_off=token not in self._end_ids)
        return self._piece([token], parsed, parser.thought_tokens - earlier_thought_tokens)

    def _marked(self, token: int, text: str) -> str:
        marks = self._tokenizer.template.mark_tokens
        return marked(token, text, marks) if marks else text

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

    def _timing(self) -> Timing:
        return Timing(
            queued=self.request.admitted_at - self.request.queued_at,
            prefill=self._first_token_at - self.request.admitted_at,
            decode=time.monotonic() - self._first_token_at,
            queued_at=self.request.queued_at,
        )
