"""All of a request's checks and host work: from a conversation to jobs for the step loop."""

import random
from typing import Any

from jaxmm.chat.messages import Conversation
from jaxmm.errors import RequestError
from jaxmm.intake.backlog import Claim
from jaxmm.intake.defaults import SAMPLER_NUMBERS, Defaults
from jaxmm.intake.prompt_builder import MeasuredPrompt, PromptBuilder
from jaxmm.intake.sender import ANYONE, Sender
from jaxmm.isolation.channel import Cancelled, never
from jaxmm.outputs.grammar import Grammars
from jaxmm.outputs.job import Job
from jaxmm.outputs.token_rules import TokenRules
from jaxmm.params import PromptOptions, SamplingParams
from jaxmm.scheduler.request import Request, Sampling, kept_apart

_MAX_SCORES = 2**21
_SCORE_BYTES = 250


def _score_bytes(measured: MeasuredPrompt, params: SamplingParams) -> int:
    """The host memory of a prompt's log-probabilities."""
    if params.prompt_logprobs is None:
        return 0
    entries = len(measured.token_ids) * (1 + params.prompt_logprobs) * (params.n or 1)
    if entries > _MAX_SCORES:
        raise RequestError(
            f"prompt_logprobs would have {entries:,} entries, and the limit is {_MAX_SCORES:,}. "
            "Lower it or n."
        )
    return entries * _SCORE_BYTES


class JobBuilder:
    def __init__(
        self,
        prompts: PromptBuilder,
        defaults: Defaults,
        vocab: int,
        seed: int | None = None,
    ) -> None:
        self.prompts = prompts
        self.tokenizer = prompts.tokenizer
        self._vocab = vocab
        self._seeds = random.Random(seed)
        self._defaults = defaults
        self._end_tokens = self._find_end_tokens(defaults.generation_config.get("eos_token_id"))
        self._grammars = Grammars(self.tokenizer, vocab, self._end_tokens)

    def token_ids(self, conversation: Conversation, options: PromptOptions) -> list[int]:
        return self.prompts.measure(conversation, options).token_ids

    def check(
        self,
        conversation: Conversation,
        params: SamplingParams,
        options: PromptOptions,
        cancelled: Cancelled = never,
    ) -> None:
        """Refuses what `build` would. It decodes no pixels, so it misses damage in those."""
        measured = self._measure(conversation, self._defaults.fill(params), options)
        self._grammars.matcher(params, measured.expected, cancelled, options.cache_salt)

    def build(
        self,
        conversation: Conversation,
        params: SamplingParams,
        options: PromptOptions,
        first_index: int = 0,
        claim: Claim | None = None,
        cancelled: Cancelled = never,
        sender: Sender = ANYONE,
        joins_pieces: bool = False,
    ) -> list[Job]:
        """A job for each of the `n` choices. They share one prompt, whose memory `claim` counts."""
        params = self._defaults.fill(params)
        choices = params.n or 1
        measured = self._measure(conversation, params, options)
        matcher = self._grammars.matcher(params, measured.expected, cancelled, options.cache_salt)
        if claim:
            claim.add(self.prompts.host_bytes(measured, choices) + _score_bytes(measured, params))
        prompt, salt = kept_apart(self.prompts.decode(measured), options.salt, sender.adapter)
        max_length = self._max_length(len(prompt.token_ids), params)
        sampling = self._sampling(params)
        rules = None
        if params.allowed_token_ids or params.bad_words:
            rules = TokenRules(params, self.tokenizer, self._vocab)

        def request(choice: int) -> Request:
            own_sampling = sampling._replace(seed=sampling.seed + choice)
            tops = params.prompt_logprobs
            return Request(
                prompt,
                max_length,
                own_sampling,
                score_tops=tops,
                salt=salt,
                adapter=sender.adapter,
                call=sender.call,
                priority=sender.priority,
            )

        return [
            Job(
                request(choice),
                params,
                self.tokenizer,
                self._end_tokens,
                matcher.restarted() if matcher else None,
                first_index + choice,
                measured.expected,
                rules,
                joins_pieces,
            )
            for choice in range(choices)
        ]

    def close(self) -> None:
        """Ends the child processes that compile grammars."""
        self._grammars.close()

    def _find_end_tokens(self, from_config: Any) -> set[int]:
        listed = from_config if isinstance(from_config, list) else [from_config]
        candidates = [*listed, *self.tokenizer.stop_ids]
        return {
            token for token in candidates if isinstance(token, int) and 0 <= token < self._vocab
        }

    def _measure(
        self, conversation: Conversation, params: SamplingParams, options: PromptOptions
    ) -> MeasuredPrompt:
        self._check_ids("logit_bias", params.biases)
        self._check_ids("stop_token_ids", params.stop_token_ids or ())
        self._check_ids("allowed_token_ids", params.allowed_token_ids or ())
        for rule in params.ngram_rules:
            self._check_ids("vllm_xargs.whitelist_token_ids", rule.whitelist)
        reserved_tokens = params.reserved_tokens(self.prompts.max_model_len)
        measured = self.prompts.measure(conversation, options, reserved_tokens)
        if conversation.raw and not isinstance(conversation.raw.text, str):
            self._check_ids("The prompt", measured.token_ids)
        return measured

    def _check_ids(self, name: str, token_ids: Any) -> None:
        if max(token_ids, default=0) >= self._vocab:
            raise RequestError(f"{name} has a token id above the last, {self._vocab - 1}.")

    def _max_length(self, prompt_length: int, params: SamplingParams) -> int:
        """The most tokens of the prompt and the output together."""
        context = self.prompts.max_model_len
        usual_output = max(self._defaults.params.max_tokens or context, params.min_tokens or 0)
        return min(prompt_length + (params.max_tokens or usual_output), context)

    def _sampling(self, params: SamplingParams) -> Sampling:
        numbers: dict[str, Any] = {"temperature": 1.0}
        for name in SAMPLER_NUMBERS:
            if getattr(params, name) is not None:
                numbers[name] = getattr(params, name)
        if numbers.get("top_k", 0) >= self._vocab:  # it drops nothing, and would be slow to apply
            del numbers["top_k"]
        return Sampling(
            **numbers,
            seed=self._seeds.getrandbits(64) if params.seed is None else int(params.seed),
            top_logprobs=params.logprobs or 0,
            biases=tuple(params.biases.items()),
        )
