"""The drafter interface. Verification, paging, sampling and CUDA graphs are done for it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.configs.speculative.resolve import Draft
from outrider.configs.speculative.tree_shape import TreeShape
from outrider.kernels.attention.metadata import PageTable
from outrider.kernels.sampling.topk_topp import SamplingTable
from outrider.kernels.speculative.ngram import Predictions, Texts
from outrider.kernels.speculative.tree import Candidates
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.distributed.groups import Groups
from outrider.workers.kv_cache.interface import CachePool
from outrider.workers.kv_cache.kv_pool import KVLayout
from outrider.workers.layers.embedding import VocabLayers
from outrider.workers.messages import Filters
from outrider.workers.models.decoder import Decoder
from outrider.workers.weights.parameters import Parameters
from outrider.workers.weights.source import Weights


@dataclass(frozen=True)
class Setup:
    """What a drafter is built from, on each rank that drafts."""

    draft: Draft
    device: torch.device
    dtype: torch.dtype
    vocab_size: int  # the target's, as is the next
    hidden_size: int
    target: VocabLayers
    groups: Groups
    num_positions: int
    weights: Weights | None  # of a built-in drafter's checkpoint
    target_decoder: Decoder | None = None  # None on a dedicated draft's ranks
    parameters: Parameters = field(default_factory=Parameters)  # those read from `weights`

    @property
    def folder(self) -> Path | None:
        return self.draft.folder


@dataclass(frozen=True)
class Progress:
    """The tokens that the target has just committed, called entries.

    Each request's accepted tokens are padded to `shape.max_accept_length`.
    """

    forward_batch: ForwardBatch  # the accepted tokens; any prefill chunks are its last part
    features: Tensor  # [num_entries, len(taps) * hidden_size]: the aux hidden states
    next_tokens: Tensor  # [num_entries]: the token after each entry
    first_tokens: Tensor  # [num_chunks]: the token at each chunk's first entry


@dataclass(frozen=True)
class Roots:
    """The root of each request's next tree: its newest token, which has no KV yet."""

    rows: Tensor  # [num_rows] int32
    tokens: Tensor  # [num_rows] int32
    positions: Tensor  # [num_rows] int32, which is also the number of KV slots before it
    last_entries: Tensor  # [num_rows]: the index in `Progress` of the entry before it
    table: PageTable
    sampling: SamplingTable
    filters: Filters  # false if no row has a top-k, top-p or min-p
    history: Tensor  # [num_slots] int32: the token after the one in each KV slot
    predictions: Predictions
    target_pools: Mapping[CacheKind, CachePool] = field(default_factory=dict)  # if on this rank

    @property
    def texts(self) -> Texts:
        return Texts(self.history, self.table, self.rows, self.positions)


class Drafter(ABC):
    """Proposes tokens for the target to verify.

    It runs inside the step's CUDA graph: no host sync, and no tensor shape that depends on a value.
    """

    taps: tuple[int, ...] = ()  # its aux layers: the target's hidden states that it reads
    kv_layout = KVLayout(0, 0, 0, torch.float32)

    def __init__(self, setup: Setup) -> None:  # noqa: B027
        """Loads the drafter's weights, if it has any."""

    def catch_up(self, progress: Progress, kv: Tensor) -> None:  # noqa: B027
        """Writes the drafter's KV for the new entries, in a step that proposes nothing."""

    @abstractmethod
    def propose(self, progress: Progress, roots: Roots, shape: TreeShape, kv: Tensor) -> Candidates:
        """Catches up, and returns scored tree nodes to follow the roots. The best are verified.

        It may write `shape.num_draft_slots` KV slots past each root's.
        """
