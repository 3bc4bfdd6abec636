"""SiLU of the gate, times the up projection."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import Op
from .overlap import hand_over, overlapped

_BLOCK = 1024


def _silu_mul_torch(gate_up: Tensor) -> Tensor:
    """[num_tokens, 2 * width] -> [num_tokens, width]"""
    gates, ups = gate_up.chunk(2, dim=-1)
    return F.silu(gates) * ups


@triton.jit
def gate(gates: tl.tensor, ups: tl.tensor) -> tl.tensor:
    wide = gates.to(tl.float32)
    return (wide * tl.sigmoid(wide)).to(ups.dtype) * ups


@triton.jit
def _silu_mul_kernel(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    hand_over(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gates = tl.load(gate_up_ptr + token * 2 * WIDTH + columns, inside)
    ups = tl.load(gate_up_ptr + (token * 2 + 1) * WIDTH + columns, inside)
    tl.store(out_ptr + token * WIDTH + columns, gate(gates, ups), inside)


def _silu_mul_triton(gate_up: Tensor) -> Tensor:
    num_tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    _silu_mul_kernel[(num_tokens, triton.cdiv(width, _BLOCK))](
        gate_up, out, width, _BLOCK, **overlapped(out)
    )
    return out


silu_mul = Op(_silu_mul_triton, _silu_mul_torch)
