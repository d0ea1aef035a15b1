"""Split generated text into reasoning, content and tool calls as it arrives.

A whole reply is the same parser fed once. Text is held back until its meaning is certain, so the result does not
depend on how tokens were grouped.
"""

import json
import re
from dataclasses import dataclass
from typing import Literal

THINK, END_THINK = "<think>", "</think>"
Thinking = Literal["open", "maybe", "over"]


def thinking_after(prompt: str) -> Thinking:
    """Some templates open the reasoning themselves, and some close it to turn it off."""
    tail = prompt.rstrip()
    return "open" if tail.endswith(THINK) else "over" if tail.endswith(END_THINK) else "maybe"


def _before(marker: str, text: str, start: int = 0) -> int:
    """Where `marker` begins, or may yet begin; else the end of the text."""
    if (found := text.find(marker, start)) >= 0:
        return found
    tails = range(max(start, len(text) - len(marker) + 1), len(text))
    return next((i for i in tails if marker.startswith(text[i:])), len(text))


class ReasoningParser:
    def __init__(self, state: Thinking) -> None:
        self._state, self._held = state, ""

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Return more reasoning and more content."""
        text, self._held = self._held + text, ""
        if self._state == "maybe":
            if (start := text.lstrip()).startswith(THINK):
                self._state, text = "open", start.removeprefix(THINK)
            elif THINK.startswith(start) and not last:
                self._held = text
                return "", ""
            else:
                self._state = "over"
        if self._state == "over":
            return "", text
        reasoning, closed, content = text.partition(END_THINK)
        if closed:
            self._state = "over"
        elif not last:
            cut = _before(END_THINK, text)
            reasoning, self._held = text[:cut], text[cut:]
        return reasoning, content


@dataclass(frozen=True)
class Call:
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class ToolFormat:
    """Each call is a JSON object. These are the patterns around it."""

    marker: str  # announces a call in running text
    opening: str  # up to the object; a group `name` means that the object holds only the arguments
    joint: str = "(?!)"  # from one object to the next, if calls can follow without an opening
    closing: str = ""  # after an object
    bare: bool = False  # a reply may start with the object


TOOL_FORMATS = {
    "hermes": ToolFormat("<tool_call>", r"<tool_call>\s*", closing=r"\s*</tool_call>"),
    "llama3_json": ToolFormat("<|python_tag|>", r"(?:\A|<\|python_tag\|>)\s*", r"[\s;,]*", r"\s*;", bare=True),
    "mistral": ToolFormat(
        "[TOOL_CALLS]", r"\[TOOL_CALLS\]\s*(?:\[\s*|(?P<name>[\w.-]+)(?:\[ARGS\])?\s*)?", r"\s*,\s*", r"\s*\]"
    ),
}
REQUIRED_FORMAT = ToolFormat("[", r"\[\s*", r"\s*,\s*", r"\s*\]")  # what the grammar for required calls writes


class ToolParser:
    """A call is given out once it is complete. What never becomes a valid call stays content."""

    def __init__(self, form: ToolFormat) -> None:
        self._form = form
        self._opening, self._joint = (re.compile(pattern + r"(?=\{)") for pattern in (form.opening, form.joint))
        self._text, self._done = "", 0  # everything so far, and how much of it was given out
        self._called = False

    def feed(self, text: str, last: bool) -> tuple[str, list[Call]]:
        """Return more content and more calls."""
        self._text += text
        content, calls = "", []
        while "}" in text and (found := self._next_call()):
            start, end, call = found
            content += self._content(start, droppable=True)
            self._done, self._called = end, True
            calls.append(call)
        if last:
            return content + self._content(len(self._text), droppable=self._called), calls
        if self._called:  # whether the rest is blank is known only at the next call, or the end
            return content, calls
        end = _before(self._form.marker, self._text, self._done)
        if not self._done:
            head = self._text[:end].lstrip()
            if not head or (self._form.bare and head.startswith("{")):
                return "", []
        return self._content(end, droppable=False), []

    def _content(self, end: int, droppable: bool) -> str:
        """Give out the text up to `end`. Next to calls, a stretch that is all blank is dropped."""
        text, whole = self._text[self._done : end], self._called or not self._done
        if self._called and (closing := re.match(self._form.closing, text)):
            text = text[closing.end() :]
        self._done = end
        return "" if droppable and whole and not text.strip() else text

    def _next_call(self) -> tuple[int, int, Call] | None:
        match = self._joint.match(self._text, self._done) if self._called else None
        if not (match := match or self._opening.search(self._text, self._done)):
            return None
        try:
            value, end = json.JSONDecoder().raw_decode(self._text, match.end())
            if not (name := match.groupdict().get("name")):
                name, value = value.get("name"), value.get("arguments", value.get("parameters"))
            if isinstance(value, str):
                value = json.loads(value)
            if not (name and isinstance(name, str) and isinstance(value, dict)):
                return None
            arguments = json.dumps(value, ensure_ascii=False, allow_nan=False)
            (name + arguments).encode()  # half a surrogate pair could not be sent
        except (ValueError, RecursionError):
            return None
        return match.start(), end, Call(name, arguments)
