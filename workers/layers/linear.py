"""Linear layers, whole or sharded for TP. Their weights may be in FP8."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.kernels.activation import silu_mul
from outrider.kernels.gemm.batch_invariant import batch_invariant_linear
from outrider.kernels.gemm.fp8_gemm import scaled_mm
from outrider.kernels.gemm.fp8_weights import Matrix, concat_rows
from outrider.kernels.gemm.linear import linear, prepack
from outrider.workers.distributed.groups import Group
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.weights.source import ALL

Shard = tuple[str, int, slice]  # a projection's name, its output size, and the rows to read


class Linear:
    def __init__(
        self, weight: Matrix, bias: Tensor | None = None, batch_invariant: bool = False
    ) -> None:
        self.weight, self.bias = prepack(weight) if isinstance(weight, Tensor) else weight, bias
        self._batch_invariant = batch_invariant

    def __call__(self, x: Tensor, is_gated: bool = False) -> Tensor:
        """With `is_gated`, returns SiLU of the output's first half, times its second half."""
        if isinstance(self.weight, Tensor) and not self._batch_invariant:
            return linear(x, self.weight, self.bias, is_gated)
        multiply = batch_invariant_linear if self._batch_invariant else scaled_mm
        if self.bias is None:
            return multiply(x, self.weight, is_gated)
        out = multiply(x, self.weight).add_(self.bias)
        return silu_mul(out) if is_gated else out


def replicated_linear(
    context: LoadContext, name: str, input_size: int, output_size: int | None = None
) -> Linear:
    """A projection that every rank has whole, by default to `hidden_size`."""
    shape = (output_size or context.config.hidden_size, input_size)
    return Linear(context.read_matrix(name, shape))


class ColumnParallelLinear(Linear):
    """Projections of one input, merged. A rank computes its own shard of each one's output."""

    def __init__(
        self,
        context: LoadContext,
        outputs: Sequence[Shard],
        input_size: int,
        bias: bool = False,
    ) -> None:
        weights = context.weights
        parts = [context.read_matrix(n, (size, input_size), rows) for n, size, rows in outputs]
        biases = [weights.read(f"{n}.bias", (size,), rows) for n, size, rows in outputs if bias]
        merged = concat_rows(parts, weights.dtype)
        super().__init__(merged, torch.cat(biases) if bias else None, context.batch_invariant)


class RowParallelLinear(Linear):
    """Projects a rank's shard of the input to `hidden_size`. The caller all-reduces the result."""

    def __init__(
        self, context: LoadContext, group: Group, name: str, size: int, shard: slice, bias: bool
    ) -> None:
        hidden_size = context.config.hidden_size
        weight = context.read_matrix(name, (hidden_size, size), ALL, shard)
        biases = context.weights.read(f"{name}.bias", (hidden_size,)) if bias else None
        # Only rank 0 adds the bias, so that the sum holds it once.
        super().__init__(weight, None if group.rank else biases, context.batch_invariant)
