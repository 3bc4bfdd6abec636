"""Grammars for tools and reasoning, followed by a model that writes whatever they allow."""

import random

import jsonschema
import pytest
import transformers

from outrider.cluster.frontend.structured_output.grammar import (
    any_of,
)
from outrider.cluster.frontend.structured_output.tool_calls import ToolCallConstraint
from outrider.configs.errors import RequestError
from outrider.configs.text.llguidance import load_ll_tokenizer
from outrider.configs.text.reasoning_formats import REASONING_FORMATS
from outrider.configs.text.tool_formats import HARMONY, HERMES, LLAMA3
from tests.support import tiny
from tests.support.grammars import TAGS, Grammars
from tests.support.tool_calls import FORMATS, parsed_calls, written_call

DIGIT = {"properties": {"n": {"enum": [1, 2]}}, "required": ["n"], "additionalProperties": False}
SCHEMAS = {"f": DIGIT | {"type": "object"}, "f2": {"type": "object", "additionalProperties": False}}


@pytest.fixture(scope="module", params=["tags as tokens", "tags as text"])
def grammars(request, tmp_path_factory):
    return Grammars(tmp_path_factory.mktemp("grammars"), TAGS * ("tokens" in request.param))


@pytest.mark.parametrize("allows_parallel", [False, True])
@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_whatever_a_required_call_allows_is_parsed_as_calls(grammars, fmt, allows_parallel):
    matcher = grammars.matcher(ToolCallConstraint(fmt, SCHEMAS, True, allows_parallel))
    rng, counts = random.Random(0), set()
    for _ in range(20):
        calls = parsed_calls(fmt, SCHEMAS, grammars.sample(matcher, rng))
        for name, arguments in calls:
            jsonschema.validate(arguments, SCHEMAS[name])
        counts.add(len(calls))
    assert min(counts) == 1
    assert (max(counts) > 1) == (allows_parallel and fmt is not HARMONY)


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_strict_tools_leave_text_free(grammars, fmt):
    def call(n):
        return written_call(fmt, "f", n=n)

    if fmt is HARMONY and not grammars.tokenizer.added_token(fmt.start):
        pytest.skip("harmony's tags are always tokens")
    tools = ToolCallConstraint(fmt, SCHEMAS, False, True)
    matcher, lead = grammars.matcher(tools), "" if fmt in (LLAMA3, HARMONY) else "I will <look>.\n"
    assert grammars.allows(matcher, "1 < 2, so {no} call.")
    assert grammars.allows(matcher, call(1))
    assert grammars.allows(matcher, lead + call(1))
    assert not grammars.allows(matcher, lead + call(3))

    matcher = grammars.matcher(tools, json_schema={"type": "array"})
    verdicts = [grammars.allows(matcher, text) for text in ("[1]", call(2), "Hello")]
    assert verdicts == [True, True, False]


def test_a_grammar_starts_after_the_reasoning(grammars):
    texts = ["yes", "<think>{</think>yes", "{</think>yes", "<think>yes", "<think></think>no"]
    for reasoning, expected in [
        ("off", [True, False, False, False, False]),
        ("possible", [True, True, False, False, False]),
        ("open", [False, True, True, False, False]),
    ]:
        matcher = grammars.matcher(reasoning=reasoning, regex="yes")
        assert [grammars.allows(matcher, text) for text in texts] == expected


def test_choices_are_taken_literally(grammars):
    matcher = grammars.matcher(ebnf=any_of(["a ::= 🦄", 'b"\n']))
    verdicts = [grammars.allows(matcher, text) for text in ("a ::= 🦄", 'b"\n', "a")]
    assert verdicts == [True, True, False]


def chain_of_references(length):
    references = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": references | {f"d{length}": {"type": "nothing"}}}


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"json_schema": "{"}, "json_schema"),
        ({"json_schema": {"type": "nothing"}}, "nothing"),
        ({"json_schema": {"type": "array", "uniqueItems": True}, "is_strict": True}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}, "is_strict": True}, "other.json"),
        ({"json_schema": {"enum": list(range(10**5))}}, "too large"),
        ({"json_schema": "[" * 10**5}, "json_schema"),
        ({"json_schema": chain_of_references(5000)}, "nested too deeply"),
        ({"regex": "a?" * 10**5}, "to compile"),
        ({"regex": "(" * 10**4 + ")" * 10**4}, "regex"),
        ({"regex": "a(?=b)"}, "regex"),
        ({"ebnf": "root ::= missing"}, "missing"),
        ({"ebnf": "start: " + "(" * 10**4 + '"a"' + ")" * 10**4}, "ebnf"),
        ({"ebnf": 'start: a "!"\na[max_tokens=6]: /[ab]+/'}, "max_tokens"),
        ({"regex": "a", "ebnf": 'root ::= "a"'}, "only one"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"regex": "a", "min_new_tokens": 2}, "min_new_tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize(
    "grammars",
    ["tags as tokens", pytest.param("tags as text", marks=pytest.mark.slow)],
    indirect=True,
)
def test_a_bad_grammar_is_named(grammars, params, cause):
    with pytest.raises(RequestError, match=cause):
        grammars.matcher(**params)
    assert grammars.allows(grammars.matcher(regex=cause), cause)


def test_a_bad_tool_is_named(grammars):
    with pytest.raises(RequestError, match=r"tools.*nothing"):
        grammars.matcher(ToolCallConstraint(HERMES, {"f": {"type": "nothing"}}, True, True))


@pytest.mark.parametrize(
    ("params", "text"),
    [
        ({"regex": "<think>a</think>"}, "<think>a</think>"),
        ({"regex": r"a<\|end\|>b"}, "a<|end|>b"),
        ({"ebnf": 'root ::= "<tool_call>"'}, "<tool_call>"),
        ({"json_schema": {"const": "<think>"}}, '"<think>"'),
    ],
)
def test_text_that_spells_an_added_token_is_written_out(grammars, params, text):
    assert grammars.sample(grammars.matcher(**params), random.Random(0)).strip() == text


def test_a_tokenizer_with_a_token_that_the_model_lacks(tmp_path):
    tiny.save_tokenizer(tmp_path)
    backend = transformers.AutoTokenizer.from_pretrained(tmp_path)
    backend.add_tokens(["<image>"], special_tokens=True)
    backend.save_pretrained(tmp_path)
    assert load_ll_tokenizer(tmp_path, 257, frozenset({tiny.EOS})).vocab_size == 257


@pytest.mark.parametrize("opening", ["<think>", "\n<think>\n"])
def test_white_space_around_a_thought(grammars, opening):
    thought = f"{opening}a\n</think>\n\n"
    assert grammars.allows(grammars.matcher(None, "possible", regex="yes"), f"{thought}yes")
    assert grammars.allows(grammars.matcher(None, "open", json_schema={}), f"{thought}[]")
    assert not grammars.allows(grammars.matcher(None, "possible", regex="yes"), "\nyes")
    for fmt in FORMATS.values():
        call = written_call(fmt, "f2")
        for is_required in (False, True):
            matcher = grammars.matcher(
                ToolCallConstraint(fmt, SCHEMAS, is_required, True), "possible"
            )
            assert grammars.allows(matcher, thought + call)


@pytest.mark.parametrize("name", ["qwen3_coder", "glm45", "glm47", "minimax_m2"])
def test_tagged_arguments_follow_their_schemas(grammars, name):
    properties = {
        "code": {"type": "string", "description": "Any text"},
        "mode": {"enum": ["a b", 3]},
        "point": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]},
    }
    tool = {"properties": properties, "required": ["code"], "$defs": {"Point": SCHEMAS["f"]}}

    def allows(schema, **values):
        matcher = grammars.matcher(ToolCallConstraint(FORMATS[name], {"now": schema}, True, False))
        return grammars.allows(matcher, written_call(FORMATS[name], "now", **values))

    assert allows(tool, code='  x = "<b>"\n\n', mode="a b", point='{"n": 2}')
    assert allows(tool, code="", mode="3")
    assert allows(tool, code="1", point="null")
    assert allows({"type": "object"}, anything="at all", more="1")
    for wrong in ({"mode": "3"}, {"code": "", "mode": "4"}, {"code": "", "point": '{"n": 3}'}):
        assert not allows(tool, **wrong)
    pattern = {"properties": {"x": {"type": "string", "pattern": "^a+$", "maxLength": 2}}}
    assert [allows(pattern, x=x) for x in ("aa", "aaa", "b", "a\n")] == [True, False, False, False]
    one_of = {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    assert [allows(one_of, **{key: "1"}) for key in "abc"] == [True, True, False]


@pytest.mark.parametrize("grammars", ["tags as tokens"], indirect=True)
@pytest.mark.parametrize(
    ("name", "thought", "lead"),
    [
        ("mistral", "[THINK]{[/THINK]", ""),
        ("gemma4", "<|channel>thought\n{\n<channel|>", ""),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>{<|end|><|start|>assistant",
            "<|channel|>final<|message|>",
        ),
    ],
)
def test_a_grammar_after_each_kind_of_thought(grammars, name, thought, lead):
    fmt, call = REASONING_FORMATS[name], written_call(FORMATS[name], "f", n=1)
    texts = [f"{lead}yes", f"{lead}no", call, call.replace("1", "3")]
    for is_required, params, expected in [
        (None, {"regex": "yes"}, [True, False, False, False]),
        (False, {"regex": "yes"}, [True, False, True, False]),
        (False, {}, [True, True, True, False]),
        (True, {}, [False, False, True, False]),
    ]:
        tools = ToolCallConstraint(FORMATS[name], SCHEMAS, is_required, True)
        matcher = grammars.matcher(
            None if is_required is None else tools, "possible", fmt, **params
        )
        for before in ("", thought):
            assert [grammars.allows(matcher, before + text) for text in texts] == expected
