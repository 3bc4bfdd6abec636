"""Linear layers, whole or sharded for TP. Their weights may be in FP8 or in 4 bits."""

from collections.abc import Sequence

from torch import Tensor

from outrider.kernels.activation import silu_mul
from outrider.kernels.gemm.batch_invariant import batch_invariant_linear
from outrider.kernels.gemm.linear import linear
from outrider.kernels.gemm.matrix import QuantizedMatrix
from outrider.kernels.gemm.scaled_mm import scaled_mm
from outrider.workers.distributed.groups import Group
from outrider.workers.layers.load_context import LoadContext, MatrixPart, TensorPart
from outrider.workers.weights.source import ALL

Shard = tuple[str, int, slice]  # a projection's name, its output size, and the rows to read


class Linear:
    """One or more projections of one input, with their outputs side by side."""

    def __init__(self, context: LoadContext, parts: Sequence[MatrixPart], bias: bool) -> None:
        self._weight, self._batch_invariant = context.read_matrices(parts), context.batch_invariant
        self._max_skinny_tokens = context.max_skinny_tokens
        self._weight.prepack()
        context.parameters.on_refresh(self._weight.prepack)
        biases = [TensorPart(f"{part.layer}.bias", part.shape[:1], part.rows) for part in parts]
        self.bias = context.read_joined(biases) if bias else None

    def __call__(self, x: Tensor, is_gated: bool = False) -> Tensor:
        """With `is_gated`, returns SiLU of the output's first half, times its second half."""
        weight = self._weight.stored
        if not (isinstance(weight, QuantizedMatrix) or self._batch_invariant):
            return linear(x, weight, self.bias, is_gated, self._max_skinny_tokens)
        weight = self._weight.value
        multiply = batch_invariant_linear if self._batch_invariant else scaled_mm
        if self.bias is None:
            return multiply(x, weight, is_gated)
        out = multiply(x, weight).add_(self.bias)
        return silu_mul(out) if is_gated else out


def replicated_linear(
    context: LoadContext,
    name: str,
    input_size: int,
    output_size: int | None = None,
    bias: bool = False,
) -> Linear:
    """A projection that every rank has whole, by default to `hidden_size`."""
    shape = (output_size or context.config.hidden_size, input_size)
    return Linear(context, [MatrixPart(name, shape)], bias)


class ColumnParallelLinear(Linear):
    """A rank computes its own shard of each projection's output."""

    def __init__(
        self,
        context: LoadContext,
        outputs: Sequence[Shard],
        input_size: int,
        bias: bool = False,
    ) -> None:
        parts = [MatrixPart(name, (size, input_size), rows) for name, size, rows in outputs]
        super().__init__(context, parts, bias)


class RowParallelLinear(Linear):
    """Projects a rank's shard of the input to `hidden_size`. The caller all-reduces the result."""

    def __init__(
        self, context: LoadContext, group: Group, name: str, size: int, shard: slice, bias: bool
    ) -> None:
        shape = (context.config.hidden_size, size)
        super().__init__(context, [MatrixPart(name, shape, ALL, shard)], bias)
        if group.rank:  # so that the sum holds the bias once
            self.bias = None
