"""Reasoning and tool calls: the right answer, and the same one however the text is cut."""

import json
import random
from itertools import pairwise

import pytest

from fp8spec.structured.reasoning import IS_REASONING, MAY_REASON, ReasoningParser, reasoning_after
from fp8spec.structured.tool_parser import Arguments, CallEnd, CallStart, ToolParser
from fp8spec.structured.tools import JSON_LIST, TOOL_FORMATS
from fp8spec.text.tokenizer import Tokenizer
from tests.helpers.serving import HELLO, streamed_calls

FORMATS = {name: TOOL_FORMATS[name] for name in ("granite", "hermes", "llama3_json", "mistral")}
FORMATS["required"] = JSON_LIST
A, B = {"city": 'Zürich 🦙 }</tool_call>"'}, {"at": {"x": [1, 2]}}
CALLS = [("weather", A), ("move", B)]


def call(name, arguments, key="arguments"):
    return json.dumps({"name": name, key: arguments})


TWO_CALLS = [
    *[
        ("granite", f"{marker}[{', '.join(call(*c) for c in CALLS)}]")
        for marker in ("<|tool_call|>", "<tool_call>", "")
    ],
    ("hermes", "\n".join(f"<tool_call>\n{call(*c)}\n</tool_call>" for c in CALLS)),
    ("llama3_json", "; ".join(call(*c, "parameters") for c in CALLS)),
    ("llama3_json", "<|python_tag|>" + ";".join(call(*c, "parameters") for c in CALLS)),
    ("mistral", f"[TOOL_CALLS] [{', '.join(call(*c) for c in CALLS)}]"),
    ("mistral", "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(arguments)}" for name, arguments in CALLS)),
    ("required", f"[{', '.join(call(*c) for c in CALLS)}]"),
]


def parse(form, text, cuts=(), thinking=MAY_REASON):
    thoughts, tools = ReasoningParser(thinking), ToolParser(FORMATS[form], {"weather", "move", "f", "g"})
    reasoning, content, calls, begun = "", "", [], None
    pieces = [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]
    for i, piece in enumerate(pieces, 1):
        thought, rest = thoughts.feed(piece, i == len(pieces))
        reasoning += thought
        for found in tools.feed(rest, i == len(pieces)):
            assert (begun is None) == isinstance(found, str | CallStart)
            if isinstance(found, str):
                content += found
            elif isinstance(found, CallStart):
                begun, arguments = found.name, ""
            elif isinstance(found, Arguments):
                arguments += found.text
            else:
                assert (found.name, found.arguments) == (begun, arguments)
                begun, content = None, content + found.broken
                calls += [] if found.broken else [(found.name, json.loads(arguments))]
    assert begun is None
    return reasoning, content, calls


@pytest.mark.parametrize("form, text", TWO_CALLS)
def test_reasoning_then_two_calls_cut_anywhere(form, text):
    text = "<think>a < b</think>\n\n" + text
    for cuts in [(), range(len(text)), *([i] for i in range(len(text) + 1))]:
        assert parse(form, text, cuts) == ("a < b", "", CALLS)


@pytest.mark.parametrize(
    "form, text",
    [
        ("hermes", " a <tool b"),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a"'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": ' + "[" * 5000 + "}"),
        ("llama3_json", '{"name": "Ada", "age": 36}'),
        ("granite", '[{"name": "Ada"}]'),
        ("granite", "[1] says so"),
        ("llama3_json", '{"name": "Ada"}'),
        ("llama3_json", '{"name": "Ada", "parameters": {"age": 36}}'),
        ("llama3_json", "like " + call("f", {})),
        ("mistral", "[TOOL_CALLS] [1]"),
        ("mistral", "  "),
    ],
    ids=lambda value: value[:40],
)
def test_what_is_no_call_stays_content(form, text):
    assert parse(form, text) == parse(form, text, range(min(len(text), 99))) == ("", text, [])


@pytest.mark.parametrize("form", FORMATS)
def test_calls_are_read_as_they_are_written(form):
    assert parse(form, FORMATS[form].write(CALLS)) == ("", "", CALLS)


@pytest.mark.parametrize(
    "broken",
    [
        '{"name": "f", "arguments": {"a": }}',
        '{"name": "f", "arguments": {"a": 1',
        '{"name": "f", "arguments": {"a": True}}',
        '{"arguments": {}}',
        '{"name": "f',
        "{",
    ],
)
def test_a_malformed_call_does_not_hide_the_next(broken):
    bad = f"<tool_call>{broken}</tool_call>"
    text = bad + f"<tool_call>{call(*CALLS[1])}</tool_call>"
    assert parse("hermes", text) == parse("hermes", text, range(len(text))) == ("", bad, CALLS[1:])


@pytest.mark.parametrize("rest", ["", ', "arguments": null', ', "arguments": ""'])
def test_a_call_may_have_no_arguments(rest):
    assert parse("hermes", f'<tool_call>{{"name": "f"{rest}}}</tool_call>') == ("", "", [("f", {})])
    assert parse("llama3_json", f'{{"name": "f"{rest}}}') == ("", "", [("f", {})])


@pytest.mark.parametrize("form", FORMATS)
def test_arguments_are_given_out_as_they_come(form):
    text, parser = FORMATS[form].write(CALLS[1:]), ToolParser(FORMATS[form], {"move"})
    pieces = [piece for character in text for piece in parser.feed(character, False)]
    arguments = json.dumps(B)
    assert pieces == [CallStart("move"), *map(Arguments, arguments), CallEnd("move", arguments)]


@pytest.mark.parametrize(
    "written",
    [
        '{"arguments": {"a": 1}, "name": "f"}',
        '{"name": "f", "arguments": "{\\"a\\": 1}"}',
        '{"name": "f", "arguments": {"a": 1}, "id": "}"}',
        '{"name": "f", "arguments": {"a": 1}',
    ],
)
def test_rarer_forms_of_a_call(written):
    text = f"<tool_call>{written}</tool_call>"
    assert parse("hermes", text) == parse("hermes", text, range(len(text))) == ("", "", [("f", {"a": 1})])


def test_a_raw_line_break_in_an_argument_is_mended():
    text = '<tool_call>{"name": "f", "arguments": {"a": "x\n\ty"}}</tool_call>'
    assert parse("hermes", text) == parse("hermes", text, range(len(text))) == ("", "", [("f", {"a": "x\n\ty"})])


def test_nothing_of_a_broken_call_is_content():
    text = '<tool_call>{"name": "f", "arguments": {"a": True}}\n</tool_call>'
    pieces = [CallStart("f"), Arguments('{"a": True}'), CallEnd("f", '{"a": True}', text), " So."]
    assert ToolParser(FORMATS["hermes"], {"f"}).feed(text + " So.", True) == pieces


def test_text_around_calls_is_kept():
    one, two = (f"<tool_call>{call(*c)}</tool_call>" for c in CALLS)
    assert parse("hermes", f"First {one} then {two} done") == ("", "First  then  done", CALLS)


def test_content_is_not_held_longer_than_needed():
    assert ToolParser(FORMATS["hermes"], ()).feed("a <b <tool", False) == ["a <b "]
    assert ReasoningParser(MAY_REASON).feed("<think>a</th", False) == ("a", "")


def test_the_template_can_open_or_close_the_reasoning():
    assert parse("hermes", "a</think>b", thinking=reasoning_after("assistant\n<think>\n")) == ("a", "b", [])
    assert parse("hermes", "<think>b", thinking=reasoning_after("<think>\n\n</think>\n\n")) == ("", "<think>b", [])
    assert parse("hermes", "<think>cut </thi") == ("cut </thi", "", [])


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMATS)
def test_any_text_parses_alike_in_any_grouping(form):
    rng = random.Random(form)
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "[ARGS]", "<to"]
    words += ['{"name": "f", "arguments": {', "\\"] * 2
    words += [*'{}[],; \n"af', "{}", *[call("f", A), call("g", {}), FORMATS[form].marker] * 4]
    with_calls = 0
    for _ in range(3000):
        text = "".join(rng.choices(words, k=rng.randrange(9)))
        thinking = rng.choice([IS_REASONING, MAY_REASON, None])
        whole = parse(form, text, thinking=thinking)
        for cuts in (sorted(rng.choices(range(len(text) + 1), k=rng.randrange(1, 12))), range(min(len(text), 30))):
            assert parse(form, text, cuts, thinking) == whole, (text, cuts, thinking)
        if not whole[2] and thinking is None:
            assert whole[1].lstrip() == text.lstrip()  # a blank before what starts as a call is dropped
        with_calls += bool(whole[2])
    assert with_calls > 100


TOOLS = [{"type": "function", "function": {"name": name}} for name, _ in CALLS]


@pytest.mark.slow
@pytest.mark.parametrize("form, text", TWO_CALLS[:7])
def test_calls_over_http(scripted, target, tmp_path, form, text):
    hf = Tokenizer(target).hf
    hf.add_tokens([FORMATS[form].marker], special_tokens=True)  # which the text would normally skip
    hf.chat_template = "{{ tools | tojson }}" + hf.chat_template
    hf.save_pretrained(tmp_path)
    options = {"enable_auto_tool_choice": True, "tool_call_parser": form, "reasoning_parser": "qwen3"}
    client = scripted(Tokenizer(tmp_path), max_stream_delay=0, **options)
    client.engine.script = "<think>hm</think>" + text
    for client.engine.group in (1, 7, 999):
        whole = client.chat(tools=TOOLS)["choices"][0]
        functions = [c["function"] for c in whole["message"]["tool_calls"]]
        assert [(f["name"], json.loads(f["arguments"])) for f in functions] == CALLS
        assert (whole["message"]["reasoning"], whole["message"]["content"]) == ("hm", None)
        parts = [c["choices"][0] for c in client.chunks("/v1/chat/completions", messages=HELLO, tools=TOOLS)]
        assert streamed_calls(parts) == functions
        assert "".join(part["delta"].get("reasoning", "") for part in parts) == "hm"
        assert parts[-1]["finish_reason"] == whole["finish_reason"] == "tool_calls"
    one = client.chat(tools=TOOLS, parallel_tool_calls=False, include_reasoning=False)["choices"][0]["message"]
    assert len(one["tool_calls"]) == 1 and one["reasoning"] is None
    assert client.chat(tools=TOOLS, tool_choice="none")["choices"][0]["message"]["tool_calls"] == []


def test_auto_tool_choice_needs_its_flags(scripted):
    error = scripted().refusal("/v1/chat/completions", messages=HELLO, tools=TOOLS)
    assert "--enable-auto-tool-choice" in error["message"]


def test_a_character_split_over_tokens(scripted):
    client = scripted(max_stream_delay=0)
    client.engine.script = "🦙"
    for client.engine.group in (1, 2, 3, 4):
        for max_tokens, text in ((4, "🦙"), (2, "\ufffd")):
            body = {"messages": HELLO, "max_tokens": max_tokens, "logprobs": True}
            parts = [c["choices"][0] for c in client.chunks("/v1/chat/completions", **body)[1:]]
            assert "".join(part["delta"]["content"] for part in parts) == text
            assert client.chat(**body)["choices"][0]["message"]["content"] == text
            data = bytes(b for part in parts for entry in part["logprobs"]["content"] for b in entry["bytes"])
            assert data == "🦙".encode()[:max_tokens]
