"""The way in: prepares conversations on worker threads, within the host's memory."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from threading import Event
from typing import Any, NamedTuple

from jaxmm.chat.messages import Conversation, parse_prompt
from jaxmm.intake.backlog import Backlog, Claim
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.workers import Workers
from jaxmm.media.fetch import Fetcher
from jaxmm.outputs.job import Job
from jaxmm.params import PromptOptions, SamplingParams


class Prepared(NamedTuple):
    """One prompt, ready to run."""

    jobs: list[Job]  # one for each choice
    claim: Claim  # on the host memory that the prompt holds


class Intake:
    def __init__(self, builder: JobBuilder, fetcher: Fetcher, max_queued_bytes: int | None) -> None:
        self._builder = builder
        self.image_sizer = builder.prompts.image_sizer
        self.tokenizer_info = builder.tokenizer.info
        self._backlog = Backlog(max_queued_bytes)
        self._workers = Workers(fetcher, self._backlog)

    @property
    def queued_bytes(self) -> int:
        return self._backlog.held

    def parse(self, prompt: Any, owner: object = None) -> Conversation:
        """Checks what can be checked at once. `owner` is the call that the prompt belongs to."""
        conversation = parse_prompt(prompt)._replace(owner=owner)
        self._builder.prompts.check_count(conversation.media)
        return conversation

    def prepare(
        self,
        conversation: Conversation,
        params: SamplingParams,
        options: PromptOptions,
        first_index: int,
    ) -> Future[Prepared]:
        ended = Event()

        def build(opened: Conversation) -> Prepared:
            claim = Claim(self._backlog, opened.owner)
            try:
                jobs = self._builder.build(
                    opened, params, options, first_index, claim, ended.is_set
                )
            except BaseException:
                claim.release()
                raise
            return Prepared(jobs, claim)

        future = self._workers.submit(
            conversation, build, decodes=True, may_compile=_may_compile(params, options)
        )
        future.add_done_callback(lambda _: ended.set())
        return future

    def check(
        self, conversation: Conversation, params: SamplingParams, options: PromptOptions
    ) -> Future[None]:
        """Refuses what `prepare` would, but decodes no pixels and keeps nothing."""
        ended = Event()
        check = partial(self._builder.check, params=params, options=options, cancelled=ended.is_set)
        future = self._workers.submit(
            conversation, check, decodes=False, may_compile=_may_compile(params, options)
        )
        future.add_done_callback(lambda _: ended.set())
        return future

    def tokenize(self, conversation: Conversation, options: PromptOptions) -> Future[list[int]]:
        def token_ids(opened: Conversation) -> list[int]:
            return self._builder.prompts.measure(opened, options).token_ids

        return self._workers.submit(conversation, token_ids, decodes=False)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return self._builder.tokenizer.decode(token_ids)

    def close(self) -> None:
        self._workers.close()
        self._builder.close()


def _may_compile(params: SamplingParams, options: PromptOptions) -> bool:
    """Whether a request may need a grammar. Whatever is malformed is refused later."""
    formats = params.structured_outputs
    has_format = any(formats.values()) if isinstance(formats, Mapping) else False
    return bool(has_format or params.response_format or options.tools)
