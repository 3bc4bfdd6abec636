"""The tensor of a paged KV cache on one rank, for full or sliding-window attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from outrider.kernels.attention.metadata import PageTable
from outrider.kernels.speculative.accept import Accepted
from outrider.kernels.speculative.compact_kv import compact
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.messages import NewPages


@dataclass(frozen=True)
class KVView:
    forward_batch: ForwardBatch
    kv: Tensor  # [num_layers, num_planes, num_slots, num_kv_heads, head_dim]

    def layer(self, index: int) -> Tensor:
        return self.kv[index]

    def commit(self, accepted: Accepted, node_indices: Tensor | None = None) -> None:
        if node_indices is not None:
            compact(self.kv, self.forward_batch.slots[node_indices], accepted)
            return
        num_trees, tree_size = len(accepted.lengths), self.forward_batch.parts[0].max_queries
        slots = self.forward_batch.slots[: num_trees * tree_size].view(num_trees, tree_size)
        compact(self.kv, slots, accepted)


@dataclass(frozen=True)
class KVPool:
    table: PageTable
    kv: Tensor

    def view(self, forward_batch: ForwardBatch) -> KVView:
        return KVView(forward_batch.with_page_table(self.table), self.kv)

    def prepare(self, new_pages: Sequence[NewPages]) -> None:
        """Cached KV pages are shared, and never copied."""

    def by_page(self) -> list[tuple[Tensor, int]]:
        return [(self.kv, 2)]


@dataclass(frozen=True)
class KVLayout:
    num_layers: int
    num_kv_heads: int
    head_dim: int
    dtype: torch.dtype
    num_planes: int = 2  # keys and values; MLA's latent is both at once

    @property
    def bytes_per_slot(self) -> int:
        size = self.num_kv_heads * self.head_dim
        return self.num_layers * self.num_planes * size * self.dtype.itemsize

    def gathered_bytes(self, dtype: torch.dtype) -> int:
        """What a slot takes while a copy of it is upcast to `dtype`."""
        num_upcast = 0 if dtype == self.dtype else self.bytes_per_slot // self.dtype.itemsize
        return self.bytes_per_slot + num_upcast * dtype.itemsize

    def allocate(self, num_slots: int, device: torch.device) -> Tensor:
        """Uninitialized: a slot is read only after a write, and a CPU pays only for those used."""
        shape = (self.num_layers, self.num_planes, num_slots, self.num_kv_heads, self.head_dim)
        return torch.empty(shape, dtype=self.dtype, device=device)

    def with_layers(self, num_layers: int) -> "KVLayout":
        return replace(self, num_layers=num_layers)

    def bytes_per_page(self, page_size: int) -> int:
        return page_size * self.bytes_per_slot

    def pool(self, table: PageTable, num_pages: int) -> KVPool:
        kv = self.allocate(num_pages * table.page_size, table.pages.device)
        kv.view(torch.uint8)[:, :, : table.page_size] = 0  # the scratch page: timed steps read it
        return KVPool(table, kv)

    def temporary_view(self, forward_batch: ForwardBatch) -> KVView:
        """For whole texts that fill the first slots. Nothing is kept, so the layers share one."""
        slots = forward_batch.slots
        kv = self.with_layers(1).allocate(len(slots), slots.device)
        return KVView(forward_batch, kv.expand(self.num_layers, *kv.shape[1:]))
