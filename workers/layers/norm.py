"""RMSNorm, fused with the addition of the residual."""

from typing import Protocol

from torch import Tensor

from outrider.kernels.norm import add_rms_norm
from outrider.workers.layers.load_context import LoadContext


class Norm(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]: ...


class RMSNorm:
    def __init__(
        self, context: LoadContext, name: str, size: int | None = None, eps: float | None = None
    ) -> None:
        config = context.config
        self.weight = stored = context.read(f"{name}.weight", (size or config.hidden_size,))
        if config.zero_centered_norms:  # in 16 bits, the sum would round most of the weight away
            self.weight = context.parameters.derive(lambda: stored.float() + 1)
        self.eps = eps or config.rms_norm_eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the norm of x + residual, and that sum, which is the next residual."""
        return add_rms_norm(x, residual, self.weight, self.eps)


def no_norm(x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Takes the place of a norm that a layer lacks."""
    total = x if residual is None else x + residual
    return total, total
