"""A template that shows no tools is given them in ordinary messages."""

import pytest

from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.configs.text.tool_formats import DEEPSEEK_V31, HERMES, find_tool_format
from tests.support.tool_calls import parsed_calls

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
CALL = {"id": "1", "function": {"name": "weather", "arguments": '{"city": "Zürich"}'}}
SYSTEM, USER = {"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}
TURN = [
    USER,
    {"role": "assistant", "content": "Wait", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "Rain"},
    {"role": "tool", "content": "Snow"},
]
PLAIN = "{% for m in messages %}§{{ m.role }}:{{ m.content }}{% endfor %}"
NO_SYSTEM = "{{ raise_exception('no') if messages[0].role == 'system' }}" + PLAIN


def turns(target, template, messages, tools=TOOLS):
    text = Tokenizer(target, False, template).render_chat(messages, tools=tools)
    return [turn.split(":", 1) for turn in text.split("§")[1:]]


def test_tools_calls_and_results_reach_the_prompt(target):
    system, _, assistant, user = turns(target, PLAIN, [SYSTEM, *TURN, USER])
    assert system[1].startswith("Be brief\n\n")
    assert '{"name": "weather"}' in system[1]
    calls = parsed_calls(HERMES, {"weather": {}}, assistant[1].removeprefix("Wait\n"))
    assert calls == [("weather", {"city": "Zürich"})] * 2
    results = "".join(f"<tool_response>\n{r}\n</tool_response>\n" for r in ("Rain", "Snow"))
    assert user == ["user", results + "Hi"]


@pytest.mark.parametrize(("template", "role"), [(PLAIN, "system"), (NO_SYSTEM, "user")])
def test_the_description_takes_a_role_that_the_template_has(target, template, role):
    first, *_ = found = turns(target, template, [USER])
    assert first[0] == role
    assert "weather" in first[1]
    assert found[-1][1].endswith("Hi")


@pytest.mark.parametrize("tools", [None, []])
def test_a_chat_without_tools_is_left_alone(target, tools):
    assert turns(target, PLAIN, [SYSTEM, USER], tools) == [["system", "Be brief"], ["user", "Hi"]]


def test_a_template_that_writes_calls_keeps_its_format(target):
    calls = (
        f"{{% for c in m.tool_calls %}}{DEEPSEEK_V31.start}{{{{ c.function.name }}}}{{% endfor %}}"
    )
    template = PLAIN.replace("{% endfor %}", calls + "{% endfor %}")
    system, _, assistant, *results = turns(target, template, TURN)
    assert DEEPSEEK_V31.start in system[1]
    assert assistant[1] == "Wait" + f"{DEEPSEEK_V31.start}weather" * 2
    assert results == [["tool", "Rain"], ["tool", "Snow"]]
    assert find_tool_format("llama3", template) is DEEPSEEK_V31


def test_earlier_calls_are_shown_even_if_no_tool_is_offered(target):
    assert turns(target, PLAIN, TURN, tools=None) == turns(target, PLAIN, TURN)[1:]


def test_later_calls_get_the_start_tag_that_a_template_writes_only_once(target):
    calls = (
        f"{{% for c in m.tool_calls %}}{{{{ '{DEEPSEEK_V31.start}' if not ns.has_begun }}}}"
        "{% set ns.has_begun = true %}{{ c.function.name }}{% endfor %}"
    )
    template = "{% set ns = namespace() %}" + PLAIN.replace("{% endfor %}", calls + "{% endfor %}")
    *_, assistant, rain, snow = turns(target, template, TURN + TURN[1:])
    calls = parsed_calls(DEEPSEEK_V31, {"weather": {}}, assistant[1].removeprefix("Wait\n"))
    assert calls == [("weather", {"city": "Zürich"})] * 2
    assert [rain, snow] == [["tool", "Rain"], ["tool", "Snow"]]
