"""The traffic of `outrider bench --workloads`: the sizes of requests that users bring."""

from typing import NamedTuple, Self


class RequestSizes(NamedTuple):
    num_own_tokens: int  # of the prompt, after the shared ones
    num_new_tokens: int
    requests_per_stream: int
    num_shared_tokens: int = 0  # a prefix of every prompt, which is cached before the run

    @property
    def length(self) -> int:
        return self.num_shared_tokens + self.num_own_tokens + self.num_new_tokens


KINDS = {
    "chat": RequestSizes(1024, 256, 2),
    "rag": RequestSizes(8192, 256, 1),
    "long": RequestSizes(30_000, 128, 1),
    "agent": RequestSizes(256, 128, 2, num_shared_tokens=16_000),
    "burst": RequestSizes(32, 8, 8),
}
STANDARD = ("chat-1", "chat-16", "chat-96", "rag-1", "rag-16", "long-1", "agent-64", "burst-128")


class Workload(NamedTuple):
    kind: str
    num_streams: int

    @classmethod
    def parse(cls, name: str) -> Self:
        kind, _, count = str(name).partition("-")
        if not (kind in KINDS and count.isdecimal() and int(count)):
            raise ValueError(f"{name!r} is not like chat-16, with one of {', '.join(KINDS)}")
        return cls(kind, int(count))
