"""The finished responses, in the API server's memory, for later requests to refer to."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
from fastapi import HTTPException

from outrider.cluster.api.http.body import Json
from outrider.cluster.frontend.chat_messages import Message


class _Entry(NamedTuple):
    """All in JSON, whose size is known and which the garbage collector does not walk."""

    response: bytes
    history: bytes  # every message before the output, so that no entry needs an older one
    output: tuple[bytes, ...]  # a message for each output item
    stored_at: float

    @property
    def size(self) -> int:
        return len(self.response) + len(self.history) + sum(map(len, self.output))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """An output item's id says where the store has it."""
    return f"{prefix}_{response_id}_{index}"


def split_item_id(id_: str) -> tuple[str, str]:
    response_id, _, index = id_.partition("_")[2].rpartition("_")
    return response_id, index


class ResponseStore:
    """Drops the oldest responses to stay within `max_bytes`. Only the event loop changes it."""

    def __init__(self, max_bytes: int) -> None:
        self._entries: OrderedDict[str, _Entry] = OrderedDict()
        self._max_bytes, self._num_bytes = max_bytes, 0

    def add(self, response: Json, history: list[Message], output: list[Message]) -> None:
        encode = msgspec.json.encode
        entry = _Entry(
            encode(response), encode(history), tuple(map(encode, output)), time.monotonic()
        )
        self.discard(response["id"])  # a client may have used its `rid` before
        if entry.size > self._max_bytes:
            return
        self._entries[response["id"]] = entry
        self._num_bytes += entry.size
        while self._num_bytes > self._max_bytes:
            self.discard(next(iter(self._entries)))

    def response(self, response_id: str) -> bytes:
        return self._entry(response_id).response

    def discard(self, response_id: str) -> None:
        if entry := self._entries.pop(response_id, None):
            self._num_bytes -= entry.size

    def entries(self, response_ids: Iterable[str]) -> list[tuple[str, _Entry]]:
        return [(id_, self._entries[id_]) for id_ in response_ids if id_ in self._entries]

    @classmethod
    def of(cls, entries: Iterable[tuple[str, _Entry]], max_bytes: int) -> "ResponseStore":
        """A store to read from, with the latest entry of each id."""
        store = cls(max_bytes)
        store._entries.update(sorted(entries, key=lambda item: item[1].stored_at))
        return store

    def conversation(self, response_id: str) -> list[Message]:
        """The messages up to and including a response's output."""
        entry = self._entry(response_id)
        return [*msgspec.json.decode(entry.history), *map(msgspec.json.decode, entry.output)]

    def output_message(self, item_id: str) -> Message:
        response_id, index = split_item_id(item_id)
        entry = self._entries.get(response_id)
        by_index = {str(n): message for n, message in enumerate(entry.output if entry else ())}
        if index not in by_index:
            raise self._not_found("item", item_id)
        return msgspec.json.decode(by_index[index])

    def _entry(self, response_id: str) -> _Entry:
        if (entry := self._entries.get(response_id)) is None:
            raise self._not_found("response", response_id)
        return entry

    def _not_found(self, kind: str, id_: str) -> HTTPException:
        message = f"the {kind} {id_!r} is not found: the server keeps the latest {self._max_bytes} "
        message += "bytes of responses (--max-stored-response-bytes), until it restarts"
        return HTTPException(404, message)
