"""A low-latency all-reduce inside one node, in which the GPUs read each other's memory.

A decode step has two all-reduces a layer, each so small that NCCL's latency is all of its cost.
"""

import socket

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from torch import Tensor

_MAX_ONE_SHOT_BYTES = 2**18  # each rank reads all the terms. Above, it sums one shard of them
_MAX_BYTES = 2**23  # above, NCCL's bandwidth is as good
_ALIGNMENT = 16
_CHECKED_BYTES = (2**10, _MAX_ONE_SHOT_BYTES, 2 * _MAX_ONE_SHOT_BYTES, _MAX_BYTES)


class SymmetricAllReduce:
    def __init__(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """Every rank must call it. It raises a `RuntimeError` if their memory cannot be shared."""
        self._name, self._size = group.group_name, group.size()
        self._buffer = symmetric_memory.empty(_MAX_BYTES, dtype=torch.uint8, device=device)
        self._has_multicast = bool(symmetric_memory.rendezvous(self._buffer, group).multicast_ptr)

    def fits(self, x: Tensor) -> bool:
        most = _MAX_BYTES if self._size in (2, 4, 8) else _MAX_ONE_SHOT_BYTES
        is_aligned = x.nbytes % (_ALIGNMENT * self._size) == 0
        return x.dtype in (torch.bfloat16, torch.float32) and is_aligned and 0 < x.nbytes <= most

    def __call__(self, x: Tensor) -> Tensor:
        ops, shared = torch.ops.symm_mem, self._buffer[: x.nbytes].view(x.dtype)
        if x.nbytes <= _MAX_ONE_SHOT_BYTES:
            return ops.one_shot_all_reduce_copy(shared, x.flatten(), "sum", self._name).view_as(x)
        uses_switch = self._has_multicast and self._size > 2  # NVSwitch adds the terms itself
        reduce = ops.multimem_all_reduce_ if uses_switch else ops.two_shot_all_reduce_
        return x.copy_(reduce(shared.copy_(x.flatten()), "sum", self._name).view_as(x))


def checked_all_reduce(group: dist.ProcessGroup, device: torch.device) -> SymmetricAllReduce | str:
    """The all-reduce, if on every rank it gives what the group's own does. If not, the reason."""

    def gather(value: object) -> list[object]:
        values: list[object] = [None] * group.size()
        dist.all_gather_object(values, value, group)
        return values

    def first(problem: str | None) -> str | None:
        return next((str(each) for each in gather(problem) if each), None)

    if len(set(gather(socket.gethostname()))) > 1:
        return "the ranks are on several nodes"
    try:
        all_reduce, problem = SymmetricAllReduce(group, device), None
    except RuntimeError as error:
        problem = str(error).partition("\n")[0]
    if problem := first(problem):
        return problem

    generator, is_wrong = torch.Generator(device).manual_seed(group.rank()), False
    for dtype in (torch.bfloat16, torch.float32):
        for num_bytes in _CHECKED_BYTES:
            # Small integers, whose sum is the same in any order.
            x = torch.empty(num_bytes // dtype.itemsize, dtype=dtype, device=device)
            if all_reduce.fits(x.random_(16, generator=generator)):
                dist.all_reduce(expected := x.clone(), group=group)
                is_wrong |= not all_reduce(x).equal(expected)
    return first("its sums were wrong" if is_wrong else None) or all_reduce
