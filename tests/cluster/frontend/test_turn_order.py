"""No message is refused or lost for its place, and a template that takes any order gets it."""

import pytest

from outrider.cluster.frontend.tokenizer import Tokenizer

ROLES = {"S": "system", "U": "user", "A": "assistant", "C": "assistant", "T": "tool"}
CALL = {"id": "1", "function": {"name": "f"}}
SHOW = "[{{ m.tool_calls[0].function.name if m.tool_calls else m.role[0] }}{{ m.content }}]"
ANY_ORDER = f"{{% for m in messages %}}{SHOW}{{% endfor %}}"
DROPS_SYSTEM = ANY_ORDER.replace("messages", "messages if m.role != 'system'")
KEEPS_FIRST_SYSTEM = (
    f"{{% for m in messages %}}{{% if loop.first or m.role != 'system' %}}{SHOW}{{% endif %}}"
    "{% endfor %}"
)
REFUSES_SECOND_SYSTEM = (
    "{{ raise_exception('no') if 'system' in messages[1:] | map(attribute='role') }}" + ANY_ORDER
)
LIKE_MISTRAL = (
    "{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% set rest = messages[1:] if system else messages %}"
    "{% for m in rest if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('no') if (m.role == 'user') != (loop.index is odd) }}{% endfor %}"
    "{% for m in rest %}[{{ m.tool_calls[0].function.name if m.tool_calls else m.role[0] }}"
    "{{ system if loop.last and m.role == 'user' }}{{ m.content }}]{% endfor %}"
)


def render(target, template, letters):
    """Each message's text is its place."""
    messages = [
        {"role": ROLES[letter], "content": str(place), "tool_calls": [CALL] * (letter == "C")}
        for place, letter in enumerate(letters)
    ]
    return Tokenizer(target, False, template).render_chat(messages).replace("\n\n", "+")


def test_a_template_that_takes_any_order_gets_it(target):
    assert render(target, ANY_ORDER, "SSAUUSCTU") == "[s0][s1][a2][u3][u4][s5][f6][t7][u8]"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (KEEPS_FIRST_SYSTEM, "[s0+1][u2][a3][u4][u5]"),
        (REFUSES_SECOND_SYSTEM, "[s0+1][u2][a3][u4][u5]"),
        (DROPS_SYSTEM, "[u0+1+2][a3][u4][u5]"),
        (LIKE_MISTRAL, "[u2][a3][u0+1+4+5]"),
    ],
    ids=["keeps the first", "refuses a second", "drops all", "alternates"],
)
def test_every_system_message_is_shown(target, template, expected):
    assert render(target, template, "SSUASU") == expected


@pytest.mark.parametrize(
    ("letters", "expected"),
    [
        ("SUAUCT", "[u1][a2][u0+3][f4][t5]"),
        ("SUCTU", "[u1][f2][t3][a][u0+4]"),
        ("SAAU", "[u][a1+2][u0+3]"),
    ],
)
def test_turns_that_must_alternate(target, letters, expected):
    assert render(target, LIKE_MISTRAL, letters) == expected
