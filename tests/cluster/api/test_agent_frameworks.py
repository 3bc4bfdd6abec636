"""Each library, with its default settings, makes a forced tool call and sends back its result.

They need `pip install -e '.[clients]'`. The model answers "OK" to everything, so only a grammar
makes it call a tool.
"""

import asyncio
import itertools
import json
import socket
from typing import Literal

import anthropic
import pytest
import torch
from safetensors.torch import load_file

from tests.cluster.api.test_features import END_THINK, TERSE
from tests.support import tiny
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


def save_agreeable_model(thinker, folder):
    """Without layers, the next token depends only on the last: `</think>`, O, K, and the end."""
    tensors = {
        name: torch.ones_like(x) if "norm" in name else torch.zeros_like(x)
        for name, x in load_file(thinker / "model.safetensors").items()
    }
    embeddings, logits = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    comma, *letters = (ord(character) - ord("!") for character in ",OK")
    chain = [END_THINK, *letters, tiny.EOS]
    embeddings[:, 0], logits[[*map(int, TERSE), comma], 0] = 1, -9  # so that arguments are short
    for feature, (token, following) in enumerate(itertools.pairwise(chain), 1):
        embeddings[token, feature], logits[following, feature] = 1, 9
    return tiny.edited_copy(thinker, folder, tensors)


@pytest.fixture(scope="module")
def running_server(tmp_path_factory, thinker):
    folder = tmp_path_factory.mktemp("server")
    save_agreeable_model(thinker, folder / "tiny")
    (folder / "own.jinja").write_text("{% set enable_thinking = false %}" + TEMPLATE)
    flags = "--model-path tiny --chat-template own.jinja --device cpu --dtype float32"
    flags += f" --context-length {CONTEXT} --speculative-algorithm NGRAM --speculative-num-steps 3"
    flags += " --log-requests"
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


@pytest.fixture(scope="module")
def loop():
    """One for all tests, since the libraries keep their connections."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def wait_for_result(server):
    """Fails unless the tool's result has been in a prompt since the test began."""
    start = len(server.log.read_text())
    return lambda: wait_until(lambda: RESULT in server.log.read_text()[start:])


@pytest.mark.parametrize("stream", [False, True])
def test_openai(server, stream, wait_for_result):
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
    assert respond(input=[result], previous_response_id=first.id).output_text == "OK"
    wait_for_result()


@pytest.mark.parametrize("stream", [False, True])
def test_anthropic(stream, wait_for_result):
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
    assert respond(ASKED + turns).content[0].text == "OK"
    wait_for_result()


@pytest.mark.parametrize("stream", [False, True])
def test_openai_agents(loop, stream, wait_for_result):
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

    result = loop.run(run())
    assert result.final_output == "OK"
    kinds = [item.type for item in result.new_items]
    assert kinds == ["tool_call_item", "tool_call_output_item", "message_output_item"]
    wait_for_result()


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(loop, provider, wait_for_result):
    pydantic_ai = pytest.importorskip("pydantic_ai")

    def settings(context):
        return {"tool_choice": ["weather"]} if context.run_step == 1 else {}

    agent = pydantic_ai.Agent(f"{provider}:tiny", tools=[weather], model_settings=settings)
    messages = loop.run(agent.run(QUESTION)).all_messages()
    kinds = [part.part_kind for message in messages for part in message.parts]
    assert kinds == ["user-prompt", "tool-call", "tool-return", "text"]
    assert messages[-1].text == "OK"
    wait_for_result()


@pytest.fixture(params=["chat", "responses", "messages"])
def langchain_model(request, server):
    if request.param == "messages":
        return pytest.importorskip("langchain_anthropic").ChatAnthropic(model="tiny")
    options = {"use_responses_api": True} if request.param == "responses" else {}
    return pytest.importorskip("langchain_openai").ChatOpenAI(model="tiny", **options)


def test_langchain(langchain_model, wait_for_result):
    tool = pytest.importorskip("langchain_core.tools").tool(weather)
    first, *rest = langchain_model.bind_tools([tool], tool_choice="weather").stream(ASKED)
    reply = sum(rest, first)
    (call,) = reply.tool_calls
    answer = langchain_model.bind_tools([tool]).invoke([*ASKED, reply, tool.invoke(call)])
    assert answer.text == "OK"
    wait_for_result()


def test_langchain_knows_a_context_overflow(langchain_model):
    with pytest.raises(pytest.importorskip("langchain_core.exceptions").ContextOverflowError):
        langchain_model.invoke("a" * CONTEXT)


LITELLM_MODELS = ["openai/tiny", "openai/responses/tiny", "hosted_vllm/tiny", "anthropic/tiny"]


@pytest.fixture
def litellm(server):
    return pytest.importorskip("litellm")


@pytest.mark.parametrize("model", LITELLM_MODELS)
def test_litellm(litellm, model, wait_for_result):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    named = {"type": "function", "function": {"name": "weather"}}
    message = litellm.completion(model, ASKED, tools=tools, tool_choice=named).choices[0].message
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id}
    result["content"] = weather(**json.loads(call.function.arguments))
    answer = litellm.completion(model, [*ASKED, message, result], tools=tools)
    assert answer.choices[0].message.content == "OK"
    wait_for_result()


@pytest.mark.parametrize("model", LITELLM_MODELS)
@pytest.mark.parametrize("length", [CONTEXT, 100 * CONTEXT])
def test_litellm_knows_a_context_overflow(litellm, model, length):
    with pytest.raises(litellm.ContextWindowExceededError):
        litellm.completion(model, [{"role": "user", "content": "a" * length}])
