"""A reply as a row of blocks: thought, text and calls. Two protocols stream it in that form."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple
from uuid import uuid4

from jaxmm.reply import Reply, ToolCall


@dataclass
class ContentBlock:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid4().hex)

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    what: Literal["open", "add", "close"]
    block: ContentBlock
    text: str = ""


class Blocks:
    def __init__(self, *, with_reasoning: bool = True) -> None:
        self.all: list[ContentBlock] = []
        self.last_piece: Reply | None = None
        self._with_reasoning = with_reasoning

    def take(self, piece: Reply) -> Iterator[Change]:
        """Each change has been made when it is yielded, and none of the later ones."""
        self.last_piece = piece
        if piece.reasoning and self._with_reasoning:
            yield from self._add("reasoning", piece.reasoning)
        if piece.text:
            yield from self._add("text", piece.text)
        for call in piece.tool_calls:
            yield from self._add("call", call.arguments, call)
        if piece.finish_reason and self.all:
            yield Change("close", self.all[-1])

    def _add(
        self, kind: Literal["reasoning", "text", "call"], text: str, call: ToolCall | None = None
    ) -> Iterator[Change]:
        if call or not self.all or self.all[-1].kind != kind:
            if self.all:
                yield Change("close", self.all[-1])
            self.all.append(ContentBlock(kind, len(self.all), call))
            yield Change("open", self.all[-1])
        self.all[-1].pieces.append(text)
        yield Change("add", self.all[-1], text)
