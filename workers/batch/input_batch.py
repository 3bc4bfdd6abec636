"""A step's inputs. A plan is packed into one array of integers, so one copy uploads it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from outrider.kernels.attention.metadata import AttentionMetadata, HostLengths, PageTable
from outrider.workers.batch.forward_batch import ForwardBatch, even_cu_seqlens
from outrider.workers.batch.node_budget import VerifiedNodes
from outrider.workers.batch.request_table import RequestTable
from outrider.workers.messages import Chunk, StepSize

TO_BE_SAMPLED = -1


@dataclass(frozen=True)
class InputBatch:
    size: StepSize
    rows: Tensor  # [num_trees + num_chunks]
    chunk_prefix_lengths: Tensor  # [num_chunks]: the tokens before each prefill chunk
    chunk_starts: Tensor  # [num_chunks + 1], offsets in `chunk_tokens`
    chunk_tokens: Tensor  # [num_chunk_tokens]
    chunk_next_tokens: Tensor  # [num_chunk_tokens]; TO_BE_SAMPLED at the end of a prompt
    on_host: "InputBatch | None" = None  # the same values, in a step that is no CUDA graph

    @classmethod
    def unpack(cls, packed: Tensor, size: StepSize) -> "InputBatch":
        chunks, tokens = size.num_chunks, size.num_chunk_tokens
        rows, lengths, starts, ids, next_ids = packed.split(
            [size.num_rows, chunks, chunks + 1, tokens, tokens]
        )
        return cls(size, rows, lengths, starts, ids, next_ids)

    @classmethod
    def upload(cls, packed: Tensor, size: StepSize, device: torch.device) -> "InputBatch":
        on_device = cls.unpack(packed.to(device, non_blocking=True), size)
        return replace(on_device, on_host=cls.unpack(packed, size))

    @property
    def tree_rows(self) -> Tensor:
        return self.rows[: self.size.num_trees]

    @property
    def chunk_rows(self) -> Tensor:
        return self.rows[self.size.num_trees :]

    @cached_property
    def chunk_ends(self) -> Tensor:
        """Each chunk's last token, as an index into `chunk_tokens`."""
        return self.chunk_starts[1:] - 1

    @property
    def chunk_first_tokens(self) -> Tensor:
        return self.chunk_tokens.index_select(0, self.chunk_starts[:-1])

    def forward_batch(
        self,
        table: PageTable,
        lengths: Tensor,
        num_each: int,
        ancestors: Tensor | None = None,
        nodes: VerifiedNodes | None = None,  # with these, `num_each` is only the mean
    ) -> ForwardBatch:
        """Lays out `num_each` tokens for each row that has a tree, and then the prefill chunks."""
        size, rows, offset = self.size, self.tree_rows, self.size.num_trees * num_each
        cu_seqlens = self.chunk_starts + offset if size.num_chunks else self.chunk_starts
        host = None
        if self.on_host:
            starts, prefixes = self.on_host.chunk_starts + offset, self.on_host.chunk_prefix_lengths
            host = HostLengths(starts.tolist(), prefixes.tolist())
        chunks = (self.chunk_rows, cu_seqlens, self.chunk_prefix_lengths, size.longest_chunk)
        tree_starts = nodes.cu_seqlens if nodes else even_cu_seqlens(rows, num_each)
        most = size.shape.width if nodes else num_each
        return ForwardBatch.locate(
            offset + size.num_chunk_tokens,
            AttentionMetadata(table, rows, tree_starts, lengths, most, ancestors),
            AttentionMetadata(table, *chunks, host=host),
        )


def concat(from_trees: Tensor, from_chunks: Tensor) -> Tensor:
    """The trees' values and then the chunks'. Most steps have no chunks, and skip the copy."""
    return torch.cat([from_trees, from_chunks]) if len(from_chunks) else from_trees


def pack(
    tree_rows: Sequence[int], chunks: Sequence[Chunk], size: StepSize, scratch_row: int
) -> list[int]:
    """The values that `InputBatch.unpack` reads, padded to `size` on the scratch row."""
    chunks = list(chunks)
    num_spare_tokens = size.num_chunk_tokens - sum(len(chunk.tokens) for chunk in chunks)
    for num_missing in range(size.num_chunks - len(chunks), 0, -1):
        length = num_spare_tokens // num_missing
        chunks.append(Chunk(scratch_row, 0, [0] * length, 0))
        num_spare_tokens -= length

    packed = [*tree_rows, *[scratch_row] * (size.num_trees - len(tree_rows))]
    packed += (chunk.row for chunk in chunks)
    packed += (chunk.start for chunk in chunks)
    packed += accumulate((len(chunk.tokens) for chunk in chunks), initial=0)
    for chunk in chunks:
        packed += chunk.tokens
    for chunk in chunks:
        packed += chunk.tokens[1:]
        packed.append(TO_BE_SAMPLED if chunk.next_token is None else chunk.next_token)
    return packed


def pack_dummy(size: StepSize, requests: RequestTable) -> Tensor:
    """Packed inputs that are all padding: they touch only the scratch row and the scratch page."""
    packed = pack([], [], size, requests.scratch_row)
    return torch.tensor(packed, dtype=torch.int32, device=requests.device)
