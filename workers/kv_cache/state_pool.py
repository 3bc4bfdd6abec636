"""The recurrent group's tensors on one rank: a state and a convolution's inputs in each slot."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.configs.cache_kind import RECURRENT_BLOCK
from outrider.kernels.attention.metadata import PageTable
from outrider.kernels.recurrent.conv import commit_conv
from outrider.kernels.recurrent.recurrence import Updates
from outrider.kernels.recurrent.tree import commit_states
from outrider.kernels.speculative.accept import Accepted
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.messages import SCRATCH_PAGE, NewPages


class TreeRecords(NamedTuple):
    """What verifying keeps of every tree node, so that any path can be committed."""

    conv_inputs: Tensor  # [..., num_nodes, num_channels]
    updates: Updates


class LayerStates(NamedTuple):
    conv: Tensor  # [num_slots, conv_width - 1, num_channels]
    states: Tensor  # [num_slots, num_heads, value_dim, key_dim] float32
    records: TreeRecords | None  # if the batch has trees of several nodes


@dataclass(frozen=True)
class StateView:
    forward_batch: ForwardBatch
    pool: "StatePool"
    records: TreeRecords | None  # of every layer

    def layer(self, index: int) -> LayerStates:
        own = self.records and TreeRecords(
            self.records.conv_inputs[index], Updates(*(x[index] for x in self.records.updates))
        )
        return LayerStates(self.pool.conv[index], self.pool.states[index], own)

    def commit(self, accepted: Accepted, node_indices: Tensor | None = None) -> None:
        assert self.records
        assert node_indices is None
        trees = self.forward_batch.parts[0]
        commit_conv(self.pool.conv, self.records.conv_inputs, trees, accepted)
        commit_states(self.pool.states, self.records.updates, trees, accepted)


@dataclass(frozen=True)
class StatePool:
    table: PageTable
    conv: Tensor  # [num_layers, num_slots, conv_width - 1, num_channels]
    states: Tensor  # [num_layers, num_slots, num_heads, value_dim, key_dim] float32

    def view(self, forward_batch: ForwardBatch) -> StateView:
        parts = tuple(replace(part, table=self.table) for part in forward_batch.parts)
        has_trees = parts[0].ancestors is not None and parts[0].max_queries > 1
        records = self._empty_records(len(parts[0]) * parts[0].max_queries) if has_trees else None
        return StateView(replace(forward_batch, parts=parts), self, records)

    def prepare(self, new_pages: Sequence[NewPages]) -> None:
        """Starts each request that hit the prefix cache from a copy of its snapshot."""
        for new in new_pages:
            if new.copy_of not in (None, new.pages[0]):
                for tensor in (self.conv, self.states):
                    tensor[:, new.pages[0]] = tensor[:, new.copy_of]

    def by_page(self) -> list[tuple[Tensor, int]]:
        return [(self.conv, 1), (self.states, 1)]

    def _empty_records(self, num_nodes: int) -> TreeRecords:
        num_layers, _, num_heads, value_dim, key_dim = self.states.shape
        nodes, num_channels = (num_layers, num_nodes), self.conv.shape[-1]
        num_key_heads = (num_channels - num_heads * value_dim) // (2 * key_dim)
        updates = Updates(
            keys=self.conv.new_empty(*nodes, num_key_heads, key_dim),
            values=self.states.new_empty(*nodes, num_heads, value_dim),
            log_decays=self.states.new_empty(*nodes, num_heads),
        )
        return TreeRecords(self.conv.new_empty(*nodes, num_channels), updates)


@dataclass(frozen=True)
class StateLayout:
    num_layers: int
    conv_shape: tuple[int, int]
    state_shape: tuple[int, int, int]
    dtype: torch.dtype  # of the convolution's inputs

    def with_layers(self, num_layers: int) -> "StateLayout":
        return replace(self, num_layers=num_layers)

    def bytes_per_page(self, page_size: int) -> int:
        conv_bytes = torch.Size(self.conv_shape).numel() * self.dtype.itemsize
        return self.num_layers * (conv_bytes + 4 * torch.Size(self.state_shape).numel())

    def pool(self, table: PageTable, num_pages: int) -> StatePool:
        """Uninitialized: a request of length 0 does not read its slot."""
        slots, device = (self.num_layers, num_pages), table.pages.device
        conv = torch.empty(*slots, *self.conv_shape, dtype=self.dtype, device=device)
        states = conv.new_empty(*slots, *self.state_shape, dtype=torch.float32)
        conv[:, SCRATCH_PAGE] = states[:, SCRATCH_PAGE] = 0  # padding may read it
        return StatePool(table, conv, states)

    def temporary_view(self, forward_batch: ForwardBatch) -> StateView:
        """For whole texts. No sequence has a slot, so nothing is kept."""
        (part,) = forward_batch.parts
        size = (len(part.table.pages), part.max_queries // RECURRENT_BLOCK + 1)
        table = PageTable(part.rows.new_full(size, SCRATCH_PAGE), RECURRENT_BLOCK)
        return self.pool(table, 1).view(forward_batch)
