"""From what a request asks of its reply to grammars in llguidance's form."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import llguidance

from fp8spec.request import Reasoning, StructuredOutputsParams
from fp8spec.structured.notations import Notation
from fp8spec.structured.patterns import check_repeats
from fp8spec.structured.reasoning import CHANNEL, END, FINAL, LONGEST_GAP, MESSAGE, START
from fp8spec.structured.schemas import Schema, enforceable
from fp8spec.structured.tools import ToolFormat, ToolUse

MAX_RULES_CHARS = 2**16  # of a regex, or of GBNF or Lark, whose compile time grows faster than its length
WHITESPACE = r"[ \t\r\n]{1,32}"  # unbounded, a model can pad its JSON until max_tokens
NO_ARGUMENTS = {"type": "object", "properties": {}}
_ONE_LINE = StructuredOutputsParams(json_object=True, disable_any_whitespace=True)  # as templates write calls
# By default llguidance spells out all the text that a grammar forces next, for each sequence and at each step.
# A few bytes of grammar can force gigabytes.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_LARK_START = re.compile(r"(?m)^\s*(%llguidance\b|[?!]?start\s*:(?!:=))")

Part = dict[str, Any]  # one grammar. The first of a list is the root, and calls the others as @name.


@dataclass
class Grammars:
    answer: list[Part]  # for a reply that goes straight to what was asked for
    whole: list[Part] | None  # if the reply may also reason first, or make calls instead
    exact: bool  # as far as is known before compiling: all that they accept is valid

    # The schemas that the finished text must meet:
    output_schema: Schema | None = None
    tool_schemas: dict[str, Schema] = field(default_factory=dict)  # by function
    tag_schemas: dict[str, Schema] = field(default_factory=dict)  # by the text that begins the structure


def needs_grammar(output: StructuredOutputsParams | None, tools: ToolUse | None) -> bool:
    if output or not tools:
        return output is not None
    return tools.choice != "auto" or tools.restricted or any(function.get("strict") for function in tools.functions)


class Builder:
    """Builds the grammars of one request. Its methods raise ValueError."""

    def __init__(self, special: Mapping[str, int], end_tokens: set[int]) -> None:
        """To llguidance the `special` tokens are not text, and have to be named by their ids."""
        self._special, self._end_tokens = special, end_tokens
        self._parts: dict[str, Part] = {}
        self._result = Grammars([], None, exact=True)

    def build(
        self, output: StructuredOutputsParams | None, tools: ToolUse | None, reasoning: Reasoning | None
    ) -> Grammars:
        if output:
            self._parts["answer"] = self._output(output)
        elif tools:
            self._parts["answer"] = self._tool_answer(tools)
        if reasoning and reasoning.header is not None:
            rules = "start: @answer" if reasoning.header else self._channels(tools, preambles=not output)
            self._result.answer = self._rooted(rules)
            return self._result
        self._result.answer = self._rooted("start: @answer")
        content = "@answer"
        if output and tools:
            unmarked = not tools.form.prefix  # then a call starts with a brace, as the answer may
            # llguidance can keep two JSON grammars open at one brace only if their whitespace is the same.
            self._parts["call"] = self._call(tools, output if unmarked else _ONE_LINE)
            line = '"\\n"? ' if tools.form.head and output.is_json else ""  # GLM's calls begin on a new one
            content = f"({line}{self._calls(tools, marker_is_optional=unmarked)} | @answer)"
        if reasoning or content != "@answer":
            self._result.whole = self._rooted(self._after_reasoning(content, reasoning))
        return self._result

    def _rooted(self, rules: str) -> list[Part]:
        root = {"lark_grammar": f"{_NO_FORCING}\n{rules}"}
        return [root, *(part | {"name": name} for name, part in self._parts.items())]

    def _after_reasoning(self, content: str, reasoning: Reasoning | None) -> str:
        if reasoning is None:
            return f"start: {content}"
        lead = f"{_string(reasoning.lead)}? " if reasoning.lead else ""
        thought = f"({lead}{self._literal(reasoning.start)} thought GAP?)?" if reasoning.start else "thought GAP?"
        rules = [f"start: {thought} {content}", self._until("thought", reasoning.end, without=reasoning.call)]
        return "\n".join([*rules, f"GAP: /\\n{{1,{LONGEST_GAP}}}/"])

    def _until(self, name: str, end: str, without: str = "") -> str:
        """A rule for any text up to `end`."""
        lazy = "" if end in self._special else "[lazy]"
        unlike = f" & ~(/(?s:.*)/ {_string(without)} /(?s:.*)/)" if without else ""
        return f"{name}{lazy}: {name.upper()} {self._literal(end)}\n{name.upper()}: /(?s:.*)/{unlike}"

    def _channels(self, tools: ToolUse | None, preambles: bool) -> str:
        """Harmony: reasoning, and then the answer on the final channel, or one call."""
        endings, before = [f"{self._literal(FINAL)} @answer"], ["analysis"]
        if tools and tools.form.channels:
            before += ["commentary"] if preambles else []
            for number, function in enumerate(tools.functions):
                header = f"{CHANNEL}commentary to=functions.{function['name']} <|constrain|>json{MESSAGE}"
                endings.append(f"{self._literal(header)} {self._json_arguments(function, number)}")
        opening = " | ".join(self._literal(CHANNEL + name + MESSAGE) for name in before)
        thoughts = f"(({opening}) thought {self._literal(START + 'assistant')})*"
        return f"start: {thoughts} ({' | '.join(endings)})\n{self._until('thought', END)}"

    def _output(self, output: StructuredOutputsParams) -> Part:
        if output.choice is not None:  # as one lexeme: a rule for each would pass the parser's limits
            options = " | ".join(_string(choice) for choice in output.choice if choice)
            start = "CHOICE?" if "" in output.choice else "CHOICE"
            return {"lark_grammar": f"start: {start}\nCHOICE: {options}" if options else 'start: ""'}
        if output.regex is not None:
            return _first(llguidance.grammar_from("regex", _checked_rules(output.regex)))
        if output.grammar is not None:
            syntax = "lark" if _LARK_START.search(output.grammar) else "gbnf"
            return _first(llguidance.grammar_from(syntax, _checked_rules(output.grammar)))  # type: ignore[arg-type]
        if output.structural_tag is not None:
            return self._structural_tag(json.loads(output.structural_tag), output)
        schema = {"type": "object"} if output.json is None else output.json
        schema = json.loads(schema) if isinstance(schema, str) else schema
        part = self._json(schema, output)
        self._result.output_schema = dict(schema)
        return part

    def _json(self, schema: Any, options: StructuredOutputsParams) -> Part:
        return _spaced(self._enforceable(schema, closed=options.disable_additional_properties), options)

    def _enforceable(self, schema: Any, closed: bool) -> Schema:
        if not isinstance(schema, dict):
            raise ValueError("a JSON schema must be an object")
        result = enforceable(schema, closed)
        self._result.exact &= result.exact
        return result.schema

    def _structural_tag(self, given: Any, options: StructuredOutputsParams) -> Part:
        match given:
            case {"structures": [_, *_] as structures, "triggers": [*triggers]}:
                pass
            case _:
                raise ValueError("a structural tag needs `structures` and `triggers`")
        tags = []
        for number, structure in enumerate(structures):
            match structure:
                case {"begin": str(begin), "schema": schema, "end": str(end)}:
                    pass
                case _:
                    raise ValueError("each structure needs `begin`, `schema` and `end`")
            trigger = next((t for t in triggers if t and isinstance(t, str) and begin.startswith(t)), None)
            if trigger is None:
                raise ValueError(f"no trigger starts {begin!r}")
            self._parts[f"structure{number}"] = self._json(schema, options)
            self._result.tag_schemas[begin] = schema
            rest = self._literal(begin.removeprefix(trigger))
            tags.append((trigger, f"{rest} @structure{number} {self._literal(end)}"))
        return self._free_text(tags)

    def _free_text(self, tags: list[tuple[str, str]]) -> Part:
        """Any text, in which each trigger must be followed by its rule."""
        triggers = {trigger for trigger, _ in tags}
        reserved = {token for text, token in self._special.items() if any(text in trigger for trigger in triggers)}
        others = sorted(set(self._special.values()) - reserved - self._end_tokens)
        stretches = [f"TEXT? <[{','.join(map(str, others))}]>"] if others else []
        rules = ["TEXT: /(?s:.+)/"]
        for number, (trigger, rule) in enumerate(tags):
            if any(text in trigger for text in self._special):
                stretches.append(f"TEXT? {self._literal(trigger)} {rule}")
            else:
                rules.append(f"trigger{number}[lazy]: /(?s:.*)/ {_string(trigger)}")
                stretches.append(f"trigger{number} {rule}")
        return {"lark_grammar": "\n".join([f"start: ({' | '.join(stretches)})* TEXT?", *rules])}

    def _tool_answer(self, tools: ToolUse) -> Part:
        if tools.choice == "named":
            arguments = self._arguments(tools.functions[0])
            self._result.output_schema = self._result.tool_schemas.popitem()[1]
            return _spaced(arguments)
        if tools.form.channels:  # the calls are not on the answer's channel
            return {"lark_grammar": "start: /(?s:.*)/"}
        self._parts["call"] = self._call(tools, _ONE_LINE)
        form = tools.form
        if tools.choice == "required":
            return {"lark_grammar": f"start: {self._calls(tools)}"}
        if form.bare:  # the reply is either calls, or text that does not look like them
            unlike = "".join(f" & ~(ANY {_string(marker)} ANY)" for marker in form.markers)
            unlike += r" & ~(/\s*(\[\s*)?\{/ ANY)"
            rules = [f"start: {self._calls(tools, marker_is_optional=True)} | TEXT?", f"TEXT: /(?s:.+)/{unlike}"]
            return {"lark_grammar": "\n".join([*rules, "ANY: /(?s:.*)/"])}
        # Calls that each have a marker of their own are found one at a time.
        listed = tools.parallel and form.marker not in form.separator
        return self._free_text([(marker, self._after_marker(tools, several=listed)) for marker in form.markers])

    def _calls(self, tools: ToolUse, marker_is_optional: bool = False) -> str:
        markers = " | ".join(map(self._literal, tools.form.markers))
        return f"({markers}){'?' if marker_is_optional else ''} {self._after_marker(tools, several=tools.parallel)}"

    def _after_marker(self, tools: ToolUse, several: bool) -> str:
        form = tools.form
        opening = form.prefix.removeprefix(form.marker)
        space = '" "?' if opening.strip() else ""  # as SentencePiece puts one after a special token
        more = f"({self._between(form, form.separator)} @call)*" if several else ""
        return f"{space} {self._between(form, opening)} @call {more} {self._between(form, form.suffix)}"

    def _between(self, form: ToolFormat, text: str) -> str:
        """The lexer never goes back, so a line break before one tag must not be taken for the start of another."""
        return " ".join(map(self._literal, re.split("(\n)", text))) if form.head else self._literal(text)

    def _headed_call(self, tools: ToolUse) -> Part:
        form, calls = tools.form, []
        for number, function in enumerate(tools.functions):
            parts = (part.format(name=function["name"]) for part in form.head.removesuffix("\n").split("{index}"))
            head = " /[0-9]{1,6}/ ".join(map(self._literal, parts))
            arguments = "arguments" if form.notation else self._json_arguments(function, number)
            calls.append(f'{head} "\\n"? {arguments}')
            if form.notation and function.get("strict"):
                self._check_afterwards(function)
        rules = self._noted_arguments(form.notation) if form.notation else []
        return {"lark_grammar": "\n".join([f"start: {' | '.join(calls)}", *rules])}

    def _noted_arguments(self, notation: Notation) -> list[str]:
        """Any text up to their end."""
        sample = notation.write({"key": "text"})
        tags = ",".join(str(token) for text, token in self._special.items() if text in sample)
        stretches = f"(TEXT? <[{tags}]>)*" if tags else ""
        rule = f"arguments: {self._literal(notation.end)} | {self._literal(notation.start)} {stretches} rest"
        return [rule, self._until("rest", notation.end), "TEXT: /(?s:.+)/"]

    def _check_afterwards(self, function: Mapping[str, Any]) -> None:
        """For arguments that no mask holds to their schema."""
        self._arguments(function)  # it refuses a schema that is not valid
        schema = self._result.tool_schemas[function["name"]]
        if not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} and "properties" in schema:
            schema.setdefault("additionalProperties", False)
        self._result.exact = False

    def _json_arguments(self, function: Mapping[str, Any], number: int) -> str:
        schema = self._arguments(function) if function.get("strict") else {"type": "object"}
        self._parts[f"arguments{number}"] = _spaced(schema)
        return f"@arguments{number}"

    def _call(self, tools: ToolUse, spacing: StructuredOutputsParams) -> Part:
        """One call of any of the functions."""
        if tools.form.head:
            return self._headed_call(tools)
        calls = []
        for number, function in enumerate(tools.functions):
            # An $id of its own keeps the meaning of a schema's $refs.
            enforced = function.get("strict") or tools.choice != "auto"
            arguments = {"$id": f"urn:fp8spec:tool:{number}", "type": "object"}
            arguments |= self._arguments(function) if enforced else {}
            keys = {"name": {"const": function["name"]}, tools.form.arguments_key: arguments}
            calls.append({"type": "object", "properties": keys, "required": list(keys), "additionalProperties": False})
        return _spaced({"anyOf": calls}, spacing)

    def _arguments(self, function: Mapping[str, Any]) -> Schema:
        schema = {"type": "object"} | (function.get("parameters") or NO_ARGUMENTS)
        self._result.tool_schemas[function["name"]] = schema
        try:
            return self._enforceable(schema, closed=True)
        except ValueError as error:
            raise ValueError(f"in the tool {function['name']!r}, {error}") from error

    def _literal(self, text: str) -> str:
        inside = sorted((special for special in self._special if special in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, inside))})", text) if inside else [text]
        return " ".join(f"<[{self._special[p]}]>" if p in self._special else _string(p) for p in pieces if p)


def _spaced(schema: Schema, options: StructuredOutputsParams | None = None) -> Part:
    """The request's whitespace options come first, then the schema's own, then the default."""
    own = schema.get("x-guidance", {})
    if not isinstance(own, dict):
        raise ValueError("x-guidance must be an object")
    guidance = dict(own)
    if options and (options.disable_any_whitespace or options.whitespace_pattern == ""):
        space = " " if options.disable_any_whitespace else ""
        guidance.pop("whitespace_pattern", None)
        guidance |= {"whitespace_flexible": False, "item_separator": "," + space, "key_separator": ":" + space}
    elif options and options.whitespace_pattern:
        guidance["whitespace_pattern"] = _checked_rules(options.whitespace_pattern)
    elif "whitespace_flexible" not in own:
        guidance.setdefault("whitespace_pattern", WHITESPACE)
    # Keywords that llguidance does not know then give a warning, which has the finished JSON checked.
    guidance |= {"lenient": True, "coerce_one_of": False}
    return {"json_schema": schema | {"x-guidance": guidance}}


def _checked_rules(text: str) -> str:
    if len(text) > MAX_RULES_CHARS:
        raise ValueError(f"it is over {MAX_RULES_CHARS} characters")
    check_repeats(text)
    return text


def _first(text: str) -> Part:
    """llguidance's helpers return either Lark or a list of one grammar in JSON."""
    return json.loads(text)["grammars"][0] if text.startswith('{"grammars"') else {"lark_grammar": text}


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
