"""The way in: prepares conversations on worker threads, within the host's memory."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from jaxmm.chat.messages import Conversation, parse_prompt
from jaxmm.chat.nesting import has_many_values
from jaxmm.intake.backlog import Backlog, Claim
from jaxmm.intake.event_loop import EventLoopThread
from jaxmm.intake.job_builder import JobBuilder
from jaxmm.intake.pooling_builder import PoolingBuilder
from jaxmm.intake.sender import ANYONE, Sender
from jaxmm.intake.workers import Workers
from jaxmm.isolation.channel import Cancelled
from jaxmm.media.fetch import Fetcher
from jaxmm.outputs.pooling_job import AnyJob
from jaxmm.params import PoolingParams, PromptOptions, RawPrompt, SamplingParams
from jaxmm.scheduler.request import Adapter

type Builder = JobBuilder | PoolingBuilder


@dataclass(frozen=True)
class CallOptions:
    prompt: PromptOptions
    is_list: bool = False  # then an error says which conversation it is about
    return_exceptions: bool = False  # a prompt's error is kept, and the rest go on
    joins_pieces: bool = False  # when the host is busy, a piece may hold several tokens
    prompt_names: Sequence[str] | None = None  # for errors, if they are not conversations
    # Gives each prompt's adapter. It may read files, so it is called on a thread.
    find_adapters: Callable[[], Sequence[Adapter | None]] | None = None
    priorities: Sequence[int] | None = None  # of each prompt


class Entry(NamedTuple):
    """One of a call's prompts, whose form has been checked."""

    conversation: Conversation
    params: Any  # the kind that the builder takes
    number: int = 0  # its place in the call
    first_index: int = 0  # of its choices, which are numbered through the whole call
    sender: Sender = ANYONE


class Intake:
    """Its coroutines run on `loop`."""

    def __init__(self, builder: Builder, fetcher: Fetcher, backlog: Backlog) -> None:
        self.loop = EventLoopThread()
        self.image_sizer = builder.prompts.image_sizer
        self.tokenizer = builder.tokenizer
        self.backlog = backlog
        self._builder = builder
        self._workers = Workers(fetcher, self.backlog)

    def parse(self, prompt: Any) -> Conversation:
        """Checks what can be checked at once."""
        conversation = parse_prompt(prompt)
        self._builder.prompts.check_count(conversation.media)
        return conversation

    @asynccontextmanager
    async def prepared(self, entry: Entry, options: CallOptions) -> AsyncIterator[Sequence[AnyJob]]:
        """A job for each choice. The prompt's host memory is counted until the block ends."""
        sender = entry.sender

        def build(opened: Conversation, cancelled: Cancelled) -> Sequence[AnyJob]:
            return self._builder.build(
                opened,
                entry.params,
                options.prompt,
                entry.first_index,
                claim,
                cancelled,
                sender,
                options.joins_pieces,
            )

        may_compile = _may_compile(entry.params, options.prompt)
        with Claim(self.backlog, sender.call, sender.priority) as claim:
            yield await self._workers.run(
                entry.conversation, build, sender, decodes=True, may_compile=may_compile
            )

    async def check(self, entry: Entry, options: CallOptions) -> None:
        """Refuses what `prepared` would, but decodes no pixels and keeps nothing."""

        def check(opened: Conversation, cancelled: Cancelled) -> None:
            self._builder.check(opened, entry.params, options.prompt, cancelled)

        may_compile = _may_compile(entry.params, options.prompt)
        await self._workers.run(
            entry.conversation, check, entry.sender, decodes=False, may_compile=may_compile
        )

    async def tokenize(self, prompt: Any, options: PromptOptions) -> list[int]:
        def token_ids(opened: Conversation, _: Cancelled) -> list[int]:
            return self._builder.token_ids(opened, options)

        conversation = await parsing([prompt], lambda: self.parse(prompt))
        return await self._workers.run(conversation, token_ids, Sender(object()), decodes=False)

    def close(self) -> None:
        self.loop.close()
        self._workers.close()
        self._builder.close()


async def parsing[T](prompts: Sequence[Any], parse: Callable[[], T]) -> T:
    """Calls `parse`, on a thread if the prompts are large enough to hold up the event loop."""
    contents = [vars(prompt) if isinstance(prompt, RawPrompt) else prompt for prompt in prompts]
    return await asyncio.to_thread(parse) if has_many_values(contents) else parse()


def _may_compile(params: SamplingParams | PoolingParams, options: PromptOptions) -> bool:
    """Whether a request may need a grammar. Whatever is malformed is refused later."""
    if isinstance(params, PoolingParams):
        return False
    formats = params.structured_outputs
    has_format = any(formats.values()) if isinstance(formats, Mapping) else False
    return bool(has_format or params.response_format or options.tools)
