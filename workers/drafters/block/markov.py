"""DSpark's Markov head: a low-rank bias on a slot's logits, from the token before it."""

import torch
from torch import Tensor

from outrider.configs.speculative.block_config import MarkovConfig
from outrider.workers.layers.embedding import ParallelLMHead
from outrider.workers.layers.linear import ColumnParallelLinear, replicated_linear
from outrider.workers.layers.load_context import LoadContext


class MarkovHead:
    def __init__(self, context: LoadContext, config: MarkovConfig, lm_head: ParallelLMHead) -> None:
        name, (rank, self._kind), size = "markov_head", config, context.config.hidden_size
        self._table = context.read(f"{name}.markov_w1.weight", (context.config.vocab_size, rank))
        outputs = [(f"{name}.markov_w2", lm_head.vocab_size, lm_head.shard)]
        self._to_bias = ColumnParallelLinear(context, outputs, rank)
        if self._kind == "gated":
            self._mix = replicated_linear(context, f"{name}.gate_proj", size + rank, rank, True)
        elif self._kind == "rnn":
            sizes = (size + 2 * rank, 3 * rank)
            self._mix = replicated_linear(context, f"{name}.joint_proj", *sizes, True)

    def __call__(
        self,
        tokens: Tensor,  # [num_rows * num_parents]
        hidden: Tensor,  # [num_rows, hidden_size]: of the slot that predicts their children
        state: Tensor | None,  # [num_rows * num_parents, rank]: of each parent's path, in an RNN
    ) -> tuple[Tensor, Tensor | None]:
        """Each parent's bias, for this rank's shard of the vocabulary, and the state after it."""
        x = self._table.index_select(0, tokens)
        if self._kind == "vanilla":
            return self._to_bias(x), None
        hidden = hidden.repeat_interleave(len(x) // len(hidden), dim=0)
        if self._kind == "gated":
            return self._to_bias(x * self._mix(torch.cat([hidden, x], dim=1)).sigmoid()), None
        state = torch.zeros_like(x) if state is None else state
        keep, new, out = self._mix(torch.cat([state, x, hidden], dim=1)).chunk(3, dim=1)
        return self._to_bias(out.tanh()), new.tanh().lerp(state, keep.sigmoid())
