"""Control calls: commands that go from the API to every rank of every replica, with a reply.

An engine core runs one between two steps, with none in flight. So all of its ranks see the command
after the same plan, and it may change what a step reads, or run a collective.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from msgspec import Struct

from outrider.configs.errors import RequestError
from outrider.workers.messages import RecordedText

PauseMode = Literal["retract", "in_place"]  # running requests are preempted, or keep their KV
Selector = Literal["all", "target", "draft"]  # "all" is the target and its own MTP layer
MemoryTag = Literal["weights", "kv_cache", "cuda_graph"]
MEMORY_TAGS: tuple[MemoryTag, ...] = get_args(MemoryTag)
WEIGHTS_ARE_RELEASED = "the weights' memory is released: resume it before an update"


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


class Pause(Struct, frozen=True, tag=True):
    """Stops the engine core's steps. With no mode, they continue."""

    mode: PauseMode | None


class ReleaseMemory(Struct, frozen=True, tag=True):
    """Frees GPU memory. No step runs until all of it is resumed."""

    tags: tuple[MemoryTag, ...]


class ResumeMemory(Struct, frozen=True, tag=True):
    tags: tuple[MemoryTag, ...]


def memory_tags(given: Collection[str] | None) -> tuple[MemoryTag, ...]:
    """A user's tags, or all if there are none."""
    if given and (isinstance(given, str) or not set(given) <= set(MEMORY_TAGS)):
        raise RequestError(f"tags must be a list of some of {', '.join(MEMORY_TAGS)}")
    return tuple(tag for tag in MEMORY_TAGS if not given or tag in given)


class JoinGroup(Struct, frozen=True, tag=True):
    """Joins a trainer's process group, at the store on `address` and `port`."""

    address: str
    port: int
    rank_offset: int  # the place in it of the replica's first rank
    world_size: int
    name: str
    backend: str


class LeaveGroup(Struct, frozen=True, tag=True):
    name: str


class TensorSpec(Struct, frozen=True, array_like=True):
    name: str
    dtype: str
    shape: list[int]


class StageBroadcast(Struct, frozen=True, tag=True):
    """Receives tensors from the trainer and checks them, for a `Commit` or a `Discard`."""

    group: str
    tensors: list[TensorSpec]
    selector: Selector = "all"


class StageFolder(Struct, frozen=True, tag=True):
    """The same for a whole checkpoint. A rank replies with a fingerprint of the files."""

    path: str
    selector: Selector = "all"


class StageTensors(Struct, frozen=True, tag=True):
    """The same for tensors in this process, or in one safetensors file."""

    source: dict[str, Any] | str
    selector: Selector = "all"


Stage = StageBroadcast | StageFolder | StageTensors


def may_be_partial(stage: Stage) -> bool:
    """Whether it may be one of several calls that update the target."""
    return not isinstance(stage, StageFolder) and stage.selector != "draft"


class WeightVersion(Struct, frozen=True):
    name: str  # the trainer's, which need not change
    number: int = 0  # of the target's updates so far
    folder: str | None = None  # from which a new replica can load it
    fingerprints: frozenset[str] = frozenset()  # of that folder, as each node saw it
    selector: Selector = "all"  # that it was loaded with

    def after(
        self, stage: Stage, name: str | None, fingerprints: frozenset[str] = frozenset()
    ) -> "WeightVersion":
        if stage.selector == "draft":  # which changes no output
            return self
        folder = stage.path if isinstance(stage, StageFolder) else None
        name = self.name if name is None else str(name)  # a trainer may pass its step's number
        return WeightVersion(name, self.number + 1, folder, fingerprints, stage.selector)

    def is_left_mixed(self, refused: Stage, number_at_pause: int | None) -> bool:
        """Whether earlier calls of this pause have loaded part of an update that is now broken.

        slime sends no bracket, so its pause stands for one.
        """
        has_changed = number_at_pause is not None and self.number > number_at_pause
        return has_changed and not self.folder and may_be_partial(refused)


class Commit(Struct, frozen=True, tag=True):
    """Loads what is staged, if anything, and drops all KV that old weights computed."""

    version: WeightVersion


class Discard(Struct, frozen=True, tag=True):
    """Drops what is staged. With `invalidates`, no step runs until every tensor has come again."""

    invalidates: bool = False


class StartTraining(Struct, frozen=True, tag=True):
    """Fits the drafter in training to the traffic, before its first step."""

    texts: list[RecordedText]


class TrainDraft(Struct, frozen=True, tag=True):
    """One optimizer step of that drafter, which is called the candidate."""

    texts: list[RecordedText]


class CompareDrafts(Struct, frozen=True, tag=True):
    """A rank replies with `DraftScores` for its share of the texts."""

    texts: list[RecordedText]


class DraftScores(NamedTuple):
    """The verify steps that each drafter would need for so many tokens, drafting chains."""

    num_tokens: int
    served_steps: int
    candidate_steps: int


class SwapDraft(Struct, frozen=True, tag=True):
    """Loads the candidate's weights into the drafter that serves, and saves them."""


TrainingCommand = StartTraining | TrainDraft | CompareDrafts | SwapDraft
WeightCommand = JoinGroup | LeaveGroup | Stage | Commit | Discard
SleepCommand = Pause | ReleaseMemory | ResumeMemory
Command = FlushCache | StartProfile | StopProfile | SleepCommand | WeightCommand | TrainingCommand


# These two are dataclasses so that they travel as maps, which tells them from a step's arrays.


@dataclass(frozen=True)
class ControlCall:
    command: Command


@dataclass(frozen=True)
class ControlReply:
    """One rank's answer. With an `error`, the rank refused the command and can go on."""

    value: str | None = None
    error: str | None = None
    num_missing: int = 0  # tensors that it needs before it can serve
    scores: DraftScores | None = None
    released: frozenset[MemoryTag] = frozenset()  # memory that it needs back before it can serve
