"""Any JSON schema works, and a reply that ends with `stop` is valid."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Any, Literal

import pydantic
import pytest
from pydantic import Field

from fp8spec import SamplingParams, StructuredOutputsParams
from fp8spec.errors import RequestError
from fp8spec.structured.compiler import Compiler
from fp8spec.structured.constraint import GrammarConstraint
from fp8spec.structured.patterns import without_lookarounds
from fp8spec.structured.tools import TOOL_FORMATS, ToolUse
from tests.helpers import tiny


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


@pytest.fixture(scope="module")
def judge(tokenizer):
    """Says what becomes of a text: `valid`, `masked`, or the error at its end."""
    compiler = Compiler(tokenizer, tokenizer.size, {tiny.EOS})

    def judge(text, schema=None, tools=None):
        compiled = compiler.submit(schema and StructuredOutputsParams(json=schema), tools).result()
        rule = GrammarConstraint(compiled, SamplingParams())
        taken = all(rule.advance(token) and not rule.failure() for token in tokenizer.encode(text))
        return str(rule.check(0) or "valid") if taken and rule.may_end else "masked"

    return judge


INT64 = Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]
FIELDS = [  # the type, a valid value, and one that is not, with what catches that
    (set[int], [1, 2], [1, 1], "uniqueItems"),
    (Annotated[set[Literal["a", "b", "c"]], Field(min_length=2)], ["c", "a"], ["a", "a"], "masked"),
    (set[Colour], ["red"], ["red", "red"], "masked"),
    (pydantic.IPvAnyAddress, "::1", "a", "masked"),
    (fractions.Fraction, "1/3", "", "masked"),
    (frozenset[str], ["a"], [1], "masked"),
    (tuple[int, str], [1, "a"], [1], "masked"),
    (dict[Colour, int], {"red": 1}, {"blue": 1}, "masked"),
    (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}, "masked"),
    (dict[Annotated[str, Field(max_length=2)], int], {"ab": 1}, {"abc": 1}, "maxLength"),
    (dict[Annotated[str, Field(pattern="^a")], int], {"ab": 1}, {"ab": "c"}, "masked"),
    (INT64, -(2**63), 2**63, "maximum"),
    (Annotated[int, Field(ge=0, le=2**64 - 1)], 2**64 - 1, -1, "masked"),
    (Annotated[float, Field(ge=-1e308, le=1e308, multiple_of=0.01)], 0.07, 0.075, "masked"),
    (Literal[2**60], 2**60, 1, "masked"),
    (decimal.Decimal, "1.50", None, "masked"),
    (Annotated[decimal.Decimal, Field(max_digits=4, decimal_places=2)], "12.34", [], "masked"),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "friend": {"kind": "dog"}}, {}, "masked"),
    *[(kind, "a", 1, "masked") for kind in (pathlib.Path, bytes, pydantic.SecretStr, pydantic.NewPath)],
    (pydantic.Base64Str, "YQ==", "YQ", "masked"),
    (pydantic.Json[int], "1", 1, "masked"),
    (pydantic.HttpUrl, "http://a.example/", "", "masked"),
    (pydantic.ByteSize, "1 MB", -1, "masked"),
    (pydantic.IPvAnyNetwork, "127.0.0.0/8", "a", "masked"),
    (ipaddress.IPv4Address, "127.0.0.1", "a", "masked"),
    (complex, "1+2j", [], "masked"),
    (uuid.UUID, str(uuid.UUID(int=1)), "a", "masked"),
    (pydantic.UUID4, str(uuid.UUID(int=1, version=4)), str(uuid.UUID(int=1)), "masked"),
    (datetime.datetime, "2026-01-01T00:00:00Z", "a", "masked"),
    (datetime.timedelta, "P1D", "a", "masked"),
    (list[Any], [{"a": None}], 1, "masked"),
]


@pytest.mark.parametrize("kind, good, bad, catcher", FIELDS, ids=lambda value: str(value)[:40])
def test_every_pydantic_type(judge, kind, good, bad, catcher):
    schema = pydantic.create_model("Holder", x=(kind, ...)).model_json_schema()
    assert judge(json.dumps({"x": good}), schema) == "valid"
    assert catcher in judge(json.dumps({"x": bad}), schema)
    functions = [{"name": "f", "parameters": schema}, {"name": "g", "parameters": Dog.model_json_schema()}]
    good_call, bad_call = (json.dumps([{"name": "f", "arguments": {"x": value}}]) for value in (good, bad))
    assert judge(good_call, tools=ToolUse(functions, "required")) == "valid"
    assert catcher in judge(bad_call, tools=ToolUse(functions, "required"))


@pytest.mark.parametrize(
    "schema, good, bad, catcher",
    [
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1.5, 1, "oneOf"),
        ({"type": "string", "pattern": r"^(?=.*\d)[a-z\d]+$"}, "a1", "aa", "pattern"),
        ({"type": "string", "pattern": r"^(?=.*\d)[a-z\d]+$"}, "a1", "A1", "masked"),
        ({"type": "string", "pattern": r"^(a)\1$"}, "aa", "ab", "pattern"),
        ({"not": {"type": "string"}}, 1, "a", "not"),
        ({"type": "array", "contains": {"const": 1}, "x-guidance": {"coerce_one_of": True}}, [1], [2], "contains"),
        ({"patternProperties": {"^a": {"type": "integer"}, "b": {"minimum": 2}}}, {"ab": 2}, {"ab": 1}, "minimum"),
        ({"properties": {"a": {}, "b": {}}, "minProperties": 2}, {"a": 1, "b": 1}, {"a": 1}, "minProperties"),
    ],
)
def test_what_a_mask_cannot_enforce_is_checked_at_the_end(judge, schema, good, bad, catcher):
    assert judge(json.dumps(good), schema) == "valid" and catcher in judge(json.dumps(bad), schema)


def test_a_check_that_would_never_end_is_cut_off(judge):
    schema = {"type": "string", "pattern": r"^(?!x)(a|aa|a{1,3})+\1b$"}
    assert "took too long" in judge(json.dumps("a" * 80 + "cb"), schema)


def test_lookarounds_are_found_outside_classes_and_escapes():
    assert without_lookarounds(r"^(?!(a|[)])\))[(?=]\(?=x\b(?<=y)\\b") == r"^[(?=]\(?=x\\b"


def test_a_tool_has_only_its_declared_keys_unless_it_allows_more(judge):
    def outcome(arguments, **schema):
        return judge(json.dumps(arguments), tools=ToolUse([{"name": "f", "parameters": schema}], "named"))

    city = {"city": {"type": "string"}}
    assert outcome({"city": "a"}, properties=city) == "valid"
    assert outcome({"city": "a", "more": 1}, properties=city) == outcome({"more": 1}) == "masked"
    assert outcome({"at": {"city": "a", "more": 1}}, properties={"at": {"properties": city}}) == "masked"
    assert outcome({"city": "a", "more": 1}, properties=city, additionalProperties=True) == "valid"
    assert outcome({"city": "a", "more": 1}, properties=city, required=["more"]) == "valid"
    assert outcome({"at": {"any": 1}}, properties={"at": {"type": "object", "properties": {}}}) == "valid"
    assert outcome({"city": "a", "more": 1}, allOf=[{"properties": city}, {"properties": {"more": {}}}]) == "valid"


def test_a_bad_schema_is_given_with_its_tool(judge):
    functions = [{"name": "f"}, {"name": "g", "parameters": {"properties": {"a": {"type": "colour"}}}}]
    with pytest.raises(RequestError, match="the tool 'g' is not a usable grammar"):
        judge("", tools=ToolUse(functions, "required"))


@pytest.mark.parametrize("name", ["granite", "hermes", "llama3_json", "mistral"])
def test_strict_tools_and_formats_under_automatic_choice(judge, name):
    form = TOOL_FORMATS[name]
    strict = {"name": "f", "strict": True, "parameters": {"properties": {"x": {"type": "integer"}}}}
    tools, single = (ToolUse([strict], "auto", form, parallel) for parallel in (True, False))
    good, bad, unknown = (form.write([call] * 2) for call in (("f", {"x": 1}), ("f", {"x": "a"}), ("g", {})))
    assert [judge(text, tools=tools) for text in ("It is <b>sunny</b>", good)] == ["valid"] * 2
    assert [judge(text, tools=tools) for text in (bad, unknown)] == ["masked"] * 2
    for marker in form.markers:
        marked = (marker + text.removeprefix(form.marker) for text in (good, bad))
        assert [judge(text, tools=tools) for text in marked] == ["valid", "masked"]
    if form.bare:
        assert [judge(text.removeprefix(form.marker), tools=tools) for text in (good, bad)] == ["valid", "masked"]
    loose = ToolUse([strict, {"name": "g", "parameters": {"properties": {"x": {"type": "float"}}}}], "auto", form)
    assert judge(form.write([("g", {"y": 1})]), tools=loose) == "valid"
    schema = {"type": "object", "properties": {"name": {"const": "Ada"}}, "required": ["name"]}
    assert [judge(text, schema, tools) for text in ('{"name": "Ada"}', good)] == ["valid"] * 2
    assert [judge(text, schema, single) for text in ("Sunny", '{"name": "Bo"}', bad, good)] == ["masked"] * 4
