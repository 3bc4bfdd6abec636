"""A stream on each chat protocol outlives a killed rank, and its client notices nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import anthropic
import psutil
import pytest

pytestmark = pytest.mark.slow
LENGTH = 400
ASKED = {"model": "tiny", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": LENGTH}
# The thought ends long after the rank is killed, so its budget has to survive too.
EXTRA = {"seed": 1, "ignore_eos": True, "thinking_token_budget": 350, "logit_bias": {"258": -100}}
EXTRA["chat_template_kwargs"] = {"enable_thinking": True}


def chat_deltas(server):
    for chunk in server.client.chat.completions.create(**ASKED, stream=True, extra_body=EXTRA):
        delta = chunk.choices[0].delta
        yield getattr(delta, "reasoning_content", ""), delta.content


def responses_deltas(server):
    fields = {"model": "tiny", "input": "Hello", "max_output_tokens": LENGTH, "extra_body": EXTRA}
    for number, event in enumerate(server.client.responses.create(**fields, stream=True)):
        assert event.sequence_number == number
        if event.type.endswith(".delta"):
            yield (event.delta, "") if "reasoning" in event.type else ("", event.delta)
    assert event.response.usage.output_tokens == LENGTH


def messages_deltas(server):
    client = anthropic.Anthropic(base_url=server.url, api_key=server.client.api_key, max_retries=0)
    with client.messages.stream(**ASKED, extra_body=EXTRA) as stream:
        for event in stream:
            if event.type in ("thinking", "text"):
                yield getattr(event, "thinking", ""), getattr(event, "text", "")
        assert stream.get_final_message().usage.output_tokens == LENGTH


def read(deltas, on_first=lambda: None):
    first = next(deltas)
    on_first()
    return ["".join(texts) for texts in zip(first, *deltas, strict=True)]


def test_a_stream_on_each_protocol_outlives_a_killed_rank(start_server):
    with start_server("--device cpu --max-running-requests 4 --max-total-tokens 8192") as server:
        expected = read(chat_deltas(server.wait_until_ready()))
        assert all(expected)
        (rank,) = server.info()["ranks"]
        have_begun = threading.Barrier(3, psutil.Process(rank["pid"]).kill, timeout=120)
        streams = [deltas(server) for deltas in (chat_deltas, responses_deltas, messages_deltas)]
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(read, streams, [have_begun.wait] * 3)) == [expected] * 3
        assert "A replica with 3 open requests has failed" in server.log.read_text()
