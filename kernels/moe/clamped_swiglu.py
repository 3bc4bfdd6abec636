"""gpt-oss's activation, which also adds each expert's biases to the gate and the up projection."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.dispatch import Op
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

_BLOCK = 1024


class ClampedSwiGLU(NamedTuple):
    biases: Tensor  # [num_local_experts, 2 * size]
    alpha: float  # sharpens the sigmoid, which then approximates GELU's curve
    limit: float


def _clamped_swiglu_torch(
    gate_up: Tensor,  # [num_pairs, 2 * size]
    experts: Tensor,  # [num_pairs] int32
    first_expert: int,
    activation: ClampedSwiGLU,
) -> Tensor:
    """Returns [num_pairs, size], with zeros for the pairs of another rank's experts."""
    biases, alpha, limit = activation
    local = experts - first_expert
    own = local.clamp(0, len(biases) - 1)
    gates, ups = (gate_up.float() + biases[own]).chunk(2, dim=1)
    gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    out = gates * (alpha * gates).sigmoid() * (ups + 1)
    return torch.where((local == own)[:, None], out, 0).to(gate_up.dtype)


@triton.jit(do_not_specialize=["first_expert"])
def _clamped_swiglu_kernel(
    out_ptr: tl.tensor,
    gate_up_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    first_expert: int,
    biases_ptr: tl.tensor,
    alpha: float,
    limit: float,
    NUM_EXPERTS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    pair, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(experts_ptr + pair) - first_expert
    inside = columns < tl.where((expert >= 0) & (expert < NUM_EXPERTS), SIZE, 0)
    inputs, biases = (
        gate_up_ptr + pair * 2 * SIZE + columns,
        biases_ptr + expert * 2 * SIZE + columns,
    )
    gates = tl.load(inputs, inside, 0.0).to(tl.float32) + tl.load(biases, inside, 0.0)
    ups = tl.load(inputs + SIZE, inside, 0.0).to(tl.float32) + tl.load(biases + SIZE, inside, 0.0)
    gates = tl.minimum(gates, limit, tl.PropagateNan.ALL)
    ups = tl.clamp(ups, -limit, limit, tl.PropagateNan.ALL)
    out = gates * tl.sigmoid(alpha * gates) * (ups + 1)
    tl.store(out_ptr + pair * SIZE + columns, out, columns < SIZE)


def _clamped_swiglu_triton(
    gate_up: Tensor, experts: Tensor, first_expert: int, activation: ClampedSwiGLU
) -> Tensor:
    num_pairs, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(num_pairs, size)
    _clamped_swiglu_kernel[(num_pairs, triton.cdiv(size, _BLOCK))](
        out,
        gate_up,
        experts,
        first_expert,
        *activation,
        len(activation.biases),
        size,
        _BLOCK,
        **pdl_options(out),
    )
    return out


clamped_swiglu = Op(_clamped_swiglu_triton, _clamped_swiglu_torch)
