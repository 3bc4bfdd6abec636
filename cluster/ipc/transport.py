"""ZeroMQ sockets for msgpack messages. They bypass Ray, whose calls outlast a short step."""

from dataclasses import dataclass, field
from types import UnionType
from typing import Any, Generic, TypeVar, cast

import msgspec
import zmq

T = TypeVar("T")


@dataclass(frozen=True)
class Endpoint:
    """Where a socket listens. Connecting takes `key`, which travels only by Ray or a pipe."""

    address: str
    key: bytes = field(repr=False)


def host_and_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(context: zmq.Context, kind: int, host: str) -> tuple[Any, Endpoint]:
    socket = _open_socket(context, kind, is_ipv6=":" in host)
    key, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_server = True
    socket.bind(f"tcp://{host_and_port(host, '*')}")
    return socket, Endpoint(socket.last_endpoint.decode(), key)


def open_dealer(context: zmq.Context, endpoint: Endpoint) -> Any:
    """A socket that is ready to connect to `endpoint`."""
    socket = _open_socket(context, zmq.DEALER, is_ipv6="[" in endpoint.address)
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = endpoint.key
    return socket


def _open_socket(context: zmq.Context, kind: int, is_ipv6: bool) -> Any:
    """A socket with unbounded queues, so it neither drops a message nor blocks its sender."""
    socket = context.socket(kind)
    socket.sndhwm = socket.rcvhwm = socket.linger = 0
    socket.ipv6 = is_ipv6
    return socket


class Channel(Generic[T]):
    """One end of a connection between two processes, which receives messages of type T."""

    def __init__(self, socket: zmq.Socket, incoming: type[T] | UnionType) -> None:
        self.socket = socket
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(incoming)

    def send(self, message: object) -> None:
        self.socket.send(msgspec.msgpack.encode(message))

    def recv(self) -> T:
        return self._decoder.decode(self.socket.recv())

    def poll(self) -> bool:
        return has_message(self.socket)


def has_message(socket: zmq.Socket) -> bool:
    return bool(cast(int, socket.getsockopt(zmq.EVENTS)) & zmq.POLLIN)
