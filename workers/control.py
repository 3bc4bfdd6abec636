"""Control calls: commands that go from the API to every rank of every replica, with a reply.

An engine core runs one between two steps, with none in flight. So all of its ranks see the command
after the same plan, and it may change what a step reads, or run a collective.
"""

from dataclasses import dataclass

from msgspec import Struct


class FlushCache(Struct, frozen=True, tag=True):
    """Empties the prefix cache."""


class StartProfile(Struct, frozen=True, tag=True):
    """Starts torch's profiler. With `num_steps`, it stops by itself after so many."""

    folder: str
    num_steps: int | None = None
    with_stack: bool = False
    record_shapes: bool = False


class StopProfile(Struct, frozen=True, tag=True):
    """A rank that was profiling replies with the path of its trace."""


Command = FlushCache | StartProfile | StopProfile


# These two are dataclasses so that they travel as maps, which tells them from a step's arrays.


@dataclass(frozen=True)
class ControlCall:
    command: Command


@dataclass(frozen=True)
class ControlReply:
    """One rank's answer. With an `error`, the rank refused the command and can go on."""

    value: str | None = None
    error: str | None = None
