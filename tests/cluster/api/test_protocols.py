"""The three chat protocols give one answer, from a real server with speculation on."""

import json

import anthropic
import jsonschema
import pytest

from tests.cluster.api.test_anthropic import EVENTS as MESSAGES_EVENTS
from tests.cluster.api.test_features import HELLO, NO_THINKING, SCHEMA, TERSE, TOOLS, chat
from tests.cluster.api.test_responses import EVENTS as RESPONSES_EVENTS
from tests.support.scripted_api import named_events

pytestmark = pytest.mark.xdist_group("api")
SEEDED = {"seed": 3, "top_k": 30, "ignore_eos": True}


@pytest.fixture(scope="module")
def messages(server):
    key = server.client.api_key
    return anthropic.Anthropic(base_url=server.url, api_key=key, max_retries=0).messages


def test_a_thought_within_its_budget_and_then_text(server, messages):
    budget = SEEDED | {"thinking_token_budget": 9}
    whole = chat(server, max_tokens=40, reasoning_effort="low", extra_body=budget)
    expected = [whole.choices[0].message.reasoning_content, whole.choices[0].message.content]
    assert whole.usage.completion_tokens_details.reasoning_tokens == 10  # with the closing tag

    body = {"input": "Hello", "max_output_tokens": 40, "reasoning": {"effort": "low"}}
    _, text = server.call("/v1/responses", body | budget | {"stream": True})
    response = RESPONSES_EVENTS.validate_python(named_events(text))[-1].response
    assert [item.content[0].text for item in response.output] == expected

    body = {"model": "tiny", "messages": HELLO, "max_tokens": 40}
    body["thinking"] = {"type": "enabled", "budget_tokens": 9}
    thinking, answer = messages.create(**body, extra_body=SEEDED).content
    assert [thinking.thinking, answer.text] == expected
    _, text = server.call("/v1/messages", body | SEEDED | {"stream": True})
    usage = MESSAGES_EVENTS.validate_python(named_events(text))[-2].usage
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == whole.usage.prompt_tokens


def test_a_forced_call(server, messages):
    extra = {"seed": 0, "logit_bias": TERSE} | NO_THINKING
    named = {"type": "function", "function": {"name": "g"}}
    (call,) = (
        chat(server, tools=TOOLS, tool_choice=named, extra_body=extra).choices[0].message.tool_calls
    )
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    (item,) = server.client.responses.create(
        input="Hello",
        tools=[{"type": "function", **tool["function"]} for tool in TOOLS],
        tool_choice={"type": "function", "name": "g"},
        extra_body=extra,
    ).output
    assert (item.name, item.arguments) == ("g", call.function.arguments)
    (block,) = messages.create(
        model="tiny",
        messages=HELLO,
        max_tokens=900,
        tools=[{"name": name, "input_schema": SCHEMA} for name in "fg"],
        tool_choice={"type": "tool", "name": "g"},
        extra_body=extra,
    ).content
    assert (block.name, block.input) == ("g", json.loads(call.function.arguments))


def test_the_logprobs_of_a_response(server):
    extra = {"seed": 3, "regex": "[a-z]{12}"} | NO_THINKING
    choice = chat(server, logprobs=True, top_logprobs=2, extra_body=extra).choices[0]
    *expected, _ = choice.logprobs.content  # the end token is no part of the text
    body = {"input": "Hello", "top_logprobs": 2, "stream": True} | extra
    events = RESPONSES_EVENTS.validate_python(named_events(server.call("/v1/responses", body)[1]))
    streamed = [item for e in events if e.type.endswith("text.delta") for item in e.logprobs]
    for items in (streamed, events[-1].response.output[0].content[0].logprobs):
        assert [(item.token, len(item.top_logprobs)) for item in items] == [
            (item.token, 2) for item in expected
        ]
        assert [i.logprob for i in items] == pytest.approx([i.logprob for i in expected], abs=2e-4)


def test_prompt_logprobs_are_those_of_an_echo(server):
    fields = {"model": "tiny", "prompt": [64, 65, 66], "max_tokens": 1}
    echo = server.client.completions.create(**fields, echo=True, logprobs=0).choices[0].logprobs
    (choice,) = server.client.completions.create(
        **fields, extra_body={"prompt_logprobs": 1}
    ).choices
    first, second, third = choice.prompt_logprobs
    assert (choice.logprobs, first) == (None, None)
    scores = [second["65"]["logprob"], third["66"]["logprob"]]
    assert scores == pytest.approx(echo.token_logprobs[1:3], abs=2e-4)
    reply = chat(server, max_tokens=1, extra_body={"prompt_logprobs": 0})
    assert len(reply.prompt_logprobs) == reply.usage.prompt_tokens


def test_a_wrong_key_gets_anthropics_error(server):
    client = anthropic.Anthropic(base_url=server.url, api_key="wrong")
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        client.messages.count_tokens(model="tiny", messages=HELLO)
    assert refusal.value.body["error"]["type"] == "authentication_error"
