"""Each library, with its default settings, makes a forced tool call and sends back its result.

They need `pip install -e '.[clients]'`. The model is tiny and random, so only a grammar makes it
call a tool, and its last answer is noise.
"""

import asyncio
import json
import socket
from typing import Literal

import anthropic
import pytest

from tests.support.scripted_api import TEMPLATE
from tests.support.servers import Server, wait_until

pytestmark = pytest.mark.slow
QUESTION, RESULT, KEY = "How is the weather?", "It is sunny", "open-sesame"
ASKED = [{"role": "user", "content": QUESTION}]
CITIES = ("Oslo", "Lima")
SCHEMA = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
SCHEMA["additionalProperties"] = False
CONTEXT = 4096
OPENAI_ADDRESSES = ("OPENAI_BASE_URL", "OPENAI_API_BASE", "HOSTED_VLLM_API_BASE")
ANTHROPIC_ADDRESSES = ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "ANTHROPIC_API_URL")
OFFLINE = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_TELEMETRY": "False",
}


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Tells the weather."""
    assert city in CITIES
    return RESULT


@pytest.fixture(scope="module")
def running_server(tmp_path_factory, thinker, head):
    folder = tmp_path_factory.mktemp("server")
    # No thought: the model would seldom end one.
    (folder / "own.jinja").write_text("{% set enable_thinking = false %}" + TEMPLATE)
    flags = f"--model-path {thinker} --served-model-name tiny --chat-template own.jinja"
    flags += f" --device cpu --dtype float32 --context-length {CONTEXT} --log-requests"
    flags += f" --speculative-draft-model-path {head} --speculative-num-steps 3"
    with Server(folder, *flags.split(), key=KEY) as server:
        yield server.wait_until_ready()


@pytest.fixture(autouse=True)
def server(running_server, monkeypatch):
    """Sets all that a user would: the address and the key. The libraries are imported after."""
    variables = dict.fromkeys(OPENAI_ADDRESSES, f"{running_server.url}/v1")
    variables |= dict.fromkeys(ANTHROPIC_ADDRESSES, running_server.url)
    variables |= {f"{name}_API_KEY": KEY for name in ("OPENAI", "ANTHROPIC", "HOSTED_VLLM")}
    for name, value in (OFFLINE | variables).items():
        monkeypatch.setenv(name, value)

    def only_loopback(host, *arguments, look_up=socket.getaddrinfo, **options):
        assert host in ("127.0.0.1", b"127.0.0.1"), f"a library has tried to reach {host}"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    return running_server


@pytest.fixture
def result_reaches_the_model(server):
    before = server.log.read_text().count(RESULT)
    yield
    wait_until(lambda: server.log.read_text().count(RESULT) > before)


@pytest.mark.usefixtures("result_reaches_the_model")
@pytest.mark.parametrize("stream", [False, True])
def test_openai(server, stream):
    def respond(**fields):
        fields |= {
            "model": "tiny",
            "tools": [{"type": "function", "name": "weather", "parameters": SCHEMA}],
        }
        if not stream:
            return server.client.responses.create(**fields)
        with server.client.responses.stream(**fields) as events:
            return list(events)[-1].response

    first = respond(input=QUESTION, tool_choice={"type": "function", "name": "weather"})
    (call,) = first.output
    result = {"type": "function_call_output", "call_id": call.call_id}
    result["output"] = weather(**json.loads(call.arguments))
    assert respond(input=[result], previous_response_id=first.id).usage.output_tokens


@pytest.mark.usefixtures("result_reaches_the_model")
@pytest.mark.parametrize("stream", [False, True])
def test_anthropic(stream):
    messages = anthropic.Anthropic().messages

    def respond(turns, **fields):
        fields |= {"model": "tiny", "messages": turns, "max_tokens": 500}
        fields["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
        if not stream:
            return messages.create(**fields)
        with messages.stream(**fields) as events:
            return events.get_final_message()

    first = respond(ASKED, tool_choice={"type": "tool", "name": "weather"})
    (call,) = first.content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    assert first.stop_reason == "tool_use"
    assert respond(ASKED + turns).usage.output_tokens


@pytest.mark.usefixtures("result_reaches_the_model")
@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents(stream):
    agents = pytest.importorskip("agents")
    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        "forecaster",
        instructions="Be brief",
        model="tiny",
        tools=[agents.function_tool(weather)],
        model_settings=agents.ModelSettings(tool_choice="weather"),
    )

    async def run():
        if not stream:
            return await agents.Runner.run(agent, QUESTION)
        result = agents.Runner.run_streamed(agent, QUESTION)
        async for _ in result.stream_events():
            pass
        return result

    kinds = [item.type for item in asyncio.run(run()).new_items]
    assert kinds == ["tool_call_item", "tool_call_output_item", "message_output_item"]


@pytest.mark.usefixtures("result_reaches_the_model")
@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(provider):
    pydantic_ai = pytest.importorskip("pydantic_ai")

    def settings(context):
        return {"tool_choice": ["weather"]} if context.run_step == 1 else {}

    agent = pydantic_ai.Agent(f"{provider}:tiny", tools=[weather], model_settings=settings)
    messages = asyncio.run(agent.run(QUESTION)).all_messages()
    kinds = [part.part_kind for message in messages for part in message.parts]
    assert (kinds[:2], kinds[-2:]) == (["user-prompt", "tool-call"], ["tool-return", "text"])


@pytest.fixture(params=["chat", "responses", "messages"])
def langchain_model(request, server):
    if request.param == "messages":
        return pytest.importorskip("langchain_anthropic").ChatAnthropic(model="tiny")
    options = {"use_responses_api": True} if request.param == "responses" else {}
    return pytest.importorskip("langchain_openai").ChatOpenAI(model="tiny", **options)


@pytest.mark.usefixtures("result_reaches_the_model")
def test_langchain(langchain_model):
    tool = pytest.importorskip("langchain_core.tools").tool(weather)
    first, *rest = langchain_model.bind_tools([tool], tool_choice="weather").stream(ASKED)
    reply = sum(rest, first)
    (call,) = reply.tool_calls
    answer = langchain_model.bind_tools([tool]).invoke([*ASKED, reply, tool.invoke(call)])
    assert answer.usage_metadata["output_tokens"]


def test_langchain_knows_a_context_overflow(langchain_model):
    with pytest.raises(pytest.importorskip("langchain_core.exceptions").ContextOverflowError):
        langchain_model.invoke("a" * CONTEXT)


LITELLM_MODELS = ["openai/tiny", "openai/responses/tiny", "hosted_vllm/tiny", "anthropic/tiny"]


@pytest.fixture
def litellm(server):
    return pytest.importorskip("litellm")


@pytest.mark.usefixtures("result_reaches_the_model")
@pytest.mark.parametrize("model", LITELLM_MODELS)
def test_litellm(litellm, model):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    named = {"type": "function", "function": {"name": "weather"}}
    message = litellm.completion(model, ASKED, tools=tools, tool_choice=named).choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id}
    result["content"] = weather(**json.loads(call.function.arguments))
    assert litellm.completion(model, [*ASKED, message, result], tools=tools).usage.completion_tokens


@pytest.mark.parametrize("model", LITELLM_MODELS)
@pytest.mark.parametrize("length", [CONTEXT, 100 * CONTEXT])
def test_litellm_knows_a_context_overflow(litellm, model, length):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(model, [{"role": "user", "content": "a" * length}])
