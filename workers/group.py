"""A tensor-parallel process group, and which slice of a layer each rank owns."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from ..configs.errors import ConfigError


def _piece(total: int, index: int, num_pieces: int) -> slice:
    """Pieces differ by at most one, and the larger come first."""
    size, extra = divmod(total, num_pieces)
    start = index * size + min(index, extra)
    return slice(start, start + size + (index < extra))


@dataclass(frozen=True)
class Group:
    """The ranks that share one model. Without a process group it is a single rank."""

    process_group: dist.ProcessGroup | None = None

    @property
    def rank(self) -> int:
        return 0 if self.process_group is None else self.process_group.rank()

    @property
    def size(self) -> int:
        return 1 if self.process_group is None else self.process_group.size()

    def shard(self, total: int) -> slice:
        return _piece(total, self.rank, self.size)

    def shard_heads(self, num_heads: int, num_kv_heads: int) -> tuple[slice, slice]:
        """This rank's query heads and KV heads. A KV head is replicated if there are too few."""
        if self.size > num_heads:
            raise ConfigError(f"{num_heads} attention heads cannot be split over {self.size} ranks")
        group = num_heads // num_kv_heads
        if self.size <= num_kv_heads:
            kv_heads = self.shard(num_kv_heads)
            return slice(kv_heads.start * group, kv_heads.stop * group), kv_heads
        owners = [_piece(self.size, kv_head, num_kv_heads) for kv_head in range(num_kv_heads)]
        kv_head, ranks = next(pair for pair in enumerate(owners) if self.rank < pair[1].stop)
        heads = _piece(group, self.rank - ranks.start, ranks.stop - ranks.start)
        first = kv_head * group
        return slice(first + heads.start, first + heads.stop), slice(kv_head, kv_head + 1)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(x, group=self.process_group)
        return x

    def gather_columns(self, x: Tensor, total: int) -> Tensor:
        """Joins each rank's `shard(total)` of columns: [rows, shard] -> [rows, total]."""
        if self.size == 1:
            return x
        pieces = [_piece(total, rank, self.size) for rank in range(self.size)]
        padded = F.pad(x, (0, pieces[0].stop - x.shape[1]))
        parts = [torch.empty_like(padded) for _ in pieces]
        dist.all_gather(parts, padded, group=self.process_group)
        widths = (piece.stop - piece.start for piece in pieces)
        return torch.cat([part[:, :width] for part, width in zip(parts, widths, strict=True)], 1)
