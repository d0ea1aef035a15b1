"""Arguments that are not written as JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from fp8spec.structured.bare_values import typed


class Notation(Protocol):
    @property
    def start(self) -> str:
        """How the arguments begin, if there are any."""

    @property
    def end(self) -> str:
        """The tag after them."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        """Without that tag."""

    def read(self, text: str, at: int, parameters: Mapping[str, Any]) -> tuple[Any, int]:
        """The arguments, and the place after their end tag. More text never changes a result.

        Raises ValueError if they are malformed or unfinished.
        """


@dataclass(frozen=True)
class Tags:
    """Each key and each value stands between tags. Strings have no quotes and no escapes."""

    start: str  # before a key
    middle: str
    after_value: str
    end: str

    # What is read, as patterns:
    key: str  # up to the value, with the key as its group
    value_end: str  # it looks ahead, so that a value may hold its own closing tag

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {key: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for key, v in arguments.items()}
        return "".join(f"{self.start}{key}{self.middle}{text}{self.after_value}" for key, text in texts.items())

    def read(self, text: str, at: int, parameters: Mapping[str, Any]) -> tuple[Any, int]:
        pair = re.compile(rf"\s*{self.key}(.*?)(?:{self.value_end})", re.DOTALL)
        values = {}
        while found := pair.match(text, at):
            values[found[1].strip()], at = found[2], found.end()
        closed = re.compile(r"\s*" + re.escape(self.end)).match(text, at)
        if not closed:
            raise ValueError("the call is not closed")
        return {key: typed(value, key, parameters) for key, value in values.items()}, closed.end()


QWEN = Tags(
    start="<parameter=",
    middle=">\n",
    after_value="\n</parameter>\n",
    end="</function>",
    key=r"<parameter=([^<>]+)>\n?",
    # The model sometimes leaves out a value's closing tag.
    value_end=r"\n?</parameter>(?=\s*(?:<parameter=|</function>))|(?=\n<parameter=|\n</function>\s*</tool_call>)",
)
GLM = Tags(
    start="<arg_key>",
    middle="</arg_key>\n<arg_value>",
    after_value="</arg_value>\n",
    end="</tool_call>",
    key=r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>",
    value_end=r"</arg_value>(?=\s*(?:<arg_key>|</tool_call>))",
)
MINIMAX = Tags(
    start='<parameter name="',
    middle='">',
    after_value="</parameter>\n",
    end="</invoke>",
    key=r"""<parameter name=["']?([^<>"']+)["']?>""",
    value_end=r"</parameter>(?=\s*(?:<parameter name=|</invoke>))",
)

_QUOTE = '<|"|>'
_GEMMA_WORD = re.compile(
    r'<\|"\|>(?P<string>.*?)<\|"\|>|(?P<key>[^\s{}\[\],:"<][^{}\[\],:"<]*):|"(?:[^"\\]|\\.)*"|[\w.+-]+|[^<"]', re.DOTALL
)


class Gemma:
    """JSON, but for bare keys, and a token of its own around strings, which have no escapes."""

    start, end = "{", "<tool_call|>"

    def write(self, arguments: Any) -> str:
        if isinstance(arguments, Mapping):
            return "{" + ",".join(f"{key}:{self.write(value)}" for key, value in arguments.items()) + "}"
        if isinstance(arguments, list):
            return "[" + ",".join(map(self.write, arguments)) + "]"
        return _QUOTE + arguments + _QUOTE if isinstance(arguments, str) else json.dumps(arguments)

    def read(self, text: str, at: int, parameters: Mapping[str, Any]) -> tuple[Any, int]:
        words = []
        while word := _GEMMA_WORD.match(text, at):
            at = word.end()
            if word["string"] is not None:
                words.append(json.dumps(word["string"]))
            elif word["key"]:
                words.append(json.dumps(word["key"].strip()) + ":")
            else:
                words.append("null" if word[0] == "None" else word[0])
        if not text.startswith(self.end, at):
            raise ValueError("the call is not closed")
        return json.loads("".join(words) or "{}", strict=False), at + len(self.end)
