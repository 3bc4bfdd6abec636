"""Seeded random bodies. Each is served or refused, and none meets an error of the server's."""

import copy
import json
import random
from collections import Counter

import pytest

from tests.cluster.api.test_features import FORMAT, TOOLS, events
from tests.support.scripted_api import named_events

pytestmark = pytest.mark.xdist_group("api")

CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
MESSAGES = [
    {"role": "system", "content": "Be brief"},
    {"role": "user", "content": [{"type": "text", "text": "Hi<|end|>"}], "name": "ann"},
    {"role": "assistant", "content": None, "tool_calls": [CALL], "reasoning_content": "So"},
    {"role": "tool", "content": "ok", "tool_call_id": "1"},
]
SAMPLING = {"temperature": 0.5, "top_p": 0.9, "top_k": 5, "min_p": 0.1, "n": 2, "stop": ["ab"]}
SAMPLING |= {"logit_bias": {"9": 1}, "stop_token_ids": [3], "repetition_penalty": 1.1}
SAMPLING |= {"regex": "[ab]+", "no_stop_trim": True, "skip_special_tokens": False}
OPENAI = SAMPLING | {"seed": 1, "stream": True, "rid": "r", "min_tokens": 1, "return_runs": True}
OPENAI |= {"stream_options": {"include_usage": True}, "response_format": FORMAT}
OPENAI |= {"structured_outputs": {"choice": ["a"]}, "model": "tiny", "metadata": {}}
OPENAI |= {"prediction": {"content": "ab"}, "return_token_ids": True, "prompt_logprobs": 1}
OPENAI |= {"truncate_prompt_tokens": 2, "priority": 1, "cache_salt": "a"}
CHAT = {"tools": TOOLS, "tool_choice": "required", "logprobs": True, "top_logprobs": 2}
CHAT |= {"chat_template_kwargs": {"enable_thinking": True}, "continue_final_message": True}
GENERATE = {"stream": True, "rid": "r", "return_logprob": True, "logprob_start_len": 0}
GENERATE |= {"token_ids_logprob": [1], "return_hidden_states": True, "input_ids": [[1], [2]]}
ITEMS = [
    {"role": "developer", "content": [{"type": "input_text", "text": "Hi<|end|>"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "So"}]},
    {"type": "function_call", "call_id": "1", **CALL["function"]},
    {"type": "function_call_output", "call_id": "1", "output": "ok"},
]
FUNCTION = {"type": "function", **TOOLS[0]["function"]}
RESPONSES = {"tools": [FUNCTION, {"type": "namespace", "name": "n", "tools": [FUNCTION]}]}
RESPONSES |= {"tool_choice": {"type": "allowed_tools", "tools": []}, "top_logprobs": 2, "rid": "r"}
RESPONSES |= {"text": {"format": {"type": "json_schema", **FORMAT["json_schema"]}}, "stream": True}
RESPONSES |= {"previous_response_id": "r", "reasoning": {"effort": "low"}, "truncation": "auto"}
RESPONSES |= {"instructions": "Be brief", "metadata": {"a": "b"}}
USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
TURNS = [
    {"role": "assistant", "content": [{"type": "thinking", "thinking": "So"}, USE]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "ok"}]},
    {"role": "assistant", "content": "Well"},
]
ANTHROPIC = {"tools": [{"name": "f", "input_schema": FUNCTION["parameters"]}], "stream": True}
ANTHROPIC |= {"tool_choice": {"type": "any"}, "system": [{"type": "text", "text": "Be brief"}]}
ANTHROPIC |= {"thinking": {"type": "enabled", "budget_tokens": 1}, "stop_sequences": ["a"]}
# For each route, the fields that it needs and those that it may have.
ROUTES = {
    "/v1/chat/completions": ({"messages": MESSAGES}, OPENAI | CHAT),
    "/v1/completions": ({"prompt": ["Hi", [1, 2]]}, OPENAI | {"echo": True, "logprobs": 1}),
    "/generate": ({"text": ["Hi", "é"], "sampling_params": SAMPLING}, GENERATE),
    "/v1/responses": ({"input": ITEMS}, RESPONSES),
    "/v1/messages": ({"messages": TURNS}, ANTHROPIC),
    "/v1/messages/count_tokens": ({"messages": TURNS}, ANTHROPIC),
    "/tokenize": ({"messages": MESSAGES}, CHAT | {"prompt": "a", "add_special_tokens": True}),
    "/detokenize": ({"tokens": [1, 200]}, {"model": "tiny"}),
    "/abort_request": ({"rid": "r"}, {"abort_all": True}),
}
ODD = [None, True, 0, -1, 1, 3, 259, 260, 2**31, 2**64, -(2**70), 0.5, 1e-320, 1e308, float("nan")]
ODD += ["", " ", "a", "1", "\0", "\ud800", "é" * 99, "{", "{}", "<think>", "<|end|>", "{{ 1 }}"]
ODD += [[], [[]], [None], [""], [0], ["a", 1], {}, {"": {}}, {"type": "text"}, {"1": "a"}]


def mutated(value, rng):
    """`value` with one part replaced, dropped or wrapped."""
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.1:
        return copy.deepcopy(rng.choice([*ODD, [value], [value, value]]))
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value = copy.copy(value)
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return value


def random_request(rng):
    (path,) = rng.choices(list(ROUTES), [5, 3, 3, 4, 4, 0.5, 0.5, 0.3, 0.3])
    needed, optional = ROUTES[path]
    body = needed | dict(rng.sample(list(optional.items()), min(rng.randrange(5), len(optional))))
    for _ in range(rng.choice([0, 1, 1, 2])):
        body = mutated(body, rng)
    if isinstance(body, dict) and path not in (
        "/abort_request",
        "/detokenize",
    ):  # so that answers are short
        body, params = dict(body), body.get("sampling_params") or {}
        if path != "/generate":
            body["max_output_tokens" if path == "/v1/responses" else "max_tokens"] = rng.randrange(
                4
            )
        elif isinstance(params, dict):
            body["sampling_params"] = params | {"max_new_tokens": rng.randrange(4)}
    data = bytearray(json.dumps(body).encode())
    if rng.random() < 0.05:
        data[rng.randrange(len(data))] = rng.choice(b'"\\[]{},\0\xff')
    return path, bytes(data)


@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
def test_no_body_gives_a_server_error(server, count):
    rng, statuses = random.Random(count), Counter()
    for _ in range(count):
        path, data = random_request(rng)
        status, reply = server.call(path, data)
        assert status in (200, 400, 404), (path, data, reply)
        if isinstance(reply, str) and reply:
            parse = named_events if reply.startswith("event:") else events
            assert not any("error" in event for event in parse(reply)), (path, data, reply)
        statuses[status] += 1
    assert min(statuses[200], statuses[400]) > count / 5
    assert "Traceback" not in server.log.read_text()
