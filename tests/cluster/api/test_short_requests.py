"""What spares an API server's time on a short request: no thread, and fewer writes."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from outrider.cluster.api.http.streaming import Writer, event_stream
from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.configs.errors import RequestError
from tests.cluster.api.test_features import HELLO, SCHEMA, TOOLS
from tests.support.scripted_api import ScriptedApi

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PROMPTS = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "Hello"}}
SLOW = [
    {"user": "a" * 2048},
    {"n": 2},
    {"response_format": {"type": "json_object"}},
    {"json_schema": SCHEMA},
    {"regex": "a"},
    {"ebnf": 'root ::= "a"'},
    {"guided_choice": ["a"]},
    {"structured_outputs": {"json_object": True}},
]


@pytest.fixture
def stays_on_the_loop(scripted, monkeypatch):
    """Whether a request is preprocessed in the event loop's thread."""

    def post(path, fields):
        loops = []

        def process_choices(*args, **kwargs):
            loops.append(asyncio._get_running_loop())
            raise RequestError("far enough")

        monkeypatch.setattr(InputProcessor, "process_choices", process_choices)
        assert "far enough" in scripted.http.post(path, json=PROMPTS[path] | fields).text
        return loops != [None]

    return post


@pytest.mark.parametrize("path", PROMPTS)
def test_a_short_request_takes_no_thread(stays_on_the_loop, path):
    assert stays_on_the_loop(path, {})


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        *((path, fields) for path in PROMPTS for fields in SLOW),
        (CHAT, {"tools": TOOLS}),
        (COMPLETIONS, {"prompt": ["a", "b"]}),
    ],
)
def test_what_may_take_long_does(stays_on_the_loop, path, fields):
    assert not stays_on_the_loop(path, fields)


def test_a_short_request_is_refused_by_a_full_queue(scripted, monkeypatch):
    monkeypatch.setattr(scripted._model, "requests", range(10**6))
    assert scripted.http.post(COMPLETIONS, json=PROMPTS[COMPLETIONS]).status_code == 429


class TextWriter(Writer):
    def events(self, index, text):
        return [text]

    def last_events(self):
        return ["usage"]

    def error_events(self, error):
        return [str(error)]


@pytest.mark.parametrize(("error", "last"), [(None, "usage"), (ValueError("failed"), "failed")])
def test_the_last_text_shares_a_write_with_the_streams_end(error, last):
    states = [SimpleNamespace(id="a", finish_reason=None) for _ in range(2)]

    async def updates():
        yield {0: "a", 1: "b"}
        for index, state in enumerate(states):
            state.finish_reason = "stop"
            yield {index: f"end {index}"}
        if error:
            raise error

    async def writes():
        return [chunk async for chunk in event_stream(updates(), TextWriter(states)).body_iterator]

    def sse(*events):
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events).encode()

    ending = sse("end 1", last) + b"data: [DONE]\n\n"
    assert asyncio.run(writes()) == [sse("a", "b"), sse("end 0"), ending]


def test_api_servers_with_one_seed_share_no_request_id(thinker):
    def ids():
        api = ScriptedApi(thinker, seed=1)
        for _ in range(3):
            api.http.post(COMPLETIONS, json=PROMPTS[COMPLETIONS])
            yield api.request.id

    assert len({*ids(), *ids()}) == 6
