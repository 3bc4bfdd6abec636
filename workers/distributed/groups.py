"""Process groups: their collectives, and which shard of a layer each rank owns."""

import logging
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from outrider.workers.distributed.symmetric_memory import SymmetricAllReduce, checked_all_reduce

logger = logging.getLogger(__name__)

# torch 2.13 renames them.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def even_shard(total: int, index: int, num_shards: int) -> slice:
    """One of `num_shards` slices of `total`. Their sizes differ by at most one, larger first."""
    size, extra = divmod(total, num_shards)
    start = index * size + min(index, extra)
    return slice(start, start + size + (index < extra))


@dataclass(frozen=True)
class Group:
    """A process group and its collectives. Without a process group it is a single rank."""

    process_group: dist.ProcessGroup | None = None
    adds_in_order: bool = False  # whether `all_reduce` is batch-invariant
    symmetric: SymmetricAllReduce | None = None

    @property
    def rank(self) -> int:
        return 0 if self.process_group is None else self.process_group.rank()

    @property
    def size(self) -> int:
        return 1 if self.process_group is None else self.process_group.size()

    @property
    def members(self) -> list[int]:
        """The members' ranks in the replica; empty for a single rank."""
        return dist.get_process_group_ranks(self.process_group) if self.process_group else []

    def shard(self, total: int) -> slice:
        return even_shard(total, self.rank, self.size)

    def shard_heads(self, num_heads: int, num_kv_heads: int) -> tuple[slice, slice]:
        """This rank's query heads and KV heads. A KV head is replicated if there are too few."""
        per_kv_head = num_heads // num_kv_heads
        if self.size <= num_kv_heads:
            kv_heads = self.shard(num_kv_heads)
            return slice(kv_heads.start * per_kv_head, kv_heads.stop * per_kv_head), kv_heads
        owners = [even_shard(self.size, kv_head, num_kv_heads) for kv_head in range(num_kv_heads)]
        kv_head, ranks = next(pair for pair in enumerate(owners) if self.rank < pair[1].stop)
        heads = even_shard(per_kv_head, self.rank - ranks.start, ranks.stop - ranks.start)
        first = kv_head * per_kv_head
        return slice(first + heads.start, first + heads.stop), slice(kv_head, kv_head + 1)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Returns the sum, which may or may not overwrite `x`."""
        if self.adds_in_order and self.size > 2:  # two terms have only one sum
            return self._ordered_all_reduce(x)
        if self.symmetric and self.symmetric.fits(x):
            return self.symmetric(x)
        if self.size > 1:
            dist.all_reduce(x, group=self.process_group)
        return x

    def with_symmetric_memory(self, device: torch.device) -> "Group":
        """The same group with a faster all-reduce, if that passes its check."""
        if self.process_group is None:
            return self
        found = checked_all_reduce(self.process_group, device)
        if self.rank == 0:
            how = f"NCCL, as {found}" if isinstance(found, str) else "symmetric memory"
            logger.info("Ranks %s all-reduce with %s", self.members, how)
        return self if isinstance(found, str) else replace(self, symmetric=found)

    def _ordered_all_reduce(self, x: Tensor) -> Tensor:
        """Adds the ranks' terms in rank order. A ring's order depends on a value's place in `x`."""
        padded = F.pad(x.flatten(), (0, -x.numel() % self.size))
        dist.all_to_all_single(terms := torch.empty_like(padded), padded, group=self.process_group)
        first, *others = terms.chunk(self.size)
        return self.all_gather(sum(others, first.float()).to(x.dtype))[: x.numel()].view_as(x)

    def all_gather(self, x: Tensor) -> Tensor:
        """[rows, ...] -> [size * rows, ...]"""
        if self.size == 1:
            return x
        whole = x.new_empty(self.size * len(x), *x.shape[1:])
        _all_gather(whole, x, group=self.process_group)
        return whole

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """This rank's rows of the sum: [size * rows, ...] -> [rows, ...]"""
        if self.size == 1:
            return x
        own = x.new_empty(len(x) // self.size, *x.shape[1:])
        _reduce_scatter(own, x, group=self.process_group)
        return own

    def gather_columns(self, x: Tensor, total: int) -> Tensor:
        """Concatenates each rank's `shard(total)` of columns: [rows, shard] -> [rows, total]."""
        if self.size == 1:
            return x
        shards = [even_shard(total, rank, self.size) for rank in range(self.size)]
        parts = self.all_gather(F.pad(x, (0, shards[0].stop - x.shape[1]))).chunk(self.size)
        sizes = (each.stop - each.start for each in shards)
        return torch.cat([part[:, :size] for part, size in zip(parts, sizes, strict=True)], 1)

    def start_broadcast(self, x: Tensor, source: int) -> dist.Work:
        """`source` is a rank in the replica. On a GPU this runs beside the current stream."""
        return dist.broadcast(x, source, self.process_group, async_op=True)

    def minimum(self, value: int, device: torch.device) -> int:
        """The least `value` of any rank. It waits for the device, so it is for start-up only."""
        return int(self.all_gather(torch.tensor([value], device=device)).min())


@dataclass(frozen=True)
class Groups:
    """The process groups that one rank belongs to."""

    world: Group = Group()  # the whole replica
    attention: Group = Group()  # ranks with the same requests; they shard all but the MLP
    mlp: Group = Group()  # shards the MLP; with DP attention, it spans the attention groups
    peers: Group = Group()  # DP attention: the rank in this one's place in each attention group
    features: Group = Group()  # from an attention group's leader to its dedicated draft
    trees: Group = Group()  # from that draft's leader back to the attention group

    def batch_invariant(self) -> "Groups":
        attention, mlp = (replace(own, adds_in_order=True) for own in (self.attention, self.mlp))
        return replace(self, attention=attention, mlp=mlp)

    def with_symmetric_memory(self, device: torch.device) -> "Groups":
        attention = self.attention.with_symmetric_memory(device)
        mlp = attention if self.mlp == self.attention else self.mlp.with_symmetric_memory(device)
        return replace(self, attention=attention, mlp=mlp)

    def for_drafter(self) -> "Groups":
        """A drafter's groups: it is sharded within one attention group, its MLP included."""
        return Groups(attention=self.attention, mlp=self.attention)
