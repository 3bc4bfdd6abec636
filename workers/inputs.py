"""A plan as one array of integers, so that a single copy feeds a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import Tensor

from ..configs.shape import TreeShape
from .messages import Chunk, StepPlan

TO_BE_SAMPLED = -1


@dataclass(frozen=True)
class StepSize:
    """Everything that the shapes of a step's tensors depend on."""

    shape: TreeShape
    num_trees: int
    num_chunks: int = 0
    num_chunk_tokens: int = 0
    longest_chunk: int = 0

    @classmethod
    def of(cls, plan: StepPlan) -> "StepSize":
        lengths = [len(chunk.tokens) for chunk in plan.chunks]
        return cls(
            plan.shape, len(plan.tree_rows), len(lengths), sum(lengths), max(lengths, default=0)
        )

    @property
    def num_tokens(self) -> int:
        return self.num_trees * self.shape.size + self.num_chunk_tokens

    def holds(self, other: "StepSize") -> bool:
        """Whether `other` can be padded to this size. Each padding chunk takes a token or more."""
        num_spare_chunks = self.num_chunks - other.num_chunks
        num_spare_tokens = self.num_chunk_tokens - other.num_chunk_tokens
        return (
            other.shape == self.shape
            and other.num_trees <= self.num_trees
            and other.longest_chunk <= self.longest_chunk
            and (
                0 < num_spare_chunks <= num_spare_tokens
                or num_spare_chunks == num_spare_tokens == 0
            )
        )


@dataclass(frozen=True)
class StepInputs:
    size: StepSize
    rows: Tensor  # [num_trees + num_chunks]
    chunk_prefix_lengths: Tensor  # [num_chunks]
    chunk_starts: Tensor  # [num_chunks + 1], offsets in `chunk_tokens`
    chunk_tokens: Tensor  # [num_chunk_tokens]
    chunk_next_tokens: Tensor  # [num_chunk_tokens]; TO_BE_SAMPLED at the end of a prompt

    @classmethod
    def unpack(cls, packed: Tensor, size: StepSize) -> "StepInputs":
        rows, chunks, tokens = (
            size.num_trees + size.num_chunks,
            size.num_chunks,
            size.num_chunk_tokens,
        )
        return cls(size, *packed.split([rows, chunks, chunks + 1, tokens, tokens]))


def pack(
    tree_rows: Sequence[int], chunks: Sequence[Chunk], size: StepSize, scratch_row: int
) -> list[int]:
    """Pads to `size` with trees and chunks on the scratch row."""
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
