"""EAGLE-3 draft heads.

At position t the draft head reads the target's aux hidden states at t and the token at t + 1, and
predicts the token at t + 2. Past the committed tokens it reads its own output in their place.
"""

import torch
from torch import Tensor

from outrider.configs.speculative.draft_config import FINAL_HIDDEN, Eagle3Config
from outrider.kernels.norm import concat_norms
from outrider.workers.drafters.autoregressive import AutoregressiveDrafter, DraftOutput
from outrider.workers.drafters.base import Setup
from outrider.workers.drafters.checkpoint import (
    cheapest,
    draft_head_context,
    load_draft_lm_head,
    load_or_borrow_embedding,
)
from outrider.workers.layers.linear import replicated_linear
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.layers.rotary import rotary_table
from outrider.workers.models import llama


class Eagle3(AutoregressiveDrafter):
    def __init__(self, setup: Setup) -> None:
        assert isinstance(setup.draft.config, Eagle3Config)
        self.config = config = setup.draft.config
        context, (first, *others) = draft_head_context(setup, "midlayer", "layers.0")
        # Draft heads often declare fewer positions than their target has, and work beyond them.
        cos_sin = rotary_table(context.config, setup.num_positions, setup.device)
        self.aux_projection = AuxProjection(context, config, setup.hidden_size)
        self.embed_tokens = load_or_borrow_embedding(setup, context)
        self.hidden_norm = RMSNorm(context, f"{first}.hidden_norm")
        window, *windows = context.config.windows
        layers = [llama.layer(context, first, cos_sin, window, 2 * config.model.hidden_size)]
        layers += (
            llama.layer(context, n, cos_sin, w) for n, w in zip(others, windows, strict=True)
        )
        assert isinstance(layers[0].input_norm, RMSNorm)
        self.embedding_norm = layers[0].input_norm
        self.norm = RMSNorm(context, "norm")
        # In SpecForge, `norm_output` says whether the LM head reads the normed output. Elsewhere,
        # it says whether the next draft step does. TorchSpec has SpecForge's architecture name,
        # but saves its layer as `layers.0`.
        is_specforge = config.has_specforge_architecture and first == "midlayer"
        self._norms_for_lm_head = not (is_specforge and config.norm_output is False)
        self._norms_for_children = bool(config.norm_output) and not is_specforge
        lm_head = load_draft_lm_head(setup, context, config.draft_vocab_size)
        super().__init__(layers, cheapest(lm_head, setup))
        if "t2d" in context.weights:  # it only repeats d2t, so no more than its shape is read
            context.weights.read("t2d", (setup.vocab_size,), slice(0), dtype=torch.bool)
        context.weights.check_all_read()

    def project(self, features: Tensor) -> Tensor:
        return self.aux_projection(features)

    def pre_layers(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        weights = (self.embedding_norm.weight, self.hidden_norm.weight)
        x = concat_norms(self.embed_tokens(tokens), hidden, *weights, self.norm.eps)
        if self.config.norm_before_residual:
            hidden = x[:, hidden.shape[1] :].contiguous()
        return x, hidden

    def post_layers(self, x: Tensor, residual: Tensor) -> DraftOutput:
        normed, residual = self.norm(x, residual)
        return DraftOutput(
            for_lm_head=normed if self._norms_for_lm_head else residual,
            for_children=normed if self._norms_for_children else residual,
        )


class AuxProjection:
    """Projects the concatenated aux hidden states to the draft head's hidden size."""

    def __init__(self, context: LoadContext, config: Eagle3Config, aux_size: int) -> None:
        hidden_size, input_size = context.config.hidden_size, len(config.aux_layers) * aux_size
        self.concat_norm = None
        if config.norm_before_fc:
            self.concat_norm = RMSNorm(context, "input_norm", input_size)
        indices = range(len(config.aux_layers) if config.fc_norm else 0)
        self.aux_norms = [RMSNorm(context, f"fc_norm.{index}", aux_size) for index in indices]
        self.fc = None
        may_lack_fc = config.aux_layers == (FINAL_HIDDEN,) and input_size == hidden_size
        if "fc.weight" in context.weights or not may_lack_fc:
            self.fc = replicated_linear(context, "fc", input_size)

    def __call__(self, x: Tensor) -> Tensor:
        """[num_tokens, num_aux_layers * aux_size] -> [num_tokens, hidden_size]"""
        if self.concat_norm:
            x, _ = self.concat_norm(x)
        if self.aux_norms:
            pairs = zip(self.aux_norms, x.chunk(len(self.aux_norms), dim=1), strict=True)
            x = torch.cat([norm(aux.contiguous())[0] for norm, aux in pairs], dim=1)
        return x if self.fc is None else self.fc(x)
