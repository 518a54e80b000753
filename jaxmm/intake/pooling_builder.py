"""An embedder's or a reranker's checks and host work: from a conversation to a job."""

from dataclasses import replace
from functools import cached_property

from jaxmm.chat.messages import Conversation, text_part
from jaxmm.chat.reranking import reranker_turns
from jaxmm.errors import RequestError
from jaxmm.intake.backlog import Claim
from jaxmm.intake.prompt_builder import MeasuredPrompt, PromptBuilder
from jaxmm.intake.sender import ANYONE, Sender
from jaxmm.intake.truncation import (
    MOST_TEXTS,
    InstructedText,
    differing,
    ends_to_drop,
    with_each_text_replaced,
)
from jaxmm.isolation.channel import Cancelled, never
from jaxmm.model_files.pooling import Pooling
from jaxmm.outputs.pooling_job import PoolingJob
from jaxmm.params import PoolingParams, PromptOptions
from jaxmm.scheduler.request import Request, Sampling, kept_apart


class PoolingBuilder:
    """It has the methods of a `JobBuilder`."""

    def __init__(self, prompts: PromptBuilder, pooling: Pooling, vocab: int, width: int) -> None:
        self.prompts = prompts
        self.tokenizer = prompts.tokenizer
        self._pooling = pooling
        self._vocab = vocab
        self._width = width

    def token_ids(self, conversation: Conversation, options: PromptOptions) -> list[int]:
        if self._pooling.scored_tokens:  # a reranker's own prompts are pairs, and this is none
            return self.prompts.measure(conversation, options).token_ids
        return self._whole(conversation, PoolingParams(), options).token_ids

    def check(
        self,
        conversation: Conversation,
        params: PoolingParams,
        options: PromptOptions,
        cancelled: Cancelled = never,
    ) -> None:
        self._measure(conversation, params, options)

    def build(
        self,
        conversation: Conversation,
        params: PoolingParams,
        options: PromptOptions,
        first_index: int = 0,
        claim: Claim | None = None,
        cancelled: Cancelled = never,
        sender: Sender = ANYONE,
        joins_pieces: bool = False,
    ) -> list[PoolingJob]:
        measured = self._measure(conversation, params, options)
        if claim:
            claim.add(self.prompts.host_bytes(measured, choices=1))
        prompt, salt = kept_apart(self.prompts.decode(measured), options.salt, sender.adapter)
        request = Request(
            prompt,
            len(prompt.token_ids) + 1,  # its result takes the place of a first token
            Sampling(),
            is_averaged=self._pooling.takes_mean,
            salt=salt,
            adapter=sender.adapter,
            call=sender.call,
            priority=sender.priority,
        )
        return [PoolingJob(request, self._pooling, params, first_index)]

    def close(self) -> None:
        pass

    def _measure(
        self, conversation: Conversation, params: PoolingParams, options: PromptOptions
    ) -> MeasuredPrompt:
        if params.dimensions and self._pooling.scored_tokens:
            raise RequestError("A reranker gives one score, so it takes no dimensions.")
        if (params.dimensions or 0) > self._width:
            raise RequestError(f"dimensions is at most {self._width}, not {params.dimensions}.")
        measured = self._whole(conversation, params, options)
        if not measured.token_ids:
            raise RequestError("The input is empty.")
        if _has_ids(conversation):
            self._check_ids(measured.token_ids)

        context = self.prompts.max_model_len
        limit = context if params.truncate_prompt_tokens == -1 else params.truncate_prompt_tokens
        if limit and len(measured.token_ids) > limit:
            measured = self._cut(measured, limit, conversation, params, options)
        if len(measured.token_ids) > context:
            raise RequestError(
                f"This model's maximum context length is {context} tokens. The input has "
                f"{len(measured.token_ids)}. Shorten it, or set truncate_prompt_tokens to -1."
            )
        return measured

    def _whole(
        self, conversation: Conversation, params: PoolingParams, options: PromptOptions
    ) -> MeasuredPrompt:
        tokenizer = self.tokenizer
        raw = conversation.raw
        if self._pooling.scored_tokens:
            turns = reranker_turns(conversation.turns, tokenizer.template, self._pooling)
            conversation = conversation._replace(turns=turns)
        adds_special_tokens = params.add_special_tokens
        if adds_special_tokens is None:
            # As in transformers, a processor adds them after a template, and a tokenizer does not.
            has_processor = self.prompts.processors.image is not None
            is_processed = raw.add_special_tokens if raw else has_processor
            adds_special_tokens = self._pooling.has_files and is_processed
        elif raw is not None:
            conversation = conversation._replace(
                raw=replace(raw, add_special_tokens=adds_special_tokens)
            )
        measured = self.prompts.measure(conversation, options)
        ids = measured.token_ids
        if adds_special_tokens and not _has_ids(conversation):
            start = tokenizer.start_ids
            has_start = raw is not None or ids[: len(start)] == start
            ids = ([] if has_start else start) + ids + tokenizer.end_ids
        return measured._replace(token_ids=ids)

    def _cut(
        self,
        measured: MeasuredPrompt,
        limit: int,
        conversation: Conversation,
        params: PoolingParams,
        options: PromptOptions,
    ) -> MeasuredPrompt:
        """Only the caller's text is cut. The result is read from the template's ending."""
        ids = measured.token_ids
        if conversation.raw and not isinstance(conversation.raw, InstructedText):
            end_ids = self.tokenizer.end_ids
            has_end = ids[len(ids) - len(end_ids) :] == end_ids
            spans = [range(len(ids) - len(end_ids) if has_end else len(ids))]
        else:
            spans = [
                differing(ids, [self._whole(each, params, options).token_ids for each in others])
                for others in with_each_text_replaced(conversation)
            ]
        dropped = ends_to_drop(spans, len(ids) - limit)
        slot_ids = set(self.tokenizer.slot_ids.values()) if measured.media else set()
        if dropped is None or any(ids[at] in slot_ids for at in dropped):
            raise RequestError(
                f"The input has {len(ids)} tokens, and cannot be cut to {limit}: only its "
                f"{MOST_TEXTS} longest texts are cut, and some of each must stay beside the "
                "instruction, the template and any media. Allow more, or lower max_image_tokens."
            )
        return measured._replace(
            token_ids=[each for at, each in enumerate(ids) if at not in dropped]
        )

    def _check_ids(self, ids: list[int]) -> None:
        if max(ids) >= self._vocab:
            raise RequestError(f"The input has a token id above the last, {self._vocab - 1}.")
        if self._pooling.uses_template and ids[0] not in self._opening_ids:
            raise RequestError(
                "These token ids do not start as this model's prompts do, so their embedding would "
                "be useless. Send text. In LangChain, set check_embedding_ctx_length=False."
            )

    @cached_property
    def _opening_ids(self) -> set[int]:
        """Those with which the template may begin."""
        user = {"role": "user", "content": [text_part("0")]}
        openings = [[user], [{**user, "role": "system"}, user]]
        return {
            self._whole(Conversation(turns, []), PoolingParams(), PromptOptions()).token_ids[0]
            for turns in openings
        }


def _has_ids(conversation: Conversation) -> bool:
    return conversation.raw is not None and not isinstance(conversation.raw.text, str)
