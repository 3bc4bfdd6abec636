"""Tools and earlier calls reach the prompt, or the request is refused."""

import json

import pytest

from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.configs.errors import RequestError

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"é": 1}'}}
TOOLS = [{"type": "function", "function": {"name": "g"}}]
SYSTEM = {"role": "system", "content": "Be brief"}
MESSAGES = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "content": "ok"},
]


@pytest.mark.parametrize("arguments", ["f.arguments | tojson", "'' + f.arguments"])
def test_a_call_is_shown(target, arguments):
    template = (
        "{% for m in messages %}[{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        f"{{{{ f.name }}}}{{{{ {arguments} }}}}{{% else %}}{{{{ m.content }}}}{{% endif %}}]"
        "{% endfor %}"
    )
    assert Tokenizer(target, False, template).render_chat(MESSAGES) == '[Hi][f{"é": 1}][ok]'


@pytest.mark.parametrize(
    ("condition", "messages", "template_kwargs"),
    [
        ("not hide", MESSAGES, {"hide": True}),
        ("messages[0].role == 'user'", [SYSTEM, *MESSAGES], None),
        ("messages[-1].role != 'system'", [SYSTEM], None),
    ],
)
def test_tools_that_a_template_drops_only_sometimes(target, condition, messages, template_kwargs):
    tokenizer = Tokenizer(target, False, f"{{{{ tools if {condition} }}}}{{{{ messages }}}}")
    assert "'g'" in tokenizer.render_chat(MESSAGES, tools=TOOLS)
    with pytest.raises(RequestError, match="leaves them out of the prompt"):
        tokenizer.render_chat(messages, tools=TOOLS, template_kwargs=template_kwargs)


def test_a_template_that_raises_without_tools_takes_them(target):
    template = "{% for t in tools %}{{ t.function.name }}{% endfor %}{{ messages[0].content }}"
    assert Tokenizer(target, False, template).render_chat(MESSAGES, tools=TOOLS) == "gHi"


def test_a_template_that_needs_a_description_gets_an_empty_one(target):
    template = "{% for t in tools %}{{ t.function.name + t.function.description }}{% endfor %}"
    assert (
        Tokenizer(target, False, template + "{{ messages[0].content }}").render_chat(
            MESSAGES, tools=TOOLS
        )
        == "gHi"
    )


def test_a_schema_that_a_template_raises_on_is_shown_as_text(target):
    template = (
        "{% set f = tools[0].function %}{% set x = f.parameters.properties.x %}"
        "{{ x.type + x.default | default('') }} {{ f.description }}{{ messages[0].content }}"
    )
    parameters = {"properties": {"x": {"type": "integer", "default": 1}}}
    tools = [{"type": "function", "function": {"name": "g", "parameters": parameters}}]
    text = Tokenizer(target, False, template).render_chat(MESSAGES, tools=tools)
    assert text == f"integer The JSON schema of its arguments: {json.dumps(parameters)}Hi"
