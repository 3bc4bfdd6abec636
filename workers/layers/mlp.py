"""Dense MLPs, and the collectives that they share with MoE layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from outrider.kernels.activation import gelu_mul, squared_relu
from outrider.workers.layers.linear import ColumnParallelLinear, RowParallelLinear
from outrider.workers.layers.load_context import LoadContext


class FeedForward(ABC):
    """An MLP that is sharded over all of the target's ranks.

    With DP attention it gathers the tokens of every attention group, and each must bring as many.
    """

    def __init__(self, context: LoadContext) -> None:
        self.group, self.dp_group = context.groups.mlp, context.groups.peers
        self._attention_group = context.groups.attention

    def __call__(self, x: Tensor) -> Tensor:
        out = self.partial_output(self.dp_group.all_gather(x))
        if self.dp_group.size == 1 or self.group.adds_in_order:
            return self.group.all_reduce(out)[self.dp_group.shard(len(out))]
        # Each attention group needs only its own tokens' sums.
        return self._attention_group.all_reduce(self.dp_group.reduce_scatter(out))

    @abstractmethod
    def partial_output(self, x: Tensor) -> Tensor:
        """This rank's term of the output, before the all-reduce: [num_tokens, hidden_size]."""


class GatedMLP(FeedForward):
    def __init__(self, context: LoadContext, name: str, intermediate_size: int) -> None:
        super().__init__(context)
        config, bias = context.config, context.config.mlp_bias
        own = context.mlp_shard(intermediate_size, self.group.rank, self.group.size)
        inner = (intermediate_size, own)
        outputs = [(f"{name}.gate_proj", *inner), (f"{name}.up_proj", *inner)]
        self.gate_up_proj = ColumnParallelLinear(context, outputs, config.hidden_size, bias)
        self.down_proj = RowParallelLinear(context, self.group, f"{name}.down_proj", *inner, bias)
        self.uses_gelu = config.activation == "gelu"

    def partial_output(self, x: Tensor) -> Tensor:
        if self.uses_gelu:
            return self.down_proj(gelu_mul(self.gate_up_proj(x)))
        return self.down_proj(self.gate_up_proj(x, is_gated=True))


class UngatedMLP(FeedForward):
    def __init__(
        self,
        context: LoadContext,
        name: str,
        intermediate_size: int,
        activation: Callable[[Tensor], Tensor] = squared_relu,
    ) -> None:
        super().__init__(context)
        self.activation = activation
        own = context.mlp_shard(intermediate_size, self.group.rank, self.group.size)
        inner = (intermediate_size, own)
        outputs = [(f"{name}.up_proj", *inner)]
        self.up_proj = ColumnParallelLinear(context, outputs, context.config.hidden_size)
        self.down_proj = RowParallelLinear(context, self.group, f"{name}.down_proj", *inner, False)

    def partial_output(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.up_proj(x)))
