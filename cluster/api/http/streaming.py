"""JSON responses, whole or as server-sent events (SSE).

Logprobs can make one response a gigabyte. So an iterator may stand for an array: its items are
made and encoded one at a time, and other streams get a turn between them.
"""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator, Mapping
from contextlib import aclosing
from functools import partial
from itertools import chain
from typing import Any

import msgspec
from fastapi import Response
from fastapi.responses import StreamingResponse

from outrider.cluster.api.http.body import Json
from outrider.cluster.api.http.errors import openai_error
from outrider.cluster.frontend.output_processor import RequestState

_BYTES_PER_TURN = 2**16


class Writer:
    """Writes one request's output in a protocol's format, whole or as events."""

    names_events = False  # if so, each has an `event:` line with its type, and no [DONE] follows

    def __init__(self, states: list[RequestState]) -> None:
        self.states = states

    def headers(self) -> dict[str, str]:
        return {"X-Request-Id": self.states[0].id}

    def notices(self) -> Json:
        """Our own keys, for the response or its first event, where there is something to say."""
        keywords = self.states[0].not_enforced
        return {"not_enforced": keywords} if keywords else {}

    def whole(self) -> Any:
        raise NotImplementedError

    def first_events(self) -> Iterable[Json]:
        return ()

    def events(self, index: int, text: str) -> Iterable[Json]:
        """The events for the new text of one choice."""
        raise NotImplementedError

    def last_events(self) -> Iterable[Json]:
        return ()

    def error_events(self, error: Exception) -> Iterable[Json]:
        return [openai_error(error)]


async def json_response(content: Any, headers: Mapping[str, str] | None = None) -> Response:
    chunks = [chunk async for chunk in _in_turns(_encode(content))]
    if len(chunks) == 1:
        return Response(chunks[0], 200, headers, "application/json")
    headers = {**(headers or {}), "Content-Length": str(sum(map(len, chunks)))}
    return StreamingResponse(_in_turns(chunks), 200, headers, "application/json")


def event_stream(updates: AsyncGenerator[dict[int, str], None], writer: Writer) -> Response:
    """Streams the events that `writer` makes of each choice's new text."""

    async def body() -> AsyncGenerator[bytes, None]:
        last_events: list[Json] = []
        try:
            async with aclosing(updates):
                async for chunk in _in_turns(encode(writer.first_events())):
                    yield chunk
                async for texts in updates:
                    # A list, since the requests move on during the turns.
                    events = [event for item in texts.items() for event in writer.events(*item)]
                    if all(state.finish_reason for state in writer.states):
                        last_events += events  # which saves a write
                        continue
                    async for chunk in _in_turns(encode(events)):
                        yield chunk
            last_events += writer.last_events()
        except Exception as error:
            last_events += writer.error_events(error)
        async for chunk in _in_turns(chain(encode(last_events), ending)):
            yield chunk

    encode = partial(_encode_events, are_named=writer.names_events)
    ending = [] if writer.names_events else [b"data: [DONE]\n\n"]
    return StreamingResponse(body(), headers=writer.headers(), media_type="text/event-stream")


async def _in_turns(pieces: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _BYTES_PER_TURN:
            yield bytes(chunk)
            chunk.clear()
            await asyncio.sleep(0)
    if chunk:
        yield bytes(chunk)


def _encode_events(events: Iterable[Json], are_named: bool) -> Iterator[bytes]:
    for event in events:
        yield f"event: {event['type']}\ndata: ".encode() if are_named else b"data: "
        yield from _encode(event)
        yield b"\n\n"


def _encode(value: Any) -> Iterable[bytes]:
    try:
        return [msgspec.json.encode(value)]
    except TypeError:  # it holds an iterator
        return _encode_object(value) if isinstance(value, dict) else _encode_array(value)


def _encode_object(fields: Json) -> Iterator[bytes]:
    yield b"{"
    for index, (name, value) in enumerate(fields.items()):
        yield b"," * bool(index) + msgspec.json.encode(name) + b":"
        yield from _encode(value)
    yield b"}"


def _encode_array(items: Iterable[Any]) -> Iterator[bytes]:
    yield b"["
    for index, item in enumerate(items):
        yield b"," * bool(index)
        yield from _encode(item)
    yield b"]"
