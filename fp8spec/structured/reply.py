"""A reply as reasoning, content and calls, whatever the model's format."""

import re
from collections.abc import Collection, Iterator

from fp8spec.request import Reasoning
from fp8spec.structured.harmony import HarmonyParser
from fp8spec.structured.reasoning import ReasoningParser, Thought, marker_start
from fp8spec.structured.tool_parser import CallEnd, NamedCallParser, Piece, ToolParser
from fp8spec.structured.tools import ToolUse


def reasoning_parser(
    reasoning: Reasoning | None, drop_gap: bool = False, calls: bool = False
) -> ReasoningParser | HarmonyParser:
    if reasoning and reasoning.header is not None:
        return HarmonyParser(reasoning, calls)
    return ReasoningParser(reasoning, drop_gap)


class ReplyParser:
    """The result does not depend on how tokens were grouped."""

    def __init__(
        self, reasoning: Reasoning | None, tools: ToolUse | None, drop_gap: bool = False, hidden: Collection[str] = ()
    ) -> None:
        """`hidden` are special tokens that are in the text only for the parsers."""
        in_channels = tools is not None and tools.form.channels
        self._reasoning = reasoning_parser(reasoning, drop_gap, calls=in_channels)
        self._calls: ToolParser | NamedCallParser | None = None
        if tools and tools.choice == "named":
            self._calls = NamedCallParser(min(tools.names))
        elif tools and not in_channels:
            self._calls = ToolParser(tools.form, tools.names, tools.parameters)
        self._hidden = hidden
        self._held: Thought | str = ""  # what may begin a hidden token

    @property
    def unparsed(self) -> int:
        """Calls that did not parse, once the reply has ended."""
        in_channels = self._reasoning.unparsed if isinstance(self._reasoning, HarmonyParser) else 0
        return in_channels + (self._calls.unparsed if self._calls else 0)

    def feed(self, text: str, last: bool) -> list[Thought | Piece]:
        pieces = [piece for piece in self._pieces(text, last) if piece not in _EMPTY]
        if not self._hidden:
            return pieces
        pieces = [shown for piece in pieces for shown in self._shown(piece)]
        return [piece for piece in [*pieces, self._held if last else ""] if piece not in _EMPTY]

    def _pieces(self, text: str, last: bool) -> Iterator[Thought | Piece]:
        if isinstance(self._reasoning, HarmonyParser):
            pieces = self._reasoning.feed(text, last)
        else:
            reasoning, content = self._reasoning.feed(text, last)
            pieces = [Thought(reasoning), content]
        for piece in pieces:
            yield from self._calls.feed(piece, last=False) if self._calls and isinstance(piece, str) else [piece]
        if self._calls and last:
            yield from self._calls.feed("", last=True)

    def _shown(self, piece: Thought | Piece) -> Iterator[Thought | Piece]:
        held, self._held = self._held, ""
        if type(held) is not type(piece):
            yield held
            held = ""
        if isinstance(piece, Thought | str):
            *parts, tail = self._split(_text(held) + _text(piece))
            cut = min(marker_start(token, tail) for token in self._hidden)
            self._held = type(piece)(tail[cut:])
            yield type(piece)("".join(parts) + tail[:cut])
        elif isinstance(piece, CallEnd) and piece.broken:
            yield CallEnd(piece.name, piece.arguments, "".join(self._split(piece.broken)))
        else:
            yield piece

    def _split(self, text: str) -> list[str]:
        return re.split("|".join(map(re.escape, self._hidden)), text)


_EMPTY = ("", Thought(""))


def _text(piece: Thought | str) -> str:
    return piece if isinstance(piece, str) else piece.text
