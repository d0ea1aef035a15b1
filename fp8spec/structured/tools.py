"""Tool calls: how each family of models writes them, and which ones a reply may make."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from fp8spec.structured import notations


@dataclass(frozen=True)
class ToolFormat:
    """The text around calls. Each is a JSON object with a name and arguments, unless the format has a `head`."""

    marker: str  # announces a call in running text

    # What a grammar forces, and how earlier calls are written for a template that has no place for them:
    prefix: str
    separator: str
    suffix: str

    # What the parser accepts, as patterns:
    opening: str  # up to the object; a group `name` means that the object holds only the arguments
    joint: str = "(?!)"  # from one object to the next, if calls can follow without an opening
    closing: str = ""  # after an object

    arguments_key: str = "arguments"
    bare: str = ""  # a reply that starts with this character may be calls with no marker
    other_marker: str | None = None  # that models write in place of `marker`

    head: str = ""  # what comes before a call's arguments, with its {name} and perhaps its {index}
    notation: notations.Notation | None = None  # of arguments that are not JSON
    sign: str = ""  # in a template, it tells this format from others with the same marker
    ends_reasoning: bool = False  # the model may begin a call without closing its reasoning
    channels: bool = False  # calls are Harmony's messages, which are not found in the content

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.marker, self.other_marker) if self.other_marker else (self.marker,)

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = (self._call(name, arguments, index) for index, (name, arguments) in enumerate(calls))
        return self.prefix + self.separator.join(written) + self.suffix

    def _call(self, name: str, arguments: Any, index: int) -> str:
        if not self.head:
            return json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
        if not isinstance(arguments, str):  # those of a broken call stay as they came
            arguments = self.notation.write(arguments) if self.notation else json.dumps(arguments, ensure_ascii=False)
        return self.head.format(name=name, index=index) + arguments + (self.notation.end if self.notation else "")

    @property
    def sample(self) -> str:
        """It holds every tag of the format."""
        return self.write([("f", {"key": "text"})] * 2)

    @property
    def calls_begin(self) -> re.Pattern[str]:
        unmarked = [r"\A\s*" + re.escape(self.bare)] if self.bare else []
        return re.compile("|".join([*map(re.escape, self.markers), *unmarked]))


_NAME = r"(?P<name>[^\s<>{}\"']+)"


def _section(tags: tuple[str, str, str, str], head: str, pattern: str, fence: str = "", gap: str = "") -> ToolFormat:
    """JSON arguments, with tags around each call and around them all. `pattern` matches `head`."""
    begin, call, call_end, end = tags
    opened = rf"\s*{re.escape(call)}\s*{pattern}\s*"
    closed = rf"\s*(?:```\s*)?{re.escape(call_end)}"
    return ToolFormat(
        marker=begin,
        prefix=begin + call,
        head=head,
        separator=fence + call_end + gap + call,
        suffix=fence + call_end + end,
        opening=re.escape(begin) + opened,
        joint=closed + opened,
        closing=rf"(?:{closed})?(?:\s*{re.escape(end)})?",
    )


def _deepseek(words: str) -> str:
    return (
        "<\N{FULLWIDTH VERTICAL LINE}"
        + words.replace(" ", "\N{LOWER ONE EIGHTH BLOCK}")
        + "\N{FULLWIDTH VERTICAL LINE}>"
    )


_DEEPSEEK = (
    _deepseek("tool calls begin"),
    _deepseek("tool call begin"),
    _deepseek("tool call end"),
    _deepseek("tool calls end"),
)
_SEP = _deepseek("tool sep")
_DEEPSEEK_V3 = _section(
    _DEEPSEEK, "function" + _SEP + "{name}\n```json\n", rf"function{_SEP}{_NAME}\s+```(?:json)?", "\n```", "\n"
)
_KIMI = _section(
    ("<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_end|>", "<|tool_calls_section_end|>"),
    head="functions.{name}:{index}<|tool_call_argument_begin|>",
    pattern=rf"(?:functions\.)?{_NAME}:\d+\s*<\|tool_call_argument_begin\|>",
)
_QWEN = ToolFormat(
    marker="<tool_call>",
    prefix="<tool_call>\n",
    head="<function={name}>\n",
    notation=notations.QWEN,
    separator="\n</tool_call>\n<tool_call>\n",
    suffix="\n</tool_call>",
    opening=rf"<tool_call>\s*<function={_NAME}>",
    joint=rf"\s*<function={_NAME}>",
    closing=r"\s*</tool_call>",
    sign="<function=",
    ends_reasoning=True,
)
_GLM = ToolFormat(
    marker="<tool_call>",
    prefix="<tool_call>",
    head="{name}\n",
    notation=notations.GLM,
    separator="\n<tool_call>",
    suffix="",
    opening=rf"<tool_call>\s*{_NAME}(?=\s*<)",
    sign="</arg_key>\n<arg_value>",
)
_INVOKE = rf"""\s*<invoke name=["']?{_NAME}["']?>"""

TOOL_FORMATS = {
    "granite": ToolFormat(
        marker="<|tool_call|>",
        other_marker="<tool_call>",  # Granite 3.1 writes this, whatever its template asks for
        prefix="<|tool_call|>[",
        separator=", ",
        suffix="]",
        opening=r"(?:(?:<\|tool_call\|>|<tool_call>)\s*\[?|\A\s*\[)\s*",
        bare="[",
        joint=r"\s*,\s*",
        closing=r"\s*\]",
    ),
    "hermes": ToolFormat(
        marker="<tool_call>",
        prefix="<tool_call>\n",
        separator="\n</tool_call>\n<tool_call>\n",
        suffix="\n</tool_call>",
        opening=r"<tool_call>\s*",
        closing=r"\s*</tool_call>",
    ),
    "llama3_json": ToolFormat(
        marker="<|python_tag|>",
        prefix="",
        separator="; ",
        suffix="",
        opening=r"(?:\A|<\|python_tag\|>)\s*",
        joint=r"[\s;,]*",
        closing=r"\s*;",
        arguments_key="parameters",
        bare="{",
    ),
    "mistral": ToolFormat(
        marker="[TOOL_CALLS]",
        prefix="[TOOL_CALLS][",
        separator=", ",
        suffix="]",
        opening=r"\[TOOL_CALLS\]\s*(?:\[\s*|(?P<name>[\w.-]+)(?:\[ARGS\])?\s*)?",
        joint=r"\s*,\s*",
        closing=r"\s*\]",
    ),
    "deepseek_v3": replace(_DEEPSEEK_V3, sign="```json"),
    "deepseek_v31": _section(_DEEPSEEK, "{name}" + _SEP, _NAME + _SEP),
    "gemma4": ToolFormat(
        marker="<|tool_call>",
        prefix="<|tool_call>",
        head="call:{name}",
        notation=notations.Gemma(),
        separator="<|tool_call>",
        suffix="",
        opening=rf"<\|tool_call>\s*call:{_NAME}(?=\s*[{{<])",
        ends_reasoning=True,
    ),
    "glm45": _GLM,
    "glm47": replace(  # the same, on one line
        _GLM,
        head="{name}",
        notation=replace(notations.GLM, middle="</arg_key><arg_value>", after_value="</arg_value>"),
        separator="<tool_call>",
        sign="<arg_key>",
    ),
    "kimi_k2": replace(_KIMI, ends_reasoning=True),
    "minimax_m2": ToolFormat(
        marker="<minimax:tool_call>",
        prefix="<minimax:tool_call>\n",
        head='<invoke name="{name}">\n',
        notation=notations.MINIMAX,
        separator="\n",
        suffix="\n</minimax:tool_call>",
        opening="<minimax:tool_call>" + _INVOKE,
        joint=_INVOKE,
        closing=r"\s*</minimax:tool_call>",
    ),
    "openai": ToolFormat(marker="<|channel|>", prefix="", separator="\n", suffix="", opening="(?!)", channels=True),
    "qwen3_coder": _QWEN,
    "qwen3_xml": _QWEN,
}
# For required calls, which need no parser to be named.
JSON_LIST = ToolFormat(
    marker="[", prefix="[", separator=", ", suffix="]", opening=r"\[\s*", joint=r"\s*,\s*", closing=r"\s*\]"
)


@dataclass(frozen=True)
class ToolUse:
    """The calls that one reply may or must make."""

    functions: Sequence[Mapping[str, Any]]  # as OpenAI describes them
    choice: Literal["auto", "required", "named"]  # named: the reply is the arguments of the only function
    form: ToolFormat = JSON_LIST
    parallel: bool = True
    restricted: bool = False  # the prompt shows other tools too, which must not be called

    @property
    def names(self) -> set[str]:
        return {function["name"] for function in self.functions}

    @property
    def parameters(self) -> dict[str, Mapping[str, Any]]:
        return {function["name"]: function.get("parameters") or {} for function in self.functions}
