"""The flat batch of tokens that a forward pass runs on: their positions and KV slots."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from outrider.kernels.attention.metadata import AttentionMetadata, PageTable, locate


@dataclass(frozen=True)
class ForwardBatch:
    parts: tuple[AttentionMetadata, ...]  # together they cover every token
    positions: Tensor  # [num_tokens] int32
    slots: Tensor  # [num_tokens] int64

    @classmethod
    def locate(cls, num_tokens: int, *parts: AttentionMetadata) -> "ForwardBatch":
        """Works out each token's position and KV slot from the attention metadata."""
        parts = tuple(part for part in parts if len(part))
        positions = parts[0].rows.new_empty(num_tokens)
        slots = parts[0].rows.new_empty(num_tokens, dtype=torch.int64)
        for part in parts:
            locate(positions, slots, part)
        return cls(parts, positions, slots)

    def with_page_table(self, table: PageTable) -> "ForwardBatch":
        """The same tokens, with their slots in another KV pool."""
        if table is self.parts[0].table:
            return self
        return self.locate(len(self.slots), *(replace(part, table=table) for part in self.parts))


def even_cu_seqlens(rows: Tensor, num_each: int) -> Tensor:
    """`AttentionMetadata.cu_seqlens` for rows of `num_each` tokens."""
    return torch.arange(
        0, (len(rows) + 1) * num_each, num_each, dtype=torch.int32, device=rows.device
    )
