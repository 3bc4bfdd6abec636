"""Whatever was answered can be sent back, to a template with any of the known demands."""

import pytest

from outrider.cluster.frontend.tokenizer import Tokenizer

USER = {"role": "user", "content": "Q"}


def call(name, arguments='{"a": 1}'):
    return {"id": f"call_{name}", "function": {"name": name, "arguments": arguments}}


def answer(*calls, content=None, **fields):
    return {"role": "assistant", "content": content, "tool_calls": list(calls), **fields}


def result(name):
    return {"role": "tool", "tool_call_id": f"call_{name}", "content": name.upper()}


def template(has_calls, check="false", shown="c.function.arguments | tojson"):
    return (
        f"{{% for m in messages %}}[{{% if {has_calls} %}}"
        f"{{% if {check} %}}{{{{ raise_exception('no') }}}}{{% endif %}}"
        f"{{% for c in m.tool_calls %}}{{{{ c.function.name }}}}{{{{ {shown} }}}}{{% endfor %}}"
        "{% else %}{{ m.reasoning_content | default('') }}{{ m.content }}{% endif %}]{% endfor %}"
    )


BY_KEY = template("'tool_calls' in m")
ONE_AT_A_TIME = template("'tool_calls' in m", "m.tool_calls | length != 1")
BESIDE_NULL = template("m.content is none", shown="c.type[:0] + c.function.arguments")
ALTERNATING = (
    "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('no') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
)
MAPPING = template("m.tool_calls", shown="c.function.arguments.items() | list")
NINE = template("m.tool_calls", "m.tool_calls[0].id | length != 9", "c.id").replace(
    "{{ m.content }}", "{{ m.tool_call_id | default(m.content) }}"
)


def render(target, source, *messages):
    return Tokenizer(target, False, source).render_chat([USER, *messages]).removeprefix("[Q]")


@pytest.mark.parametrize("source", [BY_KEY, ONE_AT_A_TIME, BESIDE_NULL])
@pytest.mark.parametrize("calls", [[], None])
def test_an_answer_without_calls(target, source, calls):
    message = answer(content="A", refusal=None, annotations=[]) | {"tool_calls": calls}
    assert render(target, source, message) == "[A]"


@pytest.mark.parametrize(
    ("arguments", "items"),
    [
        ('{"a": 1, "b": "cut o', [("a", 1), ("b", "cut o")]),
        ('{"a": [1, {"b"', [("a", [1, {}])]),
        ("{", []),
        ("", []),
        (None, []),
        ("null", []),
        ({"a": 1}, [("a", 1)]),
        ("[1]", [("arguments", [1])]),
        ("{a: 1}", [("arguments", "{a: 1}")]),
    ],
)
def test_any_arguments(target, arguments, items):
    assert render(target, MAPPING, answer(call("f", arguments))) == f"[f{items}]"


def test_parallel_calls_are_split_only_where_they_must_be(target):
    messages = (answer(call("f", "{}"), call("g", "{}")), result("g"), result("f"), USER)
    assert render(target, ONE_AT_A_TIME, *messages) == "[f{}][F][g{}][G][Q]"
    assert render(target, BY_KEY, *messages) == "[f{}g{}][F][G][Q]"


def test_results_take_the_order_and_the_names_of_their_calls(target):
    source = BY_KEY.replace("{{ m.content }}", "{{ m.name }}{{ m.content }}")
    calls = answer(call("f", "{}"), call("g", "{}"))
    own_name = result("g") | {"name": "own"}
    assert render(target, source, calls, own_name, result("f")) == "[f{}g{}][fF][ownG]"
    assert render(target, source, calls, result("h"), result("f")) == "[f{}g{}][H][F]"
    twins = answer(call("f", "{}"), call("g", "{}") | {"id": "call_f"})
    assert render(target, source, twins, result("f")) == "[f{}g{}][F]"


@pytest.mark.parametrize(("content", "before"), [(None, ""), ("", ""), ("A", "[A]")])
def test_calls_that_show_only_beside_a_null(target, content, before):
    text = render(target, BESIDE_NULL, answer(call("f"), content=content), result("f"))
    assert text == before + '[f{"a": 1}][F]'


@pytest.mark.parametrize("source", [BY_KEY, ONE_AT_A_TIME])
@pytest.mark.parametrize(("content", "before"), [("A", "[A]"), ("\n\n", "")])
def test_text_that_is_dropped_beside_calls(target, source, content, before):
    text = render(target, source, answer(call("f", "{}"), content=content), result("f"))
    assert text == before + "[f{}][F]"


def test_text_stays_beside_calls_where_turns_must_alternate(target):
    messages = (answer(call("f", "{}"), content="A"), result("f"), answer(content="B"), USER)
    assert render(target, ALTERNATING + BY_KEY, *messages) == "[f{}][F][B][Q]"


def test_ids_of_nine_characters_still_pair_up(target):
    text = render(target, NINE, answer(call("f")), result("f"))
    assert text == f"[f{text[2:11]}][{text[2:11]}]"
    assert text[2:11].isalnum()


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_under_either_name(target, field):
    assert render(target, BY_KEY, answer(content="A", **{field: "R"})) == "[RA]"


def test_text_that_mistrals_template_drops_comes_before_its_calls(target):
    source = ALTERNATING + BY_KEY.replace("{% for c", "[TOOL_CALLS]{% for c")
    first = (answer(call("f", "{}"), content="A [TOOL_CALLS]"), result("f"))
    messages = (*first, answer(call("g", "{}")), answer(call("h", "{}"), content="B"), result("h"))
    expected = "[A [TOOL_CALLS][TOOL_CALLS]f{}][F][[TOOL_CALLS]g{}][B[TOOL_CALLS]h{}][H]"
    assert render(target, source, *messages) == expected


def test_ids_that_stand_for_names_are_written_as_kimi_writes_them(target):
    source = NINE.replace("c.function.name", "''").replace("length != 9", "length < 0")
    text = render(target, source, answer(call("f"), call("g")), result("g"), result("f"))
    assert text == "[functions.f:0functions.g:1][functions.f:0][functions.g:1]"


def test_a_template_that_keeps_a_queue(target):
    source = (
        "{% set q = namespace(names=[]) %}{% for m in messages %}{% for c in m.tool_calls %}"
        "{% set name = c.function.name %}{% set _ = q.names.append(name) %}{% endfor %}"
        "{% if m.role == 'tool' %}{%- set name = q.names.pop(0) -%} {{ name }}{{ m.content }}"
        "{% endif %}{% endfor %}"
    )
    assert render(target, source, answer(call("f"), call("g")), result("f"), result("g")) == "fFgG"


def test_text_joins_the_reasoning_where_only_one_may_come_before_a_call(target):
    source = template("m.tool_calls", "m.content and m.thinking", "m.content or m.thinking")
    assert render(target, source, answer(call("f"), content="A", reasoning="R")) == "[fR\n\nA]"


def test_text_stays_before_its_call_where_the_template_would_put_it_after_the_result(target):
    source = (
        "{{ tools[:0] | join if tools }}{% for m in messages if m.role != 'tool' %}["
        "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{}<tool_call|>"
        "{{ c.function.name }}={% endfor %}"
        "{{ messages[-1].content if m.tool_calls }}{{ m.content }}"
        "{{ ']' if m.content }}{% endfor %}"
    )
    rendered = render(target, source, answer(call("f"), content="Let me look."), result("f"))
    assert rendered == "[Let me look.<|tool_call>call:f{}<tool_call|>f=F"


@pytest.mark.parametrize(
    ("given", "known"), [("none", "low"), ("medium", "medium"), ("max", "high")]
)
def test_gpt_oss_gets_an_effort_that_it_knows(target, given, known):
    def effort(source):
        tokenizer = Tokenizer(target, False, source + "{{ reasoning_effort }}")
        return tokenizer.render_chat([USER], template_kwargs={"reasoning_effort": given})

    assert (effort("{# <|channel|>commentary to=functions. <|call|> #}"), effort("")) == (
        known,
        given,
    )
