"""Typed messages between processes. They bypass Ray, whose calls take longer than a small step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import msgspec
import zmq

T = TypeVar("T")


class Abort(msgspec.Struct, frozen=True, array_like=True, tag="abort"):
    id: str


@dataclass(frozen=True)
class Endpoints:
    """Unix sockets, in a folder that only this user can enter."""

    requests: str  # API <-> router
    steps: str  # router <-> rank

    @classmethod
    def inside(cls, folder: Path) -> "Endpoints":
        return cls(f"ipc://{folder}/requests", f"ipc://{folder}/steps")


def open_socket(context: zmq.Context, kind: int) -> Any:
    """A socket that neither drops a message nor blocks its sender."""
    socket = context.socket(kind)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    return socket


class Channel(Generic[T]):
    """One end of a link between two processes, which receives messages of type T."""

    def __init__(self, socket: zmq.Socket, incoming: type[T]) -> None:
        self.socket = socket
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def send(self, message: msgspec.Struct) -> None:
        self.socket.send(msgspec.msgpack.encode(message))

    def receive(self) -> T:
        return self._decoder.decode(self.socket.recv())


def has_message(socket: zmq.Socket) -> bool:
    return bool(cast(int, socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN)
