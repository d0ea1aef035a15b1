"""Finding tool calls in text as it arrives."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fp8spec.structured.notations import Notation
from fp8spec.structured.reasoning import marker_start
from fp8spec.structured.tools import ToolFormat

# How nearly all calls begin. From here on, their arguments can be passed on as they come.
_HEAD = re.compile(r'\{\s*"name"\s*:\s*("(?:[^"\\]|\\.)*")\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)')


@dataclass(frozen=True)
class CallStart:
    name: str


@dataclass(frozen=True)
class Arguments:
    text: str


@dataclass(frozen=True)
class CallEnd:
    name: str
    arguments: str  # all of them
    broken: str = ""  # if they are not a JSON object, the call's whole text


Piece = str | CallStart | Arguments | CallEnd  # text is content


class _Brackets:
    """Follows JSON until its open objects are closed, or up to a tag outside its strings."""

    def __init__(self, depth: int) -> None:
        self._depth, self._quoted, self._escaped = depth, False, False
        self.closed = self.ended = False

    def take(self, text: str) -> Iterator[str]:
        """Each character that belongs to it. Models often leave a line break in a string as it is; that is escaped."""
        for character in text:
            self.ended |= character == "<" and not self._quoted
            if self.ended:
                return
            yield json.dumps(character)[1:-1] if self._quoted and character < " " else character
            if self._escaped:
                self._escaped = False
            elif character == '"':
                self._quoted = not self._quoted
            elif self._quoted:
                self._escaped = character == "\\"
            elif character in "{}":
                self._depth += 1 if character == "{" else -1
                self.closed = self.ended = not self._depth


@dataclass
class _OpenCall:
    name: str
    start: int  # of its opening, in the text
    brackets: _Brackets  # of its arguments, and then of the object around them
    wrapped: bool  # there is such an object
    in_arguments: bool = True
    arguments: str = ""


class ToolParser:
    """A call starts once its name is known and its arguments have opened. One in a rarer form, such as with its name
    last or with arguments that are not JSON, is given out when it is complete. What never starts a call stays content.

    A whole reply is the same parser fed once. The result does not depend on how tokens were grouped.
    """

    def __init__(
        self, form: ToolFormat, names: Collection[str], parameters: Mapping[str, Mapping[str, Any]] | None = None
    ) -> None:
        """`parameters` are the schemas, by function, that give bare values their types."""
        self._form, self._names, self._parameters = form, names, parameters or {}
        brace = "" if form.notation else r"(?=\{)"
        self._opening, self._joint = re.compile(form.opening + brace), re.compile(form.joint + brace)
        self._text = ""  # everything so far
        self._done = 0  # how much of it was given out
        self._open: _OpenCall | None = None
        self._after_call = False  # the last thing given out was a sound call
        self.unparsed = 0  # markers that no sound call followed, once the reply has ended

    def feed(self, text: str, last: bool) -> list[Piece]:
        self._text += text
        if notation := self._form.notation:
            may_begin = notation.end in self._text[-len(text) - len(notation.end) :]
        else:
            may_begin = "{" in text or "}" in text
        pieces = self._pieces(last, may_begin or last)
        return [piece for piece in pieces if piece not in ("", Arguments(""))]

    def _pieces(self, last: bool, may_begin: bool) -> Iterator[Piece]:
        while True:
            if self._open:
                yield from self._go_on(self._open, last)
            if self._open:
                return
            if not (may_begin and (begun := self._next_call(last))):
                break
            yield from begun
        if last:
            yield self._content(len(self._text), droppable=self._after_call)
        elif not self._after_call:  # else whether the rest is blank is known only at the next call, or the end
            end = min(marker_start(marker, self._text, self._done) for marker in self._form.markers)
            head = self._text[:end].lstrip() if not self._done else None
            if head is None or (head and not (self._form.bare and head.startswith(self._form.bare))):
                yield self._content(end, droppable=False)

    def _content(self, end: int, droppable: bool) -> str:
        """Give out the text up to `end`. Next to calls, a stretch that is all blank is dropped."""
        text, whole = self._text[self._done : end], self._after_call or not self._done
        if self._after_call and (closing := re.match(self._form.closing, text)):
            text = text[closing.end() :]
        self._done = end
        self.unparsed += sum(map(text.count, self._form.markers))
        return "" if droppable and whole and not text.strip() else text

    def _next_call(self, last: bool) -> list[Piece]:
        """Until the reply ends, a call that does not parse may only be unfinished. Then it is passed over."""
        match = self._joint.match(self._text, self._done) if self._after_call else None
        match = match or self._opening.search(self._text, self._done)
        while match:
            try:
                if self._form.notation:
                    return self._noted_call(match, self._form.notation)
                return self._begin(match) or self._complete_call(match)
            except (ValueError, RecursionError):
                match = self._opening.search(self._text, match.end() + 1) if last else None
        return []

    def _begin(self, opening: re.Match[str]) -> list[Piece]:
        named, head = opening.groupdict().get("name"), _HEAD.match(self._text, opening.end())
        if named:
            name, arguments_start = named, opening.end()
        elif head:
            name, arguments_start = self._checked(json.loads(head[1]), opening), head.end()
        else:
            return []
        content = self._content(opening.start(), droppable=True)
        self._open, self._done = _OpenCall(name, opening.start(), _Brackets(0), wrapped=not named), arguments_start
        return [content, CallStart(name)]

    def _go_on(self, call: _OpenCall, last: bool) -> Iterator[Piece]:
        if call.in_arguments:
            text = self._take(call.brackets)
            call.arguments += text
            yield Arguments(text)
            if call.brackets.closed and call.wrapped:
                call.in_arguments, call.brackets = False, _Brackets(1)
        if not call.in_arguments:
            self._take(call.brackets)
        if call.brackets.ended or last:
            yield from self._end(call, last)

    def _end(self, call: _OpenCall, last: bool) -> Iterator[CallEnd]:
        """A broken call's text includes its closing, which is known only at the next call, or the end."""
        rest, sound = self._text[self._done :], is_object(call.arguments)
        if not sound:
            if not (last or any(marker in rest for marker in self._form.markers)):
                return
            self._done += closing.end() if (closing := re.match(self._form.closing, rest)) else 0
            self.unparsed += 1
        self._open, self._after_call = None, sound
        yield CallEnd(call.name, call.arguments, "" if sound else self._text[call.start : self._done])

    def _take(self, brackets: _Brackets) -> str:
        characters = list(brackets.take(self._text[self._done :]))
        self._done += len(characters)
        return "".join(characters)

    def _complete_call(self, opening: re.Match[str]) -> list[Piece]:
        value, end = json.JSONDecoder().raw_decode(self._text, opening.end())
        name, given = self._checked(value.get("name"), opening), value.get("arguments", value.get("parameters"))
        if given is None and value.keys() <= {"name", "id", "arguments", "parameters"}:
            given = {}
        arguments = (given or "{}") if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        return self._whole_call(opening, name, arguments, end)

    def _noted_call(self, opening: re.Match[str], notation: Notation) -> list[Piece]:
        name = opening["name"]
        given, end = notation.read(self._text, opening.end(), self._parameters.get(name, {}))
        return self._whole_call(opening, name, json.dumps(given, ensure_ascii=False), end)

    def _whole_call(self, opening: re.Match[str], name: str, arguments: str, end: int) -> list[Piece]:
        if not is_object(arguments):
            raise ValueError("it is not a call")
        content = self._content(opening.start(), droppable=True)
        self._done, self._after_call = end, True
        return [content, CallStart(name), Arguments(arguments), CallEnd(name, arguments)]

    def _checked(self, name: Any, opening: re.Match[str]) -> str:
        if not (name and isinstance(name, str)):
            raise ValueError("it is not a call")
        announced = self._after_call or any(marker in opening[0] for marker in self._form.markers)
        if not announced and name not in self._names:
            raise ValueError("it is an answer in JSON")
        name.encode()  # half a surrogate pair could not be sent
        return name


class NamedCallParser:
    """Under a named tool choice, the whole text is the arguments."""

    unparsed = 0

    def __init__(self, name: str) -> None:
        self._name, self._arguments = name, ""

    def feed(self, text: str, last: bool) -> list[Piece]:
        pieces: list[Piece] = []
        if not self._arguments and (text := text.lstrip()):
            pieces.append(CallStart(self._name))
        self._arguments += text
        if text:
            pieces.append(Arguments(text))
        if last and self._arguments:
            pieces.append(CallEnd(self._name, self._arguments, "" if is_object(self._arguments) else self._arguments))
        return pieces


def is_object(text: str) -> bool:
    """Whether it is a JSON object that can be sent on: one with no NaN, and no half of a surrogate pair."""
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict)
