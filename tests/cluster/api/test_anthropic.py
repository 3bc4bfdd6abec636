"""The Messages protocol, through the `anthropic` client and against its types."""

import itertools

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from outrider.cluster.routing.client import UnavailableError
from tests.support.scripted_api import CONTEXT, written_call

pytestmark = pytest.mark.xdist_group("api")
PATH = "/v1/messages"
EVENTS = pydantic.TypeAdapter(list[RawMessageStreamEvent])
HI = {"role": "user", "content": "Hi"}
BODY = {"model": "tiny", "max_tokens": 2000, "messages": [HI]}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in "fg"]
BUSY = f"<think>So.</think>Let me see.{written_call('f', a='é')}\n{written_call('g')}"


def create(scripted, **fields):
    return scripted.anthropic.messages.create(**BODY | fields)


def whole_and_streamed(scripted, **fields):
    whole = Message.model_validate(scripted.http.post(PATH, json=BODY | fields).json(), strict=True)
    with scripted.anthropic.messages.stream(**BODY | fields) as stream:
        return whole, stream.get_final_message()


def test_thinking_text_and_calls(scripted):
    scripted.will_write(BUSY, num_cached=4)
    for message in whole_and_streamed(scripted, tools=TOOLS):
        thinking, text, *calls = message.content
        assert (thinking.thinking, bool(thinking.signature), text.text) == (
            "So.",
            True,
            "Let me see.",
        )
        assert [(call.name, call.input) for call in calls] == [("f", {"a": "é"}), ("g", {})]
        assert message.stop_reason == "tool_use"
        usage = message.usage
        assert usage.cache_read_input_tokens == 4
        assert usage.input_tokens == len(scripted.request.prompt) - 4
        assert usage.output_tokens_details.thinking_tokens == 5


def test_the_events_come_in_order(scripted):
    scripted.will_write(BUSY)
    events = scripted.named_events(PATH, BODY | {"tools": TOOLS})
    EVENTS.validate_python(events, strict=True)
    order = [key for key, _ in itertools.groupby((e["type"], e.get("index")) for e in events)]
    assert order == [
        ("message_start", None),
        *((f"content_block_{step}", n) for n in range(4) for step in ("start", "delta", "stop")),
        ("message_delta", None),
        ("message_stop", None),
    ]


def test_a_reply_goes_back_as_history(scripted):
    scripted.will_write(BUSY)
    content = create(scripted, tools=TOOLS).content
    f, g = (call.id for call in content[2:])
    results = [
        {"type": "text", "text": "Go on"},
        {"type": "tool_result", "tool_use_id": f, "content": [{"type": "text", "text": "1"}]},
        {"type": "tool_result", "tool_use_id": g, "content": "2", "is_error": True},
    ]
    turns = [HI, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    create(scripted, messages=turns)
    assert scripted.prompt == (
        f'[user]Hi[assistant](So.)Let me see.[call {f} f {{"a": "é"}}][call {g} g {{}}]'
        f"[tool {f}]1[tool {g}]Error: 2[user]Go on[assistant]"
    )


def test_a_coding_agents_request(scripted):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    scripted.will_write("So.</think>Hello")
    message = scripted.anthropic.beta.messages.create(
        **BODY | {"messages": [HI, {"role": "system", "content": [text("Note")]}]},
        system=[text("x-anthropic-billing-header: cch=1;"), text("Be brief")],
        tools=[{**TOOLS[0], "type": "custom", "eager_input_streaming": True}],
        thinking={"type": "adaptive", "display": "summarized"},
        output_config={"effort": "low"},
        context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        metadata={"user_id": "a"},
        betas=["interleaved-thinking-2025-05-14"],
    )
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert scripted.prompt == (
        '[tools [{"name": "f", "parameters": {"type": "object", "properties": '
        '{"a": {"type": "string"}}}}]][effort low]'
        "[system]Be brief[user]Hi\n\nNote[assistant]<think>"
    )


def test_thinking_is_switched_and_limited(scripted):
    scripted.will_write("")
    create(scripted, thinking={"type": "enabled", "budget_tokens": 7})
    assert scripted.prompt.endswith("<think>")
    assert scripted.request.thinking_budget.num_tokens == 7
    create(scripted, thinking={"type": "disabled"}, output_config={"effort": "high"})
    assert scripted.prompt.endswith("<think></think>")


@pytest.mark.parametrize(("start", "prompt"), [("One,", "[assistant]One,"), ("", "[assistant]")])
def test_a_last_assistant_message_is_continued(scripted, start, prompt):
    scripted.will_write(" two")
    message = create(scripted, messages=[HI, {"role": "assistant", "content": start}])
    assert (scripted.prompt, message.content[0].text) == (f"[user]Hi{prompt}", " two")


@pytest.mark.parametrize(
    ("text", "fields", "expected"),
    [
        ("abc", {}, ("abc", "end_turn", None)),
        ("abc", {"stop_sequences": ["x", "c"]}, ("ab", "stop_sequence", "c")),
        ("abc", {"max_tokens": 2}, ("ab", "max_tokens", None)),
        ("a" * CONTEXT, {}, ("a" * (CONTEXT - 20), "model_context_window_exceeded", None)),
    ],
    ids=["end", "stop", "limit", "context"],
)
def test_stop_reasons(scripted, text, fields, expected):
    scripted.will_write(text)
    for message in whole_and_streamed(scripted, **fields):
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == expected


def test_a_call_that_is_cut_off_still_has_an_object(scripted):
    scripted.will_write(text := written_call("f", a="xyz"))
    message = create(scripted, tools=TOOLS, max_tokens=text.index("z") - len("<tool_call>") + 1)
    assert (message.content[0].input, message.stop_reason) == ({"a": "xy"}, "max_tokens")


def test_a_parsed_format(scripted):
    class Verdict(pydantic.BaseModel):
        is_true: bool

    scripted.will_write('{"is_true": true}')
    message = scripted.anthropic.messages.parse(**BODY, output_format=Verdict)
    assert message.parsed_output == Verdict(is_true=True)
    assert "is_true" in scripted.request.logits_params.grammar


def test_count_tokens_agrees_with_usage_and_passes_the_context(scripted):
    count = scripted.anthropic.messages.count_tokens
    fields = {"system": "Be brief", "tools": TOOLS, "thinking": {"type": "disabled"}}
    scripted.will_write("")
    expected = create(scripted, **fields).usage.input_tokens
    assert count(model="tiny", messages=[HI], **fields).input_tokens == expected
    long = {"role": "user", "content": "Hi" + "a" * 20 * CONTEXT}
    assert count(model="tiny", messages=[long], **fields).input_tokens == expected + 20 * CONTEXT


def test_a_failure_in_a_stream(scripted):
    scripted.will_write("Hel", UnavailableError("it is gone"))
    error = ErrorResponse.model_validate(scripted.named_events(PATH, BODY)[-1]).error
    assert (error.type, error.message) == ("overloaded_error", "it is gone")
    with pytest.raises(anthropic.APIStatusError, match="it is gone"):
        list(create(scripted, stream=True))


def user(block):
    return {"messages": [{"role": "user", "content": [block]}]}


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("fields", "status", "cause"),
    [
        (user(IMAGE), 400, "messages.0.content.0: the type 'image' is not supported"),
        (user({"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}), 400, "'image'"),
        (user({"type": "tool_use", "id": "1", "name": "f"}), 400, "message of the assistant"),
        (user({"type": "text", "text": "a" * CONTEXT}), 400, "prompt is too long: 1018 tokens > "),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "'bash_20250124' is not"),
        ({"tool_choice": {"type": "any"}}, 400, "tool_choice"),
        ({"tool_choice": {"type": "tool"}}, 400, "name"),
        ({"mcp_servers": [{}]}, 400, "mcp_servers"),
        ({"max_tokens": None}, 400, "max_tokens"),
        ({"messages": []}, 400, "messages"),
        ({"model": "other"}, 404, "other"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_anthropics_form(scripted, fields, status, cause):
    response = scripted.http.post(PATH, json=BODY | {"stream": True} | fields)
    error = ErrorResponse.model_validate(response.json()).error
    kind = "invalid_request_error" if status == 400 else "not_found_error"
    assert (response.status_code, error.type) == (status, kind)
    assert cause in error.message


def test_blocks_do_not_run_together(scripted):
    blocks = [{"type": "text", "text": text} for text in "12"]
    result = {"type": "tool_result", "tool_use_id": "a", "content": blocks}
    turns = [{"role": role, "content": blocks} for role in ("user", "assistant")]
    scripted.will_write("")
    create(scripted, system=blocks, messages=[*turns, {"role": "user", "content": [result]}])
    assert scripted.prompt == "[system]1\n2[user]1\n2[assistant]12[tool a]1\n2[assistant]"
