"""The Muon optimizer (Jordan et al., 2024): Nesterov momentum, orthogonalized before each update.

It takes the same steps as `torch.optim.Muon`, but without `addmm`. On a Hopper GPU that other
processes share, cuBLAS 13.1's kernel for that can end in "unspecified launch failure".
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

_MOMENTUM = 0.95
_NEWTON_SCHULZ_STEPS = 5
_QUINTIC = (3.4445, -4.7750, 2.0315)  # drives each singular value towards 1
_ADAMW_RMS = 0.2  # updates are scaled to this size, so that AdamW's learning rate fits


class Muon(Optimizer):
    def __init__(self, matrices: Iterable[Tensor], weight_decay: float) -> None:
        super().__init__(matrices, {"lr": 1e-3, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        for matrix in group["params"]:
            state = self.state[matrix]
            if not state:
                state["momentum_buffer"] = torch.zeros_like(matrix)  # a key of checkpoint format 1
            momentum = state["momentum_buffer"].lerp_(matrix.grad, 1 - _MOMENTUM)
            update = _orthogonalize(matrix.grad.lerp(momentum, _MOMENTUM))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.sub_(update, alpha=group["lr"] * _ADAMW_RMS * math.sqrt(max(matrix.shape)))


def _orthogonalize(matrix: Tensor) -> Tensor:
    """A matrix with the same singular vectors, and singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:  # so that the Gram matrix is the smaller one
        return _orthogonalize(matrix.T).T
    linear, cubic, quintic = _QUINTIC
    x = (matrix / matrix.norm().clamp(min=1e-7)).bfloat16()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = _product(x, x.T)
        polynomial = torch.add(quintic * _product(gram, gram), gram, alpha=cubic)
        x = torch.add(_product(polynomial, x), x, alpha=linear)
    return x


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In bfloat16. A CPU without instructions for that is 30 times as fast in float32."""
    return (left.float() @ right.float()).bfloat16() if left.is_cpu else left @ right
