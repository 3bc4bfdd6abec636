"""Attention metadata: where the tokens of a flat (varlen) batch live in the paged KV cache.

A request owns one *row* of the page table, vLLM's block table. Its cached tokens have consecutive
*indices*, which that row maps to KV *slots*. A committed token's index is its position. Tree nodes
take the indices after those, so siblings have different indices and the same position.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

# For `do_not_specialize`: these are slices at any offset, and each alignment would compile anew.
UNALIGNED = ("rows_ptr", "cu_seqlens_ptr", "prefix_lengths_ptr")
MAX_SEQUENCES = 1024  # for the kernels that look at a whole batch at once
_BLOCK = 64
_LONG_CHUNK = 512  # fewer queries would not fill a GPU, or repay gathering their keys


@dataclass(frozen=True)
class PageTable:
    pages: Tensor  # [num_rows, max_pages] int32
    page_size: int

    def slots(self, rows: Tensor | int, indices: Tensor) -> Tensor:
        first_slots = self.pages[rows, indices // self.page_size].long() * self.page_size
        return first_slots + indices % self.page_size


@triton.jit
def load_slots(
    row_pages_ptr: tl.tensor, indices: tl.tensor, mask: tl.tensor, PAGE_SIZE: tl.constexpr
) -> tl.tensor:
    indices = indices.to(tl.uint32)  # a signed division takes several instructions more
    # 64 bits, since a slot times its size passes 2^31 in a large pool.
    pages = tl.load(row_pages_ptr + indices // PAGE_SIZE, mask, other=0).to(tl.int64)
    return pages * PAGE_SIZE + indices % PAGE_SIZE


@dataclass(frozen=True)
class HostSequence:
    """One sequence with its slots and its dense mask, for the torch twins."""

    tokens: slice
    key_slots: Tensor  # [num_keys]
    positions: Tensor  # [num_queries]
    visible: Tensor  # [num_queries, num_keys] bool


class HostLengths(NamedTuple):
    """The host's copy of two fields of `AttentionMetadata`. A CUDA graph cannot have one."""

    cu_seqlens: list[int]
    prefix_lengths: list[int]


class LongChunk(NamedTuple):
    tokens: slice
    key_slots: Tensor  # [num_keys]: its prefix's, and then its own


@dataclass(frozen=True)
class AttentionMetadata:
    """The *sequences* of a flat batch: consecutive query tokens that belong to one request.

    Every query sees its request's cached prefix. Past the prefix the mask is causal or, given
    `ancestors`, a tree mask: a query sees the indices whose bits it has set, and bit 0 is the first
    index past the prefix.

    Attention reads the lengths and rows before its PDL wait. So they must be written before the
    projection that makes its queries.
    """

    table: PageTable
    rows: Tensor  # [num_seqs] int32
    cu_seqlens: Tensor  # [num_seqs + 1] int32: FlashAttention's cu_seqlens_q
    prefix_lengths: Tensor  # [num_seqs] int32
    max_queries: int  # FlashAttention's max_seqlen_q
    ancestors: Tensor | None = None  # [num_tokens] int64, the node's own bit included
    num_earlier: int = 0  # tree nodes that earlier draft passes cached past the prefix
    host: HostLengths | None = None  # of prefill chunks

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The tensors, in the order in which the kernels take them."""
        return self.table.pages, self.rows, self.cu_seqlens, self.prefix_lengths, self.ancestors

    def shifted(self) -> "AttentionMetadata":
        """The same queries, one position later."""
        host = self.host
        if host:
            host = HostLengths(host.cu_seqlens, [length + 1 for length in host.prefix_lengths])
        return replace(self, prefix_lengths=self.prefix_lengths + 1, host=host)

    @cached_property
    def by_length(self) -> tuple[list[LongChunk], list["AttentionMetadata"]]:
        """The long prefill chunks, which have a kernel of their own, and the runs between them."""
        if self.host is None or self.max_queries < _LONG_CHUNK:
            return [], [self]
        starts, prefix_lengths = self.host
        counts = [starts[seq + 1] - starts[seq] for seq in range(len(self))]
        long_chunks, runs = [], []
        for is_long, group in groupby(range(len(self)), lambda seq: counts[seq] >= _LONG_CHUNK):
            seqs = list(group)
            if not is_long:
                runs.append(self._run(seqs[0], seqs[-1] + 1, max(counts[seq] for seq in seqs)))
                continue
            for seq in seqs:
                indices = torch.arange(prefix_lengths[seq] + counts[seq], device=self.rows.device)
                slots = self.table.slots(self.rows[seq : seq + 1], indices)
                long_chunks.append(LongChunk(slice(starts[seq], starts[seq + 1]), slots))
        return long_chunks, runs

    @cached_property
    def bundles(self) -> dict[int, tuple[Tensor, Tensor]]:
        """What `find_bundles` gave for each bundle size. The first layer fills it in for all."""
        return {}

    @cached_property
    def split_plans(self) -> dict[tuple, Tensor]:
        """What `plan_splits` gave for each kind of tile, likewise."""
        return {}

    def _run(self, first: int, end: int, max_queries: int) -> "AttentionMetadata":
        fields = self.rows[first:end], self.cu_seqlens[first : end + 1]
        return AttentionMetadata(self.table, *fields, self.prefix_lengths[first:end], max_queries)

    @cached_property
    def sequences(self) -> list[HostSequence]:
        cu_seqlens = self.cu_seqlens.tolist()
        columns = self.rows.tolist(), self.prefix_lengths.tolist(), cu_seqlens[:-1], cu_seqlens[1:]
        return [
            self._sequence(row, prefix_length, start, end)
            for row, prefix_length, start, end in zip(*columns, strict=False)
            if start < end
        ]

    def _sequence(self, row: int, prefix_length: int, start: int, end: int) -> HostSequence:
        indices = torch.arange(prefix_length + self.num_earlier + end - start)
        tail = indices[prefix_length:] - prefix_length
        if self.ancestors is None:
            sees_tail = tail[None, :] <= tail[:, None]
        else:
            sees_tail = (self.ancestors[start:end, None] >> tail & 1).bool()
        visible = torch.cat([sees_tail.new_ones(end - start, prefix_length), sees_tail], dim=1)
        slots, positions = self.table.slots(row, indices), visible.sum(1) - 1
        return HostSequence(slice(start, end), slots, positions, visible)


@triton.jit
def tree_depth(ancestors: tl.tensor) -> tl.tensor:
    """A tree node's depth: the popcount of its ancestor mask, less its own bit."""
    x = ancestors - ((ancestors >> 1) & 0x5555555555555555)
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    x = (x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F
    return ((x * 0x0101010101010101) >> 56).to(tl.int32) - 1


def _locate_torch(
    positions: Tensor,  # [num_tokens] int32
    slots: Tensor,  # [num_tokens] int64
    metadata: AttentionMetadata,
) -> None:
    """Fills in the position and the KV slot (vLLM's slot mapping) of each token in `metadata`."""
    for sequence in metadata.sequences:
        positions[sequence.tokens] = sequence.positions
        slots[sequence.tokens] = sequence.key_slots[-len(sequence.positions) :]


@triton.jit(do_not_specialize=[*UNALIGNED, "num_earlier"])
def _locate_kernel(
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    ancestors_ptr: tl.tensor,
    num_earlier: int,
    max_pages: int,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    seq = tl.program_id(0)
    queries = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    tokens = tl.load(cu_seqlens_ptr + seq) + queries
    inside = tokens < tl.load(cu_seqlens_ptr + seq + 1)
    prefix_length = tl.load(prefix_lengths_ptr + seq)

    depths = queries
    if ancestors_ptr is not None:
        depths = tree_depth(tl.load(ancestors_ptr + tokens, inside, other=1))
    tl.store(positions_ptr + tokens, prefix_length + depths, inside)
    row_pages_ptr = pages_ptr + tl.load(rows_ptr + seq) * max_pages
    slots = load_slots(row_pages_ptr, prefix_length + num_earlier + queries, inside, PAGE_SIZE)
    tl.store(slots_ptr + tokens, slots, inside)


def _locate_triton(positions: Tensor, slots: Tensor, metadata: AttentionMetadata) -> None:
    _locate_kernel[(len(metadata), triton.cdiv(metadata.max_queries, _BLOCK))](
        positions,
        slots,
        *metadata.tensors,
        metadata.num_earlier,
        metadata.table.pages.shape[1],
        metadata.table.page_size,
        _BLOCK,
        num_warps=2,
        **pdl_options(slots),
    )


locate = Op(_locate_triton, _locate_torch)
