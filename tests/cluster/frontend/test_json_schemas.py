"""The schemas that pydantic and zod generate, in a forced call of each kind of format."""

import datetime as dt
import enum
import ipaddress
import json
import random
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest

from outrider.cluster.frontend.structured_output.tool_calls import ToolCallConstraint
from outrider.configs.errors import RequestError
from tests.support.grammars import TAGS, Grammars
from tests.support.tool_calls import FORMATS, parsed_calls, written_call


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    name: str = ""


class Tree(pydantic.BaseModel):
    value: int
    children: list["Tree"] = []


Color = enum.Enum("Color", {"red": "red", "blue": "blue"})
UUID4 = "1b4e28ba-2fa1-41d2-883f-0016d3cca427"
# Each type, with a value that its grammar must allow.
PYDANTIC = {
    "Path": (Path, "/tmp/a b.txt"),
    "UUID": (uuid.UUID, UUID4),
    "UUID4": (pydantic.UUID4, UUID4),
    "set of enums": (set[Color], ["blue", "red"]),
    "frozenset of bools": (frozenset[bool], [False]),
    "tagged union": (Annotated[Cat | Dog, pydantic.Discriminator("kind")], {"kind": "dog"}),
    "union": (int | str | None, "3 apples"),
    "text or list": (str | list[int], [1, 2]),
    "optional enum": (Color | None, None),
    "datetime": (dt.datetime, "2024-02-29T12:00:00.5+01:00"),
    "date": (dt.date, "2000-02-29"),
    "time": (dt.time, "23:59:00Z"),
    "timedelta": (dt.timedelta, "P1DT2H"),
    "Decimal": (Decimal, 1.5),
    "bytes": (bytes, "abc"),
    "SecretStr": (pydantic.SecretStr, ""),
    "HttpUrl": (pydantic.HttpUrl, "https://example.com:80/a?b=c#d"),
    "IPv4Address": (ipaddress.IPv4Address, "10.0.0.255"),
    "IPvAnyAddress": (pydantic.IPvAnyAddress, "fe80::1"),
    "Base64Bytes": (pydantic.Base64Bytes, "YQ=="),
    "constr": (pydantic.constr(min_length=2, max_length=4, pattern="^[a-c ]+$"), " ab "),
    "confloat": (pydantic.confloat(gt=0, le=1), 0.25),
    "conint": (pydantic.conint(ge=1, multiple_of=3), 12),
    "conlist": (pydantic.conlist(str, min_length=2, max_length=3), ["a", ""]),
    "tuple": (tuple[int, str], [1, "a"]),
    "dict": (dict[str, int], {"a b": 1, "c": 2}),
    "dict by enum": (dict[Color, int], {"blue": 1}),
    "dict by UUID": (dict[uuid.UUID, bool], {UUID4: True}),
    "recursive": (Tree, {"value": 1, "children": [{"value": 2}]}),
    "Any": (Any, {"a": [None, "b"]}),
}
# pydantic asks more of these than their schemas say.
ONLY_BY_SCHEMA = ("Decimal", "HttpUrl", "timedelta")

STRING, NUMBER = {"type": "string"}, {"type": "number"}


def record(names, **more):
    return {
        "type": "object",
        "propertyNames": STRING | names,
        "additionalProperties": NUMBER,
    } | more


def closed(**properties):
    fields = {"properties": properties, "required": list(properties)}
    return {"type": "object", **fields, "additionalProperties": False}


OTHERS = {
    "record": (record({}), {"a": 1}),
    "record by enum": (record({"enum": ["a", "b"]}, required=["a", "b"]), {"a": 1, "b": 2}),
    "record by pattern": (record({"pattern": "^[a-c]+$"}), {"ab": 1}),
    "record by length": (record({"minLength": 2}, minProperties=1), {"ab": 1}),
    "startsWith": (STRING | {"format": "starts_with", "pattern": r"^a\..*"}, "a.b"),
    "two patterns": (
        STRING | {"format": "x", "allOf": [{"pattern": "^a"}, {"pattern": "@$"}]},
        "a@",
    ),
    "alternative patterns": (STRING | {"pattern": r"^$|^[a|$]\d|@$"}, "|1x"),
    "nullable pattern": ({"anyOf": [STRING | {"pattern": "^n+$"}, {"type": "null"}]}, None),
    "base64": (STRING | {"contentEncoding": "base64", "maxLength": 4}, "YQ=="),
    "email": (STRING | {"format": "email"}, "a.b+c@example.com"),
    "safe integer": ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, -5),
    "int64": ({"type": "integer", "format": "int64", "minimum": -(2**63)}, 2**62),
    "float32": (NUMBER | {"minimum": -3.4e38, "maximum": 3.4e38}, 1.5),
    "float64": (NUMBER | {"maximum": 1.7976931348623157e308}, 0.001),
    "never": ({"type": "array", "items": {"not": {}}}, []),
    "not null": ({"type": ["integer", "null"], "not": {"type": "null"}}, 1),
    "literals": ({"enum": ["a", 1, None, [2]]}, [2]),
    "discriminatedUnion": (
        {"oneOf": [closed(t={"const": t}, y=NUMBER) for t in "ab"]},
        {"t": "b", "y": 1},
    ),
    "intersection": (
        {"allOf": [closed(a=STRING), {"properties": {"a": {"maxLength": 1}}}]},
        {"a": "z"},
    ),
    "tuple with a rest": ({"type": "array", "prefixItems": [STRING], "items": NUMBER}, ["a", 1, 2]),
    "a reused type": (
        closed(a=NUMBER, b={"$ref": "#/properties/x/properties/a"}),
        {"a": 1, "b": 2},
    ),
    "the root again": ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, {"x": None}),
    "dependentRequired": (
        closed(a=NUMBER, b=NUMBER) | {"required": [], "dependentRequired": {"a": ["b"]}},
        {"b": 1},
    ),
}
ENDINGS = ('"', "}", "]", "@", ".", ":", '<|"|>', "\n</parameter>", "</parameter>", "</arg_value>")
QUICK = ("hermes", "qwen3_coder", "gemma4")


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    return Grammars(tmp_path_factory.mktemp("schemas"), TAGS)


def forced(fmt, schema, is_strict=True):
    return ToolCallConstraint(fmt, {"f": schema}, True, False, frozenset("f" * is_strict))


def sampled_arguments(grammars, fmt, schema, count, is_strict=True):
    matcher, rng = grammars.matcher(forced(fmt, schema, is_strict)), random.Random(0)
    for _ in range(count):
        ((_, arguments),) = parsed_calls(fmt, {"f": schema}, grammars.sample(matcher, rng, ENDINGS))
        yield arguments


def check_field(grammars, fmt, field, count):
    model, (definition, example) = None, (PYDANTIC | OTHERS)[field]
    schema = closed(x=definition)
    if field in PYDANTIC:
        model = pydantic.create_model("Arguments", x=(definition, ...))
        schema = model.model_json_schema() | {"additionalProperties": False}
    call = written_call(fmt, "f", x=example)
    assert grammars.allows(grammars.matcher(forced(fmt, schema)), call)
    assert parsed_calls(fmt, {"f": schema}, call) == [("f", {"x": example})]
    for arguments in sampled_arguments(grammars, fmt, schema, count):
        jsonschema.Draft202012Validator(schema).validate(arguments)
        if model and field not in ONLY_BY_SCHEMA:
            model.model_validate_json(json.dumps(arguments))


@pytest.mark.parametrize("field", PYDANTIC | OTHERS)
def test_a_field_is_enforced_in_full(grammars, field):
    for name in QUICK:
        check_field(grammars, FORMATS[name], field, count=2)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("field", PYDANTIC | OTHERS)
def test_a_field_is_enforced_in_full_in_every_format(grammars, field, name):
    check_field(grammars, FORMATS[name], field, count=5)


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize(
    ("keyword", "value", "rest"),
    [
        ("uniqueItems", True, {"type": "array", "items": NUMBER, "minItems": 1}),
        ("contains", NUMBER, {"type": "array", "maxItems": 0}),
        ("pattern", "^(?!a)", STRING | {"maxLength": 3}),
        ("format", "regex", STRING | {"maxLength": 3}),
        ("not", {"const": 1}, {"type": "integer", "maximum": 5}),
        ("oneOf", [{"minimum": 1}, {"maximum": 3}], {"type": "integer"}),
        ("$ref", "other.json", {"type": "boolean"}),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_strict(grammars, name, keyword, value, rest):
    fmt, other = FORMATS[name], {"a": STRING | {"pattern": "^b$"}}
    schema = closed(**other, x=rest | {keyword: value})
    with pytest.raises(RequestError, match=f"tool f .*{keyword[1:]}.* at /properties/x"):
        grammars.grammar(forced(fmt, schema))
    (note,) = grammars.grammar(forced(fmt, schema, is_strict=False)).not_enforced
    assert note.startswith(f"tool f: {keyword}")
    for arguments in sampled_arguments(grammars, fmt, schema, 2, is_strict=False):
        jsonschema.validate(arguments, closed(**other, x=rest))


def test_the_answers_schema_is_strict_by_its_own_flag(grammars):
    schema = pydantic.TypeAdapter(set[int]).json_schema()
    notes = grammars.grammar(json_schema=json.dumps(schema)).not_enforced
    assert notes == ("json_schema: uniqueItems at the top",)
    with pytest.raises(RequestError, match=r"json_schema is strict.*uniqueItems"):
        grammars.grammar(json_schema=schema, is_strict=True)


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [
        (closed(x={"type": ["string", "integer"], "minimum": 5}), "minimum"),
        (closed(x=STRING | {"pattern": "(^a|b)c"}), "pattern"),
        (closed(x=NUMBER, y=NUMBER) | {"required": [], "maxProperties": 1}, "maxProperties"),
    ],
)
def test_what_only_raw_text_cannot_enforce(grammars, schema, keyword):
    assert not grammars.grammar(forced(FORMATS["hermes"], schema)).not_enforced
    with pytest.raises(RequestError, match=keyword):
        grammars.grammar(forced(FORMATS["qwen3_coder"], schema))


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize("model", [Tree, Annotated[Cat | Dog, pydantic.Discriminator("kind")]])
def test_a_reference_or_a_union_at_the_top(grammars, name, model):
    adapter = pydantic.TypeAdapter(model)
    for arguments in sampled_arguments(grammars, FORMATS[name], adapter.json_schema(), 3):
        adapter.validate_python(arguments)


@pytest.mark.parametrize(
    ("schema", "allowed", "refused"),
    [
        ({"items": [STRING], "additionalItems": False}, '["a"]', '["a",1]'),
        (NUMBER | {"minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"properties": {"a": NUMBER | {"required": True}}}, '{"a":1}', '{"a":""}'),
        ({"properties": {"a": {}}, "unevaluatedProperties": False}, '{"a":1}', '{"b":1}'),
        (
            {"$ref": "#n", "$defs": {"a": NUMBER | {"$anchor": "n"}, "b": {"if": {}, "then": {}}}},
            "1",
            "[]",
        ),
        (
            {"properties": {"not": NUMBER, "format": {"const": {"not": 1}}}},
            '{"not":1}',
            '{"not":[]}',
        ),
    ],
)
def test_other_drafts_and_names_that_are_keywords(grammars, schema, allowed, refused):
    matcher = grammars.matcher(json_schema=schema, is_strict=True)
    assert [grammars.allows(matcher, text) for text in (allowed, refused)] == [True, False]


@pytest.mark.parametrize("name", QUICK)
@pytest.mark.parametrize(
    "field", [{"$ref": "#/$defs/Lost"}, NUMBER | {"minimum": 2, "maximum": 1}, {"type": "nothing"}]
)
def test_a_schema_that_is_wrong_is_refused_even_without_strict(grammars, name, field):
    with pytest.raises(RequestError, match="tools"):
        grammars.grammar(forced(FORMATS[name], closed(x=field), is_strict=False))


LONG = STRING | {"maxLength": 100_000}


@pytest.mark.parametrize(
    ("field", "text"), [(LONG, "a</parameter"), ({"anyOf": [LONG, closed()]}, " ")]
)
def test_a_long_raw_string_has_a_mask_just_before_what_it_cannot_hold(grammars, field, text):
    fmt = FORMATS["qwen3_coder"]
    call = written_call(fmt, "f", x=f"{text} is no tag")
    assert grammars.allows(grammars.matcher(forced(fmt, closed(x=field))), call)
