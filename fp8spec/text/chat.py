"""The one chat renderer. Whatever it is given reaches the prompt, or it raises RequestError."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from difflib import get_close_matches
from functools import cached_property, lru_cache
from typing import Any

import jinja2.meta
from jinja2 import nodes

from fp8spec.errors import RequestError
from fp8spec.request import Reasoning
from fp8spec.structured.reasoning import CHANNEL, END_THINK, GEMMA, HARMONY, MAY_REASON, THINK
from fp8spec.structured.tools import JSON_LIST, TOOL_FORMATS, ToolFormat
from fp8spec.text.messages import (
    Message,
    calls_as_text,
    later_system_as_user,
    normalize,
    one_call_each,
    results_as_user,
    system_as_user,
    text_before_calls,
    with_numbered_ids,
    with_short_ids,
)
from fp8spec.text.probe import Probe
from fp8spec.text.tokenizer import Tokenizer

# Some templates print today's date. Work that must repeat exactly, such as calibrating and scoring, shows them this.
FIXED_CLOCK = datetime(2026, 1, 1, 12)
THINKING_SWITCHES = frozenset({"enable_thinking", "thinking"})


@dataclass(frozen=True)
class Syntax:
    """What a template's source says."""

    variables: frozenset[str]  # that it reads
    strings: frozenset[str]  # its literal strings, and the text between its tags

    def mentions(self, text: str) -> bool:
        return any(text in string for string in self.strings)

    @cached_property
    def tool_format(self) -> str | None:
        """The parser for the calls that it writes, if they have a marker."""
        marked = [name for name, form in TOOL_FORMATS.items() if form.prefix or form.channels]
        found = [n for n in marked if self.mentions(TOOL_FORMATS[n].marker) and self.mentions(TOOL_FORMATS[n].sign)]
        return next((name for name in found if TOOL_FORMATS[name].sign), next(iter(found), None))

    @cached_property
    def reasoning(self) -> Reasoning | None:
        signs = {CHANNEL: HARMONY, GEMMA.end: GEMMA, THINK: MAY_REASON, END_THINK: MAY_REASON}
        return next((form for sign, form in signs.items() if self.mentions(sign)), None)


@lru_cache(16)
def parse_template(source: str) -> Syntax:
    """Raises jinja2.TemplateError."""
    from transformers.utils.chat_template_utils import _compile_jinja_template  # it knows transformers' own tags

    tree = _compile_jinja_template(source).environment.parse(source)
    constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    prose = {node.data for node in tree.find_all(nodes.TemplateData)}
    return Syntax(frozenset(jinja2.meta.find_undeclared_variables(tree)), frozenset(constants | prose))


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str | None = None,
        clock: datetime | None = None,
        call_format: ToolFormat = JSON_LIST,
    ) -> None:
        """`call_format` is how earlier tool calls are written, if the template has no place for them."""
        self._hf, self._given, self._clock, self._call_format = tokenizer.hf, source, clock, call_format
        self.source = source or tokenizer.hf.chat_template  # a model may have several, by name

    @cached_property
    def syntax(self) -> Syntax:
        """Of all its templates together."""
        sources = self.source.values() if isinstance(self.source, Mapping) else [self._pick(None)]
        try:
            parsed = [parse_template(source) for source in sources]
        except (jinja2.TemplateError, RecursionError) as error:
            raise RequestError(f"the chat template is not valid Jinja: {error}", "chat_template") from error
        variables = frozenset(name for syntax in parsed for name in syntax.variables)
        return Syntax(variables, frozenset(string for syntax in parsed for string in syntax.strings))

    @cached_property
    def knows_reasoning(self) -> bool:
        return self.syntax.reasoning is not None

    def check_variables(self, variables: Mapping[str, Any]) -> None:
        for name, value in variables.items():
            if name in self._reserved:
                raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
            if name in THINKING_SWITCHES and not isinstance(value, bool | None):
                raise RequestError(f"{name} must be true or false, got {value!r}", "chat_template_kwargs")
            # Clients send each spelling of the switch, to any model.
            read = [variables[other] for other in THINKING_SWITCHES & self.syntax.variables if other in variables]
            already_so = name in THINKING_SWITCHES and (value in read or not (value or self.knows_reasoning))
            if name not in self.syntax.variables and not already_so:
                close = get_close_matches(str(name)[:100], self.syntax.variables - self._reserved, 1)
                hint = f"; did you mean {close[0]}?" if close else ""
                raise RequestError(f"the chat template does not use {name!r}{hint}", "chat_template_kwargs")

    def render(
        self,
        messages: Sequence[Any],
        *,
        tools: Sequence[Any] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        check_tools: bool = True,
    ) -> str:
        """Without `check_tools` the model need not see the tools, as when a grammar forces the call."""
        if add_generation_prompt and continue_final_message:
            raise RequestError("continue_final_message needs add_generation_prompt false", "continue_final_message")
        if not messages or isinstance(messages, str):
            raise RequestError("messages must be a list of at least one message", "messages")
        if not all(isinstance(document, Mapping) for document in documents or ()):
            raise RequestError("each document must be an object, such as {'text': ...}", "documents")
        self.check_variables(variables or {})
        tools = [_described(tool) for tool in tools or ()] or None
        options = dict(variables or {}, chat_template=self._pick(tools), continue_final_message=continue_final_message)
        options["add_generation_prompt"] = add_generation_prompt in (None, True) and not continue_final_message
        if self._clock:
            options["strftime_now"] = self._clock.strftime
        knows_developer = "developer" in self.syntax.strings
        plain = [normalize(message, i, knows_developer) for i, message in enumerate(messages)]
        if self.syntax.mentions(TOOL_FORMATS["mistral"].marker):
            plain = [with_short_ids(message) for message in plain]
        if self.syntax.tool_format == "kimi_k2":
            plain = with_numbered_ids(plain)
        if self.syntax.tool_format == "gemma4":
            plain = text_before_calls(plain)
        if self.syntax.tool_format == "openai":
            plain, tools = one_call_each(plain), tools and [_with_description(tool) for tool in tools]

        reported = None
        for form in self._forms(plain):
            probe = Probe(form, tools, documents, check_tools=check_tools, continued=continue_final_message)
            try:
                prompt = self._apply(form, tools, documents or None, options)
                error = probe.dropped(self._apply(probe.messages, probe.tools, probe.documents, options))
            except RequestError as failure:
                error = failure
            if error is None:
                return prompt
            if len(form) == len(plain):  # the last such error is one that no rewriting mends, and its indices hold
                reported = error
        assert reported is not None
        raise reported

    def _forms(self, messages: list[Message]) -> Iterator[list[Message]]:
        """The conversation as it is, then rewritten for templates that lose a part of it.

        Mistral's drops the system prompt unless a user speaks last. Others drop tool calls or the text beside them,
        refuse two calls in one turn, insist that the user and the assistant alternate, or take one system message.
        """
        forms = [messages]
        if any("tool_calls" in message for message in messages):
            written = [calls_as_text(message, self._call_format) for message in messages]
            forms += [written, results_as_user(written)]
        if any(message["role"] == "system" for message in messages[1:]):
            forms += [later_system_as_user(form) for form in forms]
        for form in forms:
            yield form
            merged = system_as_user(form)
            if merged:
                yield merged

    def _apply(self, messages: list[Message], tools: Any, documents: Any, options: dict[str, Any]) -> str:
        try:
            return self._hf.apply_chat_template(messages, tools=tools, documents=documents, tokenize=False, **options)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"the chat template failed: {error}", "messages") from None

    def _pick(self, tools: Sequence[Any] | None) -> str:
        if not self.source:
            raise RequestError("this model has no chat template; use completions, or supply a template", "messages")
        try:
            return self._hf.get_chat_template(self._given, tools)
        except ValueError as error:
            raise RequestError(str(error), "chat_template") from error

    @cached_property
    def _reserved(self) -> set[str]:
        """These steer transformers, not the template: through them a request could bring a template of its own."""
        return {"self", "messages", *inspect.signature(self._hf.apply_chat_template).parameters}


def _with_description(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Harmony's template fails on a function that has none."""
    function = tool.get("function")
    return {**tool, "function": {"description": "", **function}} if isinstance(function, Mapping) else tool


def _described(tool: Any) -> Mapping[str, Any]:
    """As in transformers, a tool may be a Python function with type hints and a docstring."""
    if isinstance(tool, Mapping):
        return tool
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(tool)
    except Exception as error:
        raise RequestError(f"a tool must be a schema, or a documented function: {error}", "tools") from error
