"""Harmony, in which gpt-oss replies: a series of messages, each with a header that names its channel."""

import re
from collections.abc import Iterator
from typing import Literal

from fp8spec.request import Reasoning
from fp8spec.structured.reasoning import CHANNEL, END, HARMONY, MESSAGE, START, Thought, marker_start
from fp8spec.structured.tool_parser import CallEnd, NamedCallParser, Piece

_TOKEN = re.compile("(" + "|".join(map(re.escape, HARMONY.tokens)) + ")")
_FUNCTION = re.compile(r"\bto=functions\.([^\s<]+)")
_HEADER_WORDS = re.compile(r"(?:\s*<\|\w+\|>[^\s<{]*|\s*to(?:=[^\s<{]*|$)| json)*")


class HarmonyParser:
    """The result does not depend on how tokens were grouped. No header is given out."""

    def __init__(self, reasoning: Reasoning, calls: bool = False) -> None:
        """Without `calls`, a message to a function is content."""
        self._calls = calls
        self._state: Literal["header", "reasoning", "text", "call"] = "header"
        self._header = self._held = ""
        self._call = NamedCallParser("")
        self._written = self._gap = ""  # the kind of the last text given out, and what parts it from the next
        self.has_reasoned = False
        self.unparsed = 0
        self.feed(reasoning.header or "", last=False)

    @property
    def undecided(self) -> bool:
        return self._state == "header"

    @property
    def inside(self) -> bool:
        return self._state == "reasoning"

    @property
    def in_text(self) -> bool:
        return self._state == "text"

    def feed(self, text: str, last: bool) -> list[Thought | Piece]:
        *parts, tail = _TOKEN.split(self._held + text)
        cut = len(tail) if last else min(marker_start(token, tail) for token in HARMONY.tokens)
        self._held = tail[cut:]
        pieces: list[Thought | Piece] = []
        for number, part in enumerate([*parts, tail[:cut]]):
            pieces += self._token(part) if number % 2 else self._text(part)
        return [*pieces, *self._close()] if last else pieces

    def _token(self, token: str) -> Iterator[Thought | Piece]:
        if token in (END, "<|call|>", "<|return|>"):
            yield from self._close()
        elif token == MESSAGE:
            if self.undecided:
                self._open()
        elif self.undecided:
            self._header += token
        elif token in (START, CHANNEL):  # the last message was not ended
            yield from self._close()
            self._header = token

    def _open(self) -> None:
        function = _FUNCTION.search(self._header)
        if function and self._calls:
            self._state, self._call = "call", NamedCallParser(function[1])
        elif not function and (CHANNEL + "analysis" in self._header or "to=" in self._header):
            self._state, self.has_reasoned = "reasoning", True  # or a built-in tool's input, which nothing here runs
        else:
            self._state = "text"
        self._header, self._gap = "", "\n" if self._state == self._written else ""

    def _text(self, text: str) -> Iterator[Thought | Piece]:
        if self.undecided:
            self._header += text
        elif self._state == "call":
            self._written = self._state
            yield from self._call.feed(text, last=False)
        elif text:
            text, self._gap, self._written = self._gap + text, "", self._state
            yield Thought(text) if self.inside else text

    def _close(self) -> Iterator[Thought | Piece]:
        if self._state == "call":
            for piece in self._call.feed("", last=True):
                self.unparsed += isinstance(piece, CallEnd) and bool(piece.broken)
                yield piece
        elif (rest := _TOKEN.sub("", _HEADER_WORDS.sub("", self._header, count=1))).strip():
            yield rest  # the model wrote text where a header belongs
        self._state, self._header = "header", ""
