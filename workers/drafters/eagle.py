"""EAGLE and EAGLE-2 draft heads, which differ only in the tree that their authors drafted.

At position t the draft head reads the target's final hidden state at t and the token at t + 1, and
predicts the next hidden state. Past the committed tokens it reads its own prediction.
"""

import torch
from torch import Tensor

from outrider.workers.drafters.autoregressive import AutoregressiveDrafter, DraftOutput
from outrider.workers.drafters.base import Setup
from outrider.workers.drafters.checkpoint import (
    draft_head_context,
    load_or_borrow_embedding,
    restrict_vocab,
)
from outrider.workers.layers.linear import replicated_linear
from outrider.workers.layers.rotary import rotary_table
from outrider.workers.models import llama


class Eagle(AutoregressiveDrafter):
    def __init__(self, setup: Setup) -> None:
        context, names = draft_head_context(setup, "layers.0")
        weights, hidden_size = context.weights, setup.hidden_size
        cos_sin = rotary_table(context.config, setup.num_positions, setup.device)
        self.embed_tokens = load_or_borrow_embedding(setup, context)
        self.fc = replicated_linear(context, "fc", 2 * hidden_size, bias="fc.bias" in weights)
        layers = [llama.layer(context, n, cos_sin, has_input_norm=n != names[0]) for n in names]
        weights.check_all_read()
        super().__init__(layers, restrict_vocab(setup.target.lm_head, setup))

    def pre_layers(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        x = self.fc(torch.cat([self.embed_tokens(tokens), hidden], dim=1))
        return self.layers[0].input_norm(x)

    def post_layers(self, x: Tensor, residual: Tensor) -> DraftOutput:
        hidden = x + residual
        return DraftOutput(hidden, hidden)
