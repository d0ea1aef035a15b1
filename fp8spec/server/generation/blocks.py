"""One choice of a chat, as a stream of events: a block of reasoning, text or a call starts, grows and stops."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fp8spec.request import Update
from fp8spec.server.generation.prepare import Prepared
from fp8spec.structured.reasoning import Thought
from fp8spec.structured.reply import ReplyParser
from fp8spec.structured.tool_parser import Arguments, CallStart, Piece

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    kind: Kind
    index: int  # among the choice's blocks
    name: str = ""  # of a call's function
    number: int = 0  # of calls before it
    key: str = field(default_factory=lambda: uuid.uuid4().hex)  # for its id
    pieces: list[str] = field(default_factory=list)
    broken: str = ""  # of a call whose arguments are not a JSON object: all that the model wrote for it

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class Event(NamedTuple):
    step: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""  # of a delta


class Blocks:
    """One block is open at a time. The blocks do not depend on how tokens were grouped."""

    def __init__(self, prepared: Prepared, include_reasoning: bool) -> None:
        tools = prepared.tools
        self._parser = ReplyParser(prepared.requests[0].reasoning, tools, prepared.output is not None, prepared.hidden)
        self._include_reasoning, self._parallel = include_reasoning, not tools or tools.parallel
        self._open: Block | None = None
        self.all: list[Block] = []
        self.called = False  # a sound call has ended

    @property
    def unparsed_calls(self) -> int:
        return self._parser.unparsed

    def feed(self, update: Update) -> list[Event]:
        last = update.finish_reason is not None
        events = [event for piece in self._parser.feed(update.text, last) for event in self._follow(piece)]
        return [*events, *self._stop()] if last else events

    def whole(self, keep_last: bool) -> list[Block]:
        """For a reply that is not streamed. There a broken call can still become the text that it was.

        `keep_last` leaves the last block a call, as clients expect of one that the token limit cut off.
        """
        blocks: list[Block] = []
        for block in self.all:
            if block.broken and not (keep_last and block is self.all[-1]):
                block = Block("text", 0, pieces=[block.broken])
            if blocks and blocks[-1].kind == block.kind == "text":
                blocks[-1] = Block("text", 0, pieces=[blocks[-1].text, block.text])
            else:
                blocks.append(block)
        return blocks

    def _follow(self, piece: Thought | Piece) -> Iterator[Event]:
        if isinstance(piece, Thought):
            yield from self._write("reasoning", piece.text if self._include_reasoning else "")
        elif isinstance(piece, str):
            yield from self._write("text", piece)
        elif self.called and not self._parallel:
            return
        elif isinstance(piece, CallStart):
            yield from self._start("call", piece.name)
        elif isinstance(piece, Arguments):
            yield from self._write("call", piece.text)
        else:
            self.all[-1].broken = piece.broken
            self.called |= not piece.broken
            yield from self._stop()

    def _write(self, kind: Kind, text: str) -> Iterator[Event]:
        if text:
            if not self._open or self._open.kind != kind:
                yield from self._start(kind)
            self.all[-1].pieces.append(text)
            yield Event("delta", self.all[-1], text)

    def _start(self, kind: Kind, name: str = "") -> Iterator[Event]:
        yield from self._stop()
        self._open = Block(kind, len(self.all), name, sum(block.kind == "call" for block in self.all))
        self.all.append(self._open)
        yield Event("start", self._open)

    def _stop(self) -> Iterator[Event]:
        if self._open:
            yield Event("stop", self._open)
        self._open = None
