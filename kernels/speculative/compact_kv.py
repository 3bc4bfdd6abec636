"""KV compaction: moves the accepted path's KV to the tree's first slots, in every layer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op
from outrider.kernels.speculative.accept import Accepted

_BLOCK = 1024


def _compact_torch(
    kv: Tensor,  # [num_layers, num_planes, num_slots, num_kv_heads, head_dim]
    slots: Tensor,  # [num_rows, tree_size]: each tree node's KV slot
    accepted: Accepted,
) -> None:
    depths = torch.arange(accepted.nodes.shape[1])
    moves = (depths < accepted.lengths[:, None]) & (accepted.nodes != depths)
    sources, destinations = slots.gather(1, accepted.nodes.long()), slots[:, : len(depths)]
    raw = kv.view(torch.uint8)  # torch cannot assign to FP8 by index
    raw[:, :, destinations[moves]] = raw[:, :, sources[moves]]


@triton.jit(do_not_specialize=["num_slots"])
def _compact_kernel(
    kv_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    path_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    num_slots: int,
    TREE_SIZE: tl.constexpr,
    MAX_ACCEPT: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, plane = tl.program_id(0), tl.program_id(1).to(tl.int64)
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    kv_ptr += plane * num_slots * SLOT_SIZE + columns
    slots_ptr += row * TREE_SIZE
    # The node at depth d has an index of d or more, so in this order a slot is read before it is
    # overwritten.
    for depth in range(1, tl.load(lengths_ptr + row)):
        node = tl.load(path_ptr + row * MAX_ACCEPT + depth)
        if node != depth:
            moved = tl.load(kv_ptr + tl.load(slots_ptr + node) * SLOT_SIZE, columns < SLOT_SIZE)
            tl.debug_barrier()  # warps share columns when the block is narrow
            tl.store(kv_ptr + tl.load(slots_ptr + depth) * SLOT_SIZE, moved, columns < SLOT_SIZE)


def _compact_triton(kv: Tensor, slots: Tensor, accepted: Accepted) -> None:
    num_layers, num_planes, num_slots, num_kv_heads, head_dim = kv.shape
    num_rows, tree_size = slots.shape
    slot_size, max_accept_length = num_kv_heads * head_dim, accepted.nodes.shape[1]
    block = min(triton.next_power_of_2(slot_size), _BLOCK)
    _compact_kernel[(num_rows, num_layers * num_planes, triton.cdiv(slot_size, block))](
        kv,
        slots,
        accepted.nodes,
        accepted.lengths,
        num_slots,
        tree_size,
        max_accept_length,
        slot_size,
        block,
    )


compact = Op(_compact_triton, _compact_torch)
