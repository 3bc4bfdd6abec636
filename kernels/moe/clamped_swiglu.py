"""gpt-oss's activation, which also adds each expert's biases to the gate and the up projection."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class ClampedSwiGLU(NamedTuple):
    biases: Tensor  # [num_local_experts, 2 * size]
    alpha: float  # sharpens the sigmoid, which then approximates GELU's curve
    limit: float

    def apply(self, gate_up: Tensor, expert: int) -> Tensor:
        """[num_tokens, 2 * size] -> [num_tokens, size]"""
        gates, ups = (gate_up.float() + self.biases[expert]).chunk(2, dim=1)
        gates, ups = gates.clamp(max=self.limit), ups.clamp(-self.limit, self.limit)
        return (gates * (self.alpha * gates).sigmoid() * (ups + 1)).to(gate_up.dtype)


@triton.jit
def clamped_swiglu(gates: tl.tensor, ups: tl.tensor, alpha: float, limit: float) -> tl.tensor:
    """The same, for the end of a GEMM that has added the biases."""
    gates = tl.minimum(gates, limit, tl.PropagateNan.ALL)
    ups = tl.clamp(ups, -limit, limit, tl.PropagateNan.ALL)
    return gates * tl.sigmoid(alpha * gates) * (ups + 1)
