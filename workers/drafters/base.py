"""What a drafter is. Verification, paging, sampling and graphs are not its concern."""

from dataclasses import dataclass
from typing import Protocol, TypeVar

from torch import Tensor

from ...configs.shape import TreeShape
from ...kernels.paging import PageTable
from ...kernels.tree import Tree
from ...kernels.truncate import SamplingTable
from ..batch import Batch
from ..pool import KVLayout

State = TypeVar("State")


@dataclass(frozen=True)
class Progress:
    """The entries that the target has just committed. Those past a row's length are padding."""

    batch: Batch
    features: Tensor  # [num_tokens, num_taps * hidden_size]: the target's, at each entry
    next_tokens: Tensor  # [num_tokens]: the token after each entry


@dataclass(frozen=True)
class Roots:
    """Where each row's next tree starts."""

    rows: Tensor  # [num_rows] int32
    tokens: Tensor  # [num_rows] int32
    positions: Tensor  # [num_rows] int32, which is also the number of KV entries before it
    last_entries: Tensor  # [num_rows]: where the entry before it is in the `Progress`
    table: PageTable
    sampling: SamplingTable


class Drafter(Protocol[State]):
    """Runs inside the step's CUDA graph: no host sync, and no shape that depends on a value."""

    taps: tuple[int, ...]  # the target's residual streams that it reads
    kv_layout: KVLayout

    def catch_up(self, progress: Progress, kv: Tensor) -> State:
        """Writes its own KV for the new entries. It is all that runs while speculation is off."""

    def propose(self, state: State, roots: Roots, shape: TreeShape, kv: Tensor) -> Tree:
        """The next trees. It may use `shape.num_draft_slots` entries from each root's on."""
