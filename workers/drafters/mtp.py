"""Multi-token prediction (MTP): an extra layer that is trained with the model, to draft for it.

At position t it reads the target's final hidden state at t and the token at t + 1, and predicts the
token at t + 2. It is a layer of the target's own kind, experts and all, between the target's
embedding and LM head. Past the committed tokens it reads its own normed output.
"""

from torch import Tensor

from outrider.configs.speculative.draft_config import MTPConfig
from outrider.kernels.norm import concat_norms
from outrider.workers.drafters.autoregressive import AutoregressiveDrafter, DraftOutput
from outrider.workers.drafters.base import Setup
from outrider.workers.drafters.checkpoint import cheapest, draft_context, restrict_vocab
from outrider.workers.models.registry import builders_of


class MTP(AutoregressiveDrafter):
    def __init__(self, setup: Setup) -> None:
        assert isinstance(setup.draft.config, MTPConfig)
        context = draft_context(setup)
        build = builders_of(context.config.family).mtp_layer
        self.mtp = build(context, setup.draft.config.layer, setup.num_positions)
        self.embed_tokens = setup.target.embed_tokens
        lm_head = cheapest(restrict_vocab(setup.target.lm_head, setup), setup)
        super().__init__([self.mtp.layer], lm_head)

    def pre_layers(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        left, right = self.mtp.embedding_norm, self.mtp.hidden_norm
        x = concat_norms(self.embed_tokens(tokens), hidden, left.weight, right.weight, left.eps)
        return self.mtp.layer.input_norm(self.mtp.projection(x))

    def post_layers(self, x: Tensor, residual: Tensor) -> DraftOutput:
        normed, _ = self.mtp.output_norm(x, residual)
        return DraftOutput(normed, normed)
