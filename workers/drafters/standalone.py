"""A standalone draft model: a smaller model with the target's tokenizer. It reads only tokens."""

import torch
from torch import Tensor

from outrider.kernels.attention.metadata import AttentionMetadata
from outrider.workers.batch.forward_batch import ForwardBatch, even_cu_seqlens
from outrider.workers.drafters.autoregressive import (
    AutoregressiveDrafter,
    DraftOutput,
    StoredTokens,
)
from outrider.workers.drafters.base import Progress, Setup
from outrider.workers.drafters.checkpoint import draft_context, restrict_vocab
from outrider.workers.models.decoder import Decoder
from outrider.workers.models.layer import DecoderLayer


class Standalone(AutoregressiveDrafter):
    token_shift = 0

    def __init__(self, setup: Setup) -> None:
        context = draft_context(setup)
        self.model = Decoder(context, setup.num_positions)
        self._lacks_tokens = context.config.vocab_size < setup.vocab_size
        layers = [layer for layer in self.model.layers if isinstance(layer, DecoderLayer)]
        super().__init__(layers, restrict_vocab(self.model.lm_head, setup))

    def extend(self, progress: Progress, kv: Tensor) -> StoredTokens:
        """Runs one position ahead of the target, so the same pass writes the roots' KV too."""
        tokens, parts = progress.next_tokens, progress.forward_batch.parts
        ahead = [part.shifted() for part in parts]
        if len(progress.first_tokens):  # a chunk's first token may be new to the drafter
            table, rows, lengths = parts[-1].table, parts[-1].rows, parts[-1].prefix_lengths
            cu_seqlens = even_cu_seqlens(rows, 1) + len(tokens)
            ahead.append(AttentionMetadata(table, rows, cu_seqlens, lengths, 1))
            tokens = torch.cat([tokens, progress.first_tokens])
        inputs = self.pre_layers(tokens, progress.features)
        return self.store(*inputs, ForwardBatch.locate(len(tokens), *ahead), kv)

    def pre_layers(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        if self._lacks_tokens:  # the target's vocabulary is padded, with ids it should not produce
            tokens = tokens.clamp(max=self.model.embed_tokens.vocab_size - 1)
        return self.layers[0].input_norm(self.model.embed(tokens))

    def post_layers(self, x: Tensor, residual: Tensor) -> DraftOutput:
        return DraftOutput(*self.model.norm(x, residual))
