import json
import random

import pytest

from outrider.cluster.frontend.parsers.message import MessageParser
from outrider.cluster.frontend.parsers.reasoning import ReasoningSplitter
from outrider.cluster.frontend.parsers.tool_calls import ToolParserConfig
from outrider.configs.text.reasoning_formats import (
    REASONING_FORMATS,
    THINK_TAGS,
    find_reasoning_format,
)
from outrider.configs.text.tool_formats import detect_tool_format, find_tool_format
from tests.support.tool_calls import FORMATS, collected, written_call

FIRST = '{"city": "서울 \\"}</tool_call>\\\\", "days": [1, {"a": 2}]}'
CALLS = [("weather", FIRST), ("now", "{}")]
CITY = json.loads(FIRST)["city"]
SCHEMAS = {"weather": {"properties": {"city": {"type": "string"}}}, "now": {}}
QUOTE = '<|"|>'
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
LISTED = f'[{{"name": "weather", "arguments": {FIRST}}}, {{"name": "now", "arguments": {{}}}}]'


def deepseek(text):
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "\u2581")


WRITTEN = {
    "hermes": (
        f'<tool_call>\n{{"name": "weather", "arguments": {FIRST}}}\n</tool_call>\n'
        '<tool_call>\n{"name": "now", "arguments": {}}\n</tool_call>'
    ),
    "qwen3_coder": (
        f"<tool_call>\n<function=weather>\n<parameter=city>\n{CITY}\n</parameter>\n"
        '<parameter=days>\n[1, {"a": 2}]\n</parameter>\n</function>\n</tool_call>\n'
        "<tool_call>\n<function=now>\n</function>\n</tool_call>"
    ),
    "glm45": (
        f"<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>{CITY}</arg_value>\n"
        '<arg_key>days</arg_key>\n<arg_value>[1, {"a": 2}]</arg_value>\n</tool_call>\n'
        "<tool_call>now\n</tool_call>"
    ),
    "glm47": (
        f"<tool_call>weather<arg_key>city</arg_key><arg_value>{CITY}</arg_value>"
        '<arg_key>days</arg_key><arg_value>[1, {"a": 2}]</arg_value></tool_call>'
        "<tool_call>now</tool_call>"
    ),
    "minimax_m2": (
        '<minimax:tool_call>\n<invoke name="weather">\n'
        f'<parameter name="city">{CITY}</parameter>\n'
        '<parameter name="days">[1, {"a": 2}]</parameter>\n</invoke>\n'
        '<invoke name="now">\n</invoke>\n</minimax:tool_call>'
    ),
    "gemma4": (
        f"<|tool_call>call:weather{{city:{QUOTE}{CITY}{QUOTE},days:[1,{{a:2}}]}}<tool_call|>"
        "<|tool_call>call:now{}<tool_call|>"
    ),
    "kimi_k2": (
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0"
        f"<|tool_call_argument_begin|>{FIRST}<|tool_call_end|><|tool_call_begin|>functions.now:1"
        "<|tool_call_argument_begin|>{}<|tool_call_end|><|tool_calls_section_end|>"
    ),
    "mistral": f"[TOOL_CALLS]weather[ARGS]{FIRST}[TOOL_CALLS]now[ARGS]{{}}",
    "mistral list": f"[TOOL_CALLS]{LISTED}",
    "nemotron_json": f"<TOOLCALL>{LISTED}</TOOLCALL>",
    "llama3": (
        f'<|python_tag|>{{"name": "weather", "parameters": {FIRST}}}; '
        '{"type": "function", "name": "now", "parameters": {}}'
    ),
    "deepseekv3": deepseek(
        "<|tool_calls_begin|><|tool_call_begin|>function<|tool_sep|>weather\n```json\n%s\n```"
        "<|tool_call_end|>\n<|tool_call_begin|>function<|tool_sep|>now\n```json\n{}\n```"
        "<|tool_call_end|><|tool_calls_end|>"
    )
    % FIRST,
    "deepseekv31": deepseek(
        "<|tool_calls_begin|><|tool_call_begin|>weather<|tool_sep|>%s<|tool_call_end|>"
        "<|tool_call_begin|>now<|tool_sep|>{}<|tool_call_end|><|tool_calls_end|>"
    )
    % FIRST,
}


def parse(
    chunks, fmt, reasoning, allows_parallel=True, separates=True, is_cut_off=False, tags=THINK_TAGS
):
    tools = fmt and ToolParserConfig(FORMATS[fmt], SCHEMAS, allows_parallel)
    parser = MessageParser(reasoning, tools, separates, tags)
    return collected(
        delta
        for index, chunk in enumerate(chunks)
        for delta in parser.feed(chunk, index == len(chunks) - 1, is_cut_off)
    )


def parse_every_way(text, fmt=None, reasoning="off", num_random=50, **flags):
    """Whole, by character and at random, which must agree."""
    rng, chunkings = random.Random(0), [[text], [*text, ""]]
    for _ in range(num_random):
        ends = sorted(rng.choices(range(len(text) + 1), k=8))
        chunkings.append([text[a:b] for a, b in zip([0, *ends], [*ends, None], strict=True)])
    whole, *others = (parse(chunks, fmt, reasoning, **flags) for chunks in chunkings)
    assert all(other == whole for other in others), text
    return whole


@pytest.mark.parametrize("fmt", WRITTEN)
def test_reasoning_and_two_calls(fmt):
    text = f"<think>\nIs 1 < 2? </thin\n</think>\n\nLet me look.\n{WRITTEN[fmt]}"
    expected = ("Is 1 < 2? </thin", "Let me look.", CALLS)
    assert parse_every_way(text, fmt, "possible") == expected
    assert parse_every_way(text.removeprefix("<think>"), fmt, "open") == expected
    assert parse_every_way(WRITTEN[fmt], fmt, allows_parallel=False) == ("", "", CALLS[:1])


@pytest.mark.parametrize(
    ("fmt", "text", "content", "calls"),
    [
        ("llama3", WRITTEN["llama3"].removeprefix("<|python_tag|>"), "", CALLS),
        ("hermes", '<tool_call>{"arguments":{"a":1},"name":"now"}', "", [("now", '{"a":1}')]),
        ("hermes", '<tool_call>{"name":"now"}</tool_call>\nDone', "Done", [("now", "{}")]),
        ("hermes", '<tool_call>{"name":"now","arguments":"{\\"a\\":1}"}', "", [("now", '{"a":1}')]),
        ("hermes", '<tool_call>{"name":"now","arguments":{"a":', "", [("now", '{"a":')]),
    ],
    ids=["no tag", "name last", "no arguments", "arguments in a string", "cut off"],
)
def test_unusual_calls(fmt, text, content, calls):
    assert parse_every_way(text, fmt) == ("", content, calls)


@pytest.mark.parametrize(
    ("fmt", "text"),
    [
        ("hermes", "Write <tool_call> and then JSON. <tool_"),
        ("hermes", 'So:\n<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>\n'),
        ("hermes", '<tool_call>{"name": 5}'),
        ("llama3", ' {"answer": 4, "name": "now"}'),
        ("llama3", '{"name": "Ann", "age": 3}'),
        ("deepseekv3", WRITTEN["deepseekv3"].replace("weather", "other")),
        (None, "  no <think> here </think>\n"),
    ],
)
def test_what_is_no_call_stays_as_it_is(fmt, text):
    assert parse_every_way(text, fmt, "possible") == ("", text, [])


@pytest.mark.parametrize("fmt", ["hermes", "qwen3_coder", "glm45", "minimax_m2", "deepseekv3"])
def test_a_tag_that_is_cut_off_after_a_value_is_no_text(fmt):
    text, tags = written_call(FORMATS[fmt], "weather", city="Oslo", days=2), FORMATS[fmt].parameters
    value_end = "Oslo" + (tags.after_value if tags else '"')
    for end in range(text.index(value_end) + len(value_end), len(text)):
        _, content, ((_, arguments),) = parse_every_way(text[:end], fmt, num_random=1)
        assert (content, arguments[:15]) == ("", '{"city": "Oslo"'), text[:end]


def test_reasoning_that_is_cut_off():
    assert parse_every_way("<think>so </thi", None, "possible") == ("so </thi", "", [])


def test_text_and_arguments_are_not_held_back():
    parser = MessageParser("off", ToolParserConfig(FORMATS["hermes"], SCHEMAS))
    assert parser.feed("Hello <to", False) == [("content", "Hello")]
    deltas = parser.feed('ol_call>{"name": "now", "arguments": {"a', False)
    assert deltas == [("call", "now"), ("arguments", '{"a')]


@pytest.mark.parametrize("fmt", WRITTEN)
def test_the_format_is_detected_from_a_template(fmt):
    assert detect_tool_format(WRITTEN[fmt].replace(FIRST, "{{ x }}")) is FORMATS[fmt]


@pytest.mark.parametrize("value", ["null", '"null"', '""', "None"])
def test_null_arguments_are_an_empty_object(value):
    hermes = f'<tool_call>{{"name": "now", "arguments": {value}, "id": 7}}</tool_call>'
    assert parse_every_way(hermes, "hermes") == ("", "", [("now", "{}")])
    assert parse_every_way(WRITTEN["deepseekv31"].replace("{}", value), "deepseekv31")[2] == CALLS


@pytest.mark.parametrize("fmt", WRITTEN)
def test_calls_in_a_thought_are_real_only_if_they_end_the_output(fmt):
    thought = f"I could say\n{WRITTEN[fmt]}"
    assert parse_every_way(f"<think>{thought}\n", fmt, "possible") == ("I could say", "", CALLS)
    assert parse_every_way(f"{thought}\n</think>No", fmt, "open") == (thought, "No", [])
    assert parse_every_way(f"{thought}</think>", fmt, "open") == (thought, "", [])
    for unclosed in (f"{thought} or not", thought[: thought.index("[1,") + 3]):
        assert parse_every_way(unclosed, fmt, "open") == (unclosed, "", [])
    assert parse_every_way(thought, fmt, "open", is_cut_off=True) == (thought, "", [])


@pytest.mark.parametrize("fmt", WRITTEN)
def test_reasoning_that_stays_in_the_content_is_still_no_call(fmt):
    text = f"\n<think>\nSay {WRITTEN[fmt]}\n</think>\n\nSo:"
    assert parse_every_way(text, fmt, "possible", separates=False) == ("", text, [])
    assert parse_every_way(text + WRITTEN[fmt], fmt, "open", separates=False) == ("", text, CALLS)


@pytest.mark.parametrize("fmt", ["qwen3_coder", "glm45", "glm47", "minimax_m2"])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, '\n    if x:\n\t"y"\n\n', ...),
        ({"type": "string"}, "a</parameter>b</arg_value>\n</parameter>\nc", ...),
        ({"type": "string"}, "", ...),
        ({"type": "string"}, "12", ...),
        ({"enum": ["true", "no"]}, "true", ...),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "many", ...),
        ({"type": "number"}, "NaN", ...),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", ...),
        ({"type": ["string", "number"]}, "12", 12),
        ({"$ref": "#/$defs/Name"}, "[1]", ...),
        ({"$ref": "#/properties/x"}, "[1]", [1]),
        ({"type": "array"}, "['a', None]", ["a", None]),
        ({"type": "array"}, "[a]", ...),
        ({"allOf": [{"minLength": 1}, {"type": "string"}]}, "12", ...),
        (None, '{"a": 1}', {"a": 1}),
    ],
)
def test_a_tagged_value_keeps_its_text_and_gets_the_schemas_type(
    monkeypatch, fmt, schema, text, value
):
    tool = {"properties": {"x": schema}, "$defs": {"Name": {"type": "string"}}}
    monkeypatch.setitem(SCHEMAS, "now", tool)
    _, content, ((_, arguments),) = parse_every_way(
        written_call(FORMATS[fmt], "now", x=text, y="1") + "\nnow ", fmt, num_random=5
    )
    assert (content, json.loads(arguments)) == (
        "now ",
        {"x": text if value is ... else value, "y": 1},
    )


def test_a_tagged_string_is_not_held_back():
    parser = MessageParser("off", ToolParserConfig(FORMATS["qwen3_coder"], SCHEMAS))
    deltas = parser.feed("<tool_call>\n<function=weather>\n<parameter=city>\nSeo\n</par", False)
    assert "".join(text for _, text in deltas) == 'weather{"city": "Seo'


def random_output(rng, fmt):
    written = WRITTEN[fmt]
    pieces = ["<think>", "</think>", "\n", " ", "a", "{", "}", '"', "\\", ",", "null", "é", written]
    pieces += (*FORMATS[fmt].tags, '"name": "now"', '"arguments": ')
    pieces += (written[slice(*sorted(rng.choices(range(len(written)), k=2)))] for _ in range(3))
    pieces += (written[: rng.randrange(len(written))] for _ in range(3))
    return "".join(rng.choices(pieces, k=rng.randrange(12)))


@pytest.mark.parametrize("num_outputs", [120, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fmt", WRITTEN)
def test_every_chunking_of_a_random_output_parses_as_the_whole_does(fmt, num_outputs):
    rng, kinds = random.Random(0), set()
    for _ in range(num_outputs):
        text, reasoning = random_output(rng, fmt), rng.choice(["off", "possible", "open"])
        flags = {n: rng.random() < 0.5 for n in ("allows_parallel", "separates", "is_cut_off")}
        thought, content, calls = parse_every_way(text, fmt, reasoning, num_random=4, **flags)
        kinds.add((bool(thought), bool(content), bool(calls)))
        if not calls and (reasoning == "off" or not flags["separates"]):
            assert content == text
    assert all(map(any, zip(*kinds, strict=True)))  # each kind of part has come up


@pytest.mark.parametrize(
    ("fmt", "text"),
    [
        ("mistral", "[TOOL_CALLS]now[CALL_ID]a1b2c3d4e[ARGS]{}"),
        ("mistral list", '[TOOL_CALLS] [{"name": "now", "arguments": {}, "id": "a1b2c3d4e"}]'),
        ("glm47", "<tool_call>now\n</tool_call>"),
    ],
)
def test_variants_of_a_format(fmt, text):
    assert parse_every_way(text, fmt) == ("", "", [("now", "{}")])


@pytest.mark.parametrize(
    ("parser", "written", "expected"),
    [
        ("mistral", "mistral", "mistral"),
        ("mistral", "mistral list", "mistral list"),
        ("auto", "gemma4", "gemma4"),
        ("hermes", "gemma4", "hermes"),
    ],
)
def test_the_flag_or_the_template_chooses_the_format(parser, written, expected):
    assert find_tool_format(parser, "{{ tools }}" + WRITTEN[written]) is FORMATS[expected]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3", "<think>a</think>b"),
        ("mistral", "[THINK]a[/THINK]b"),
        ("gemma4", "<|channel>thought\na\n<channel|>b"),
        ("gpt-oss", f"{ANALYSIS}a{NEXT}{FINAL}b"),
    ],
)
def test_each_kind_of_thought(name, text):
    fmt = REASONING_FORMATS[name]
    assert find_reasoning_format("auto", text) is fmt
    assert parse_every_way(text, None, "possible", tags=fmt) == ("a", "b", [])
    assert ReasoningSplitter("possible", fmt).feed(text, True) == (text[:-1], "b")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "{a:`x`y\n`,b:None,c:-1.5e3,d:[`1`,{}]}",
            {"a": "x`y\n", "b": None, "c": -1500, "d": ["1", {}]},
        ),
        ('{ `a:b`: true, "c": "d", e f: word, }', {"a:b": True, "c": "d", "e f": "word"}),
    ],
)
def test_gemmas_values(arguments, expected):
    text = f"<|tool_call>call:now{arguments}<tool_call|>"
    _, content, ((_, found),) = parse_every_way(text.replace("`", QUOTE), "gemma4")
    assert (content, json.loads(found.replace(json.dumps(QUOTE)[1:-1], "`"))) == ("", expected)


def test_a_call_that_is_nested_without_end_raises_nothing():
    _, _, ((name, _),) = parse(["<|tool_call>call:now{a:" + "[" * 10**4], "gemma4", "off")
    assert name == "now"


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.weather <|constrain|>json",
        " to=functions.weather<|channel|>commentary json",
        "<|channel|>analysis to=functions.weather<|channel|>commentary",
    ],
)
def test_harmonys_calls(header):
    call, tags = f"{header}<|message|>{FIRST}", REASONING_FORMATS["gpt-oss"]
    before = f"{ANALYSIS}So{NEXT}{ANALYSIS}yes{NEXT}<|channel|>commentary<|message|>Wait{NEXT}"
    assert parse_every_way(call, "gpt-oss", tags=tags) == ("", "", CALLS[:1])
    assert parse_every_way(before + call, "gpt-oss", tags=tags) == ("So\n\nyes", "Wait", CALLS[:1])
    *texts, calls = parse_every_way(call.replace("weather", "other"), "gpt-oss", tags=tags)
    assert ("".join(texts), calls) == (f"to=other {FIRST}", [])


@pytest.mark.parametrize(
    ("text", "separates", "expected"),
    [
        (" goes on", True, ("", " goes on")),
        (f"{FINAL} a\n", True, ("", " a\n")),
        (f"{ANALYSIS}a{NEXT}<|channel|>fin", True, ("a", "")),
        (f"{ANALYSIS}a{NEXT}{FINAL}b", False, ("", "a\n\nb")),
    ],
)
def test_harmonys_headers_never_reach_the_client(text, separates, expected):
    tags = REASONING_FORMATS["gpt-oss"]
    assert parse_every_way(text, tags=tags, separates=separates) == (*expected, [])


def test_every_chunking_of_random_harmony_parses_as_the_whole_does():
    rng, tags = random.Random(0), REASONING_FORMATS["gpt-oss"]
    pieces = (ANALYSIS, FINAL, NEXT, *tags.tags, " to=functions.now", "{}", "{", '"', " ", "a", "<")
    outputs = ("".join(rng.choices(pieces, k=rng.randrange(12))) for _ in range(200))
    results = [parse_every_way(text, "gpt-oss", num_random=2, tags=tags) for text in outputs]
    assert all(map(any, zip(*results, strict=True)))
