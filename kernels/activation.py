"""SiLU of the gate, times the up projection."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .dispatch import Op

_BLOCK = 1024


def _silu_mul_torch(gate_up: Tensor) -> Tensor:
    """[num_tokens, 2 * width] -> [num_tokens, width]"""
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


@triton.jit
def _silu_mul_kernel(
    gate_up_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up_ptr + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up_ptr + (token * 2 + 1) * WIDTH + columns, inside)
    tl.store(out_ptr + token * WIDTH + columns, (gate * tl.sigmoid(gate)).to(up.dtype) * up, inside)


def _silu_mul_triton(gate_up: Tensor) -> Tensor:
    num_tokens, width = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, width)
    _silu_mul_kernel[(num_tokens, triton.cdiv(width, _BLOCK))](gate_up, out, width, _BLOCK)
    return out


silu_mul = Op(_silu_mul_triton, _silu_mul_torch)
