"""Each family's calls and reasoning: parsed alike however the text is cut, and held to grammars."""

import json
import random
import re
from dataclasses import replace
from itertools import pairwise
from typing import get_args

import pytest

from fp8spec.request import Request, SamplingParams, StructuredOutputsParams, Update
from fp8spec.server.options import ReasoningParserName, ToolParserName
from fp8spec.structured.bare_values import typed
from fp8spec.structured.compiler import Compiler
from fp8spec.structured.constraint import GrammarConstraint
from fp8spec.structured.reasoning import FINAL, GEMMA, HARMONY, REASONING_PARSERS, Thought, reasoning_after
from fp8spec.structured.reply import ReplyParser
from fp8spec.structured.tool_parser import Arguments, CallEnd
from fp8spec.structured.tools import TOOL_FORMATS, ToolUse
from fp8spec.text.detokenizer import Detokenizer
from tests.helpers import tiny
from tests.helpers.replies import CALLS, FAMILIES, FUNCTIONS, TAG, with_special_tags

IN_CONTENT = [name for name in FAMILIES if name != "openai"]


def reasoning_of(name):
    form, reasoning = TOOL_FORMATS[name], REASONING_PARSERS[FAMILIES[name].reasoning_parser]
    return replace(reasoning, call=form.marker) if form.ends_reasoning else reasoning


def parse(name, text, cuts=(), hidden=()):
    """The blocks, in order, as a whole reply has them."""
    parser = ReplyParser(reasoning_of(name), ToolUse(FUNCTIONS, "auto", TOOL_FORMATS[name]), hidden=hidden)
    parts, blocks, streamed = [text[a:b] for a, b in pairwise([0, *cuts, len(text)])], [], ""
    for piece in (piece for i, part in enumerate(parts, 1) for piece in parser.feed(part, i == len(parts))):
        if isinstance(piece, Arguments):
            streamed += piece.text
        elif isinstance(piece, CallEnd):
            assert piece.arguments == streamed
            streamed, piece = "", piece.broken or (piece.name, json.loads(piece.arguments))
        if isinstance(piece, str | Thought) and blocks and type(blocks[-1]) is type(piece):
            blocks[-1] = blocks[-1] + piece if isinstance(piece, str) else Thought(blocks[-1].text + piece.text)
        elif isinstance(piece, str | Thought | tuple):
            blocks.append(piece)
    return blocks


def test_the_flags_name_every_parser():
    assert set(get_args(ToolParserName)) == {*TOOL_FORMATS, "none"}
    assert set(get_args(ReasoningParserName)) == {*REASONING_PARSERS, "none"}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_written_example(name):
    text = FAMILIES[name].reply
    for cuts in ((), range(len(text))):
        assert parse(name, text, cuts) == [Thought("hm"), "Looking.", *CALLS]


@pytest.mark.parametrize("name", IN_CONTENT)
def test_calls_are_written_as_the_model_does_and_read_back(name):
    form = TOOL_FORMATS[name]
    assert form.write(CALLS) == FAMILIES[name].calls
    city = '\n <b>"Zürich" 🦙 \\n {a: None}</parameter> </arg_value> </function> </tool_call> <tool_call|>.\n'
    call = "weather", {"city": city, "at": {"x y": [1.5, None, True, "a"]}}
    assert parse(name, form.write([call])) == [call]


@pytest.mark.parametrize("name", FAMILIES)
def test_damaged_replies_parse_alike_in_any_grouping(name):
    rng, with_calls = random.Random(name), 0
    words = re.findall(r"<[^<>]*>|\w+|.", FAMILIES[name].reply, re.DOTALL)
    for _ in range(300):
        chosen = list(words)
        for _ in range(rng.randrange(4)):
            at, other = rng.randrange(len(chosen)), rng.randrange(len(words))
            chosen[at : at + rng.randrange(3)] = words[other : other + rng.randrange(6)]
        text = "".join(chosen)
        text, hidden = text[: rng.choice([None, rng.randrange(len(text))])], rng.choice([(), TAG.findall(text)])
        whole = parse(name, text, hidden=hidden)
        for cuts in (sorted(rng.choices(range(len(text) + 1), k=8)), range(len(text))):
            assert parse(name, text, cuts, hidden) == whole, (text, cuts)
        with_calls += any(isinstance(block, tuple) for block in whole)
    assert 50 < with_calls < 290


@pytest.mark.parametrize("name", IN_CONTENT)
def test_a_call_that_is_cut_off_stays_text(name):
    calls = FAMILIES[name].calls
    for end in range(calls.index("days")):
        assert parse(name, "So." + calls[:end]) == ["So." + calls[:end]]
    text = calls[: calls.index("days")]
    assert parse(name, text, hidden=TAG.findall(calls)) == [TAG.sub("", text)]


@pytest.mark.parametrize("name", ["qwen3_coder", "gemma4", "kimi_k2"])
def test_a_call_ends_the_reasoning(name, tokenizer):
    family, reasoning = FAMILIES[name], reasoning_of(name)
    text = family.thought.removesuffix(reasoning.end) + family.calls
    assert parse(name, text) == [Thought("hm"), *CALLS]
    assert generated(tokenizer, text, ["hm", "1234"], reasoning, TOOL_FORMATS[name].calls_begin) == text


def test_qwen_may_leave_a_value_open():
    assert parse("qwen3_coder", FAMILIES["qwen3_coder"].calls.replace("</parameter>\n", "")) == CALLS


@pytest.mark.parametrize(
    "schema, text, value",
    [
        *[({"type": "string"}, text, text) for text in ("12", "null", '"a"', "[1]", " true")],
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"$ref": "#/$defs/code"}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        *[({"type": "number"}, text, text) for text in ("NaN", "1e999", "many")],
        ({"$ref": "#/properties/a", "type": {}, "anyOf": 1}, "[1]", [1]),
    ],
)
def test_the_schema_types_a_bare_value(schema, text, value):
    found = typed(text, "a", {"properties": {"a": schema}, "$defs": {"code": {"enum": ["12", "13"]}}})
    assert (found, type(found)) == (value, type(value))


def test_harmony_gives_out_no_header():
    thought = FAMILIES["openai"].thought
    for cut_off in ("", " to", " to=functions.no", "<|channel|>fin", "<|channel|>commentary <|constrain|>js", FINAL):
        assert parse("openai", thought + cut_off) == [Thought("hm")]
    assert parse("openai", "No header.") == ["No header."]
    assert parse("openai", "<|channel|>final Hi<|return|>") == [" Hi"]
    assert parse("openai", "<|channel|>analysis to=python<|message|>1+1<|call|>") == [Thought("1+1")]
    assert parse("openai", ' to=functions.now<|channel|>commentary<|message|>{"a') == ['{"a']
    assert parse("openai", f"{FINAL}a<|end|><|start|>assistant{thought}{FINAL}b") == ["a", Thought("hm"), "b"]


def test_the_prompt_says_where_a_reply_begins():
    assert reasoning_after("model\n<|channel>thought\n<channel|>", form=GEMMA) is None
    assert reasoning_after("model\n<|channel>thought\n", form=GEMMA).start is None
    assert reasoning_after("<|start|>user<|message|>a<|end|><|start|>assistant", form=HARMONY) == HARMONY
    continued = reasoning_after(f"<|start|>assistant{FINAL}I want", "I want", HARMONY)
    assert ReplyParser(continued, None).feed(" to", last=False) == [" to"]


def generated(tokenizer, text, stop, reasoning, calls_begin=None):
    request = Request("", [1], SamplingParams(stop=stop), reasoning=reasoning, calls_begin=calls_begin)
    detokenizer, update = Detokenizer(request, tokenizer, {tiny.EOS}, 10**4), Update("")
    for token in [*tokenizer.encode(text), tiny.EOS]:
        if not update.finish_reason:
            detokenizer.push(token, update)
    return update.text


@pytest.fixture(scope="module")
def tagged(target, tmp_path_factory):
    return with_special_tags(target, tmp_path_factory.mktemp("tagged"))


def test_stop_strings_apply_only_to_harmonys_text(tagged):
    family = FAMILIES["openai"]
    assert generated(tagged, family.reply, ["hm", "assistant", "1234", ".."], HARMONY) == family.reply
    assert generated(tagged, family.thought + FINAL + "Oh hm", ["hm"], HARMONY) == family.thought + FINAL + "Oh "


@pytest.fixture(scope="module", params=["tokenizer", "tagged"])
def judge(request):
    """Says what becomes of a reply: `valid`, `masked`, or the error at its end."""
    tokenizer = request.getfixturevalue(request.param)
    compiler = Compiler(tokenizer, tokenizer.size, {tiny.EOS})

    def judge(name, text, tools=None, schema=None):
        output = schema and StructuredOutputsParams(json=schema)
        rule = GrammarConstraint(compiler.submit(output, tools, reasoning_of(name)).result(), SamplingParams())
        taken = all(rule.advance(token) and not rule.failure() for token in tokenizer.encode(text))
        return str(rule.check(0) or "valid") if taken and rule.may_end else "masked"

    return judge


@pytest.mark.parametrize("name", FAMILIES)
def test_grammars_hold_for_each_format(judge, name):
    family, form = FAMILIES[name], TOOL_FORMATS[name]
    calls = family.calls.partition("<|call|>")[0]
    final = family.thought + (FINAL if form.channels else "")
    strict = ToolUse([FUNCTIONS[0] | {"strict": True}, FUNCTIONS[1]], "auto", form)
    assert judge(name, family.thought + family.text + calls, strict) == "valid"
    assert judge(name, final + "It is <b>sunny</b>", strict) == "valid"
    for old, new, word in (("2", "true", "integer"), ("days", "weeks", "weeks")):
        wrong = re.sub(rf"\b{old}\b", new, calls)
        assert (word if form.notation else "masked") in judge(name, family.thought + wrong, strict)
    if form.notation:
        assert "does not parse" in judge(name, family.thought + calls.replace("city", "<"), strict)

    allowed = ToolUse(FUNCTIONS, "auto", form, restricted=True)
    assert judge(name, family.thought + calls, allowed) == "valid"
    assert judge(name, family.thought + calls.replace("weather", "weathers"), allowed) == "masked"
    if form.ends_reasoning:  # or a call would escape the grammar
        unclosed = family.thought.removesuffix(reasoning_of(name).end)
        assert judge(name, unclosed + calls.replace("weather", "g") + reasoning_of(name).end, allowed) == "masked"

    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    for tools in (None, strict):
        assert [judge(name, final + text, tools, schema) for text in ('{"a": 1}', "Sunny")] == ["valid", "masked"]
    assert judge(name, family.thought + calls, strict, schema) == "valid"

    required, named = ToolUse(FUNCTIONS, "required"), ToolUse(FUNCTIONS[:1], "named")
    assert [judge(name, final + text, required) for text in (required.form.write(CALLS), "No")] == ["valid", "masked"]
    assert [judge(name, final + text, named) for text in ('{"days": 1}', '{"days": "a"}')] == ["valid", "masked"]
