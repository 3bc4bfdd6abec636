"""Activations. The gated ones (SwiGLU and GeGLU) multiply the up projection by one of the gate.

The GEMM kernels fuse `silu_and_mul`, so its kernel here runs only after other libraries' GEMMs.
"""

from functools import partial

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

_BLOCK = 1024


def _silu_mul_torch(gate_up: Tensor) -> Tensor:
    """[num_tokens, 2 * size] -> [num_tokens, size]"""
    gates, ups = gate_up.chunk(2, dim=-1)
    return F.silu(gates) * ups


def _gelu_mul_torch(gate_up: Tensor) -> Tensor:
    gates, ups = gate_up.chunk(2, dim=-1)
    return F.gelu(gates, approximate="tanh") * ups


@triton.jit
def _gelu_and_mul(gates: tl.tensor, ups: tl.tensor) -> tl.tensor:
    # (1 + tanh(z)) / 2 is sigmoid(2z), and 2 * sqrt(2 / pi) is this factor.
    x = gates.to(tl.float32)
    cdf = tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    return (x * cdf).to(ups.dtype) * ups


@triton.jit
def silu_and_mul(gates: tl.tensor, ups: tl.tensor) -> tl.tensor:
    x = gates.to(tl.float32)
    return (x * tl.sigmoid(x)).to(ups.dtype) * ups


@triton.jit
def _act_and_mul_kernel(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    IS_GELU: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < SIZE
    gates = tl.load(gate_up_ptr + token * 2 * SIZE + columns, inside)
    ups = tl.load(gate_up_ptr + (token * 2 + 1) * SIZE + columns, inside)
    out_ptrs = out_ptr + token * SIZE + columns
    tl.store(out_ptrs, _gelu_and_mul(gates, ups) if IS_GELU else silu_and_mul(gates, ups), inside)


def _act_and_mul_triton(is_gelu: bool, gate_up: Tensor) -> Tensor:
    num_tokens, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_tokens, size)
    _act_and_mul_kernel[(num_tokens, triton.cdiv(size, _BLOCK))](
        gate_up, out, is_gelu, size, _BLOCK, **pdl_options(out)
    )
    return out


def _sigmoid_mul_torch(
    x: Tensor,  # [num_tokens, size]
    gates: Tensor,  # [num_tokens, size], with any token stride
) -> Tensor:
    return x * gates.sigmoid()


@triton.jit
def _sigmoid_mul_kernel(
    x_ptr: tl.tensor,
    gates_ptr: tl.tensor,
    gates_stride: int,
    out_ptr: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + token * SIZE + columns, columns < SIZE)
    gates = tl.load(gates_ptr + token * gates_stride + columns, columns < SIZE)
    out = x * tl.sigmoid(gates.to(tl.float32)).to(x.dtype)
    tl.store(out_ptr + token * SIZE + columns, out, columns < SIZE)


def _sigmoid_mul_triton(x: Tensor, gates: Tensor) -> Tensor:
    out, (num_tokens, size) = x.new_empty(x.shape), x.shape
    _sigmoid_mul_kernel[(num_tokens, triton.cdiv(size, _BLOCK))](
        x, gates, gates.stride(0), out, size, _BLOCK, **pdl_options(out)
    )
    return out


def squared_relu(x: Tensor) -> Tensor:
    """In place."""
    return x.relu_().square_()


def softcap(logits: Tensor, cap: float) -> Tensor:
    """Gemma's smooth limit on logits. In place."""
    return logits.div_(cap).tanh_().mul_(cap)


sigmoid_mul = Op(_sigmoid_mul_triton, _sigmoid_mul_torch)
silu_mul = Op(partial(_act_and_mul_triton, False), _silu_mul_torch)
gelu_mul = Op(partial(_act_and_mul_triton, True), _gelu_mul_torch)
