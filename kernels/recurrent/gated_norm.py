"""The RMSNorm after a recurrence: over groups of channels, and gated by SiLU."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op
from outrider.kernels.norm import add_rms_norm, rms_normalize
from outrider.kernels.pdl import pdl_options, pdl_trigger, pdl_wait

_BLOCK = 1024


def _gated_rms_norm_torch(
    x: Tensor,  # [num_tokens, size]
    gates: Tensor,  # [num_tokens, size], with any token stride
    weight: Tensor,  # [num_groups, group_size]
    eps: float,
    gates_first: bool,  # Mamba2 gates before the norm, and Gated DeltaNet after it
) -> Tensor:
    factors = F.silu(gates.float())
    groups = (x * factors if gates_first else x).unflatten(1, weight.shape)
    normed = add_rms_norm.twin(groups, None, weight, eps)[0].flatten(1)
    return (normed if gates_first else normed * factors).to(x.dtype)


@triton.jit
def _gated_rms_norm_kernel(
    x_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    gates_stride: int,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: float,
    GATES_FIRST: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)[:, None]
    dims = tl.arange(0, triton.next_power_of_2(GROUP_SIZE))[None, :]
    columns, inside = groups * GROUP_SIZE + dims, (groups < NUM_GROUPS) & (dims < GROUP_SIZE)
    offsets = token * (NUM_GROUPS * GROUP_SIZE) + columns
    weight = tl.load(weight_ptr + columns, inside)
    pdl_wait(USE_PDL)
    x = tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32)
    gates = tl.load(gates_ptr + token * gates_stride + columns, inside, other=0.0).to(tl.float32)
    factors = gates * tl.sigmoid(gates)
    if GATES_FIRST:
        x *= factors
    inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / GROUP_SIZE + eps)
    out = rms_normalize(x, inverse_rms, weight).to(tl.float32)
    tl.store(out_ptr + offsets, out if GATES_FIRST else out * factors, inside)


def _gated_rms_norm_triton(
    x: Tensor, gates: Tensor, weight: Tensor, eps: float, gates_first: bool
) -> Tensor:
    out, (num_groups, group_size) = x.new_empty(x.shape), weight.shape
    block_groups = max(_BLOCK // triton.next_power_of_2(group_size), 1)
    _gated_rms_norm_kernel[len(x), triton.cdiv(num_groups, block_groups)](
        x,
        gates,
        gates.stride(0),
        weight,
        out,
        eps,
        gates_first,
        num_groups,
        group_size,
        block_groups,
        **pdl_options(x),
    )
    return out


gated_rms_norm = Op(_gated_rms_norm_triton, _gated_rms_norm_torch)
