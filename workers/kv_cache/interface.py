"""A cache group on one rank: its layout, its pool of tensors, and a forward pass's view of them.

The scheduler decides which request has which pages.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.kernels.attention.metadata import PageTable
from outrider.kernels.speculative.accept import Accepted
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.messages import NewPages


class CacheView(Protocol):
    """A pool as one batch sees it."""

    @property
    def forward_batch(self) -> ForwardBatch:
        """The batch, with this pool's page table."""

    def layer(self, index: int) -> Any:
        """What the group's layer at `index` reads and writes."""

    def commit(self, accepted: Accepted, node_indices: Tensor | None) -> None:
        """Keeps each tree's accepted path, and forgets its other nodes.

        If the trees differ in size, `node_indices` says where each node is in the batch.
        """


CacheViews = Mapping[CacheKind, CacheView]


class CachePool(Protocol):
    def view(self, forward_batch: ForwardBatch) -> CacheView: ...

    def prepare(self, new_pages: Sequence[NewPages]) -> None:
        """Readies the pages that a plan gives out, before its step runs."""

    def by_page(self) -> list[tuple[Tensor, int]]:
        """Its tensors, each with the dimension along which its pages lie."""


class CacheLayout(Protocol):
    """The shape and type of what some layers cache."""

    @property
    def num_layers(self) -> int: ...

    def with_layers(self, num_layers: int) -> "CacheLayout": ...

    def bytes_per_page(self, page_size: int) -> int: ...

    def pool(self, table: PageTable, num_pages: int) -> CachePool: ...

    def temporary_view(self, forward_batch: ForwardBatch) -> CacheView:
        """A cache for one pass over whole texts, as in training."""
