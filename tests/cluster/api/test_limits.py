"""What the limits allow arrives, and what they refuse costs little."""

import json

import pytest

from outrider.cluster.api.anthropic.protocol import MessagesBody
from outrider.cluster.api.openai.protocol import ChatBody, CompletionBody
from outrider.cluster.api.responses.protocol import ResponsesBody
from outrider.cluster.api.sglang import GenerateBody
from outrider.cluster.api.tokenize import DetokenizeBody, TokenizeBody
from outrider.configs.sampling_params import ReturnParams, SamplingParams
from tests.cluster.api.test_features import HELLO, events
from tests.support.servers import wait_until

pytestmark = pytest.mark.xdist_group("api")
GRPC_LIMIT = 4 * 2**20


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_over_grpcs_limit_arrives(server, stream):
    body = {"input_ids": [1, 2, 3] * 500, "stream": stream, "return_hidden_states": True}
    body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}
    status, reply = server.call("/generate", body | {"sampling_params": {"max_new_tokens": 1}})
    assert status == 200
    meta = (events(reply)[-1] if stream else reply)["meta_info"]
    assert len(json.dumps(meta, separators=(",", ":"))) > GRPC_LIMIT
    assert [len(state) for state in meta["hidden_states"][0]] == [48] * 1500
    assert [top and len(top) for top in meta["input_top_logprobs"]] == [None] + [128] * 1499


def unbounded_collections(schema, path=""):
    if isinstance(schema, dict):
        has_typed_values = schema.get("values_schema", {"type": "any"})["type"] != "any"
        is_collection = schema.get("type") in ("list", "tuple") or has_typed_values
        if is_collection and not schema.get("fail_fast"):
            yield path
        schema = {k: v for k, v in schema.items() if k != "json_schema_input_schema"}
    if isinstance(schema, dict | list):
        for key, item in schema.items() if isinstance(schema, dict) else enumerate(schema):
            yield from unbounded_collections(item, f"{path}/{key}")


BODIES = [ChatBody, CompletionBody, GenerateBody, ResponsesBody, MessagesBody]
BODIES += [TokenizeBody, DetokenizeBody]


@pytest.mark.parametrize("model", [*BODIES, SamplingParams, ReturnParams])
def test_validation_stops_at_a_collections_first_wrong_item(model):
    assert list(unbounded_collections(model.__pydantic_core_schema__)) == []


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        ("/generate", {"input_ids": ["1"] * 300_000}, "input_ids"),
        ("/generate", {"input_ids": [[]] * 600_000}, "strings, arrays and objects"),
        ("/generate", {"input_ids": [1] * 4_200_000}, "over 4194304 values"),
        ("/generate", dict.fromkeys(map(str, range(10_000)), 1), "10000 fields"),
        ("/generate", {"text": "a", "x" * 10**6: 1}, "unknown"),
        ("/v1/completions", {"prompt": "a", "model": "x" * 10**6}, "not served here"),
        ("/v1/completions", {"prompt": "a", "regex": "(" + "x" * 10**5}, "regex"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_is_short(server, path, fields, cause):
    status, reply = server.call(path, fields)
    assert status in (400, 404)
    assert cause in reply["error"]["message"]
    assert len(reply["error"]["message"]) < 600


def test_a_body_may_have_a_byte_order_mark_and_other_encodings_are_named(server):
    text = json.dumps({"messages": HELLO, "max_tokens": 1})
    assert server.call("/v1/chat/completions", text.encode("utf-8-sig"))[0] == 200
    status, reply = server.call("/v1/chat/completions", text.encode("utf-16"))
    assert (status, "'utf-8' codec" in reply["error"]["message"]) == (400, True)


def test_a_choice_that_has_ended_frees_its_queue_place(server):
    endless = {"max_new_tokens": None, "ignore_eos": True}
    batch = {"text": ["a"] * 66, "sampling_params": [endless] + [{"max_new_tokens": 1}] * 65}
    before = server.info()["num_output_tokens"]
    with server.send("/generate", batch):
        wait_until(lambda: server.info()["num_output_tokens"] > before + 65)
        wait_until(lambda: server.info()["requests"] == {"running": 1, "waiting": 0})
        assert server.call("/v1/completions", {"prompt": "a", "max_tokens": 1, "n": 60})[0] == 200
    wait_until(lambda: server.info()["pages"]["held"] == 0)
