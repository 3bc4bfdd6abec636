"""The token embedding and the LM head, each sharded by token for TP."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.kernels.gemm.batch_invariant import batch_invariant_linear
from outrider.kernels.gemm.fp8_gemm import scaled_mm
from outrider.kernels.gemm.fp8_weights import Fp8Matrix, concat_rows, dequantize
from outrider.kernels.gemm.linear import linear, prepack
from outrider.workers.distributed.groups import Group
from outrider.workers.layers.load_context import LoadContext

_ROUNDED_ROWS = 8192  # at a time, since rounding works on a float32 copy


class VocabParallelEmbedding:
    def __init__(self, weight: Tensor, vocab_size: int, group: Group) -> None:
        self.weight = weight  # [shard size, hidden_size]
        self.vocab_size, self.group, self.shard = vocab_size, group, group.shard(vocab_size)

    def __call__(self, tokens: Tensor) -> Tensor:
        """[num_tokens] -> [num_tokens, hidden_size]"""
        if self.group.size == 1:
            return F.embedding(tokens, self.weight)
        local = tokens - self.shard.start
        is_local = (local >= 0) & (local < len(self.weight))
        return self.group.all_reduce(F.embedding(local * is_local, self.weight) * is_local[:, None])


class ParallelLMHead:
    def __init__(
        self,
        weight: Tensor,  # [shard size, hidden_size]
        vocab_size: int,
        group: Group,
        token_ids: Tensor | None = None,  # [vocab_size] int32: the target's, if a draft's differ
        batch_invariant: bool = False,
    ) -> None:
        self.weight, self.batch_invariant = weight, batch_invariant
        self.vocab_size, self.group, self.shard = vocab_size, group, group.shard(vocab_size)
        if token_ids is None and group.size > 1:  # a shard's indices are not its tokens' ids
            token_ids = torch.arange(vocab_size, dtype=torch.int32, device=weight.device)
        self.token_ids = token_ids

    def logits(self, hidden: Tensor) -> Tensor:
        """This rank's shard of the logits: [num_tokens, hidden_size] -> [num_tokens, shard size]"""
        if self.batch_invariant:
            return batch_invariant_linear(hidden, self.weight)
        return linear(hidden, self._prepacked)

    def subset(self, tokens: Tensor) -> "ParallelLMHead":
        """An LM head for these tokens alone, sharded evenly again."""
        rows = VocabParallelEmbedding(self.weight, self.vocab_size, self.group)(tokens)
        weight = rows[self.group.shard(len(tokens))].clone()
        return ParallelLMHead(weight, len(tokens), self.group, tokens.int())

    def in_fp8(self) -> "Fp8LMHead":
        return Fp8LMHead(self.weight, self.vocab_size, self.group, self.token_ids)

    @cached_property
    def _prepacked(self) -> Tensor:
        return prepack(self.weight)


class Fp8LMHead(ParallelLMHead):
    """Multiplies by a rounded copy of the weight, which is half as much to read. For drafts."""

    def __init__(
        self, weight: Tensor, vocab_size: int, group: Group, token_ids: Tensor | None
    ) -> None:
        super().__init__(weight, vocab_size, group, token_ids)
        parts = [Fp8Matrix.round(rows) for rows in weight.split(_ROUNDED_ROWS)]
        self._rounded = concat_rows(parts, weight.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return scaled_mm(hidden, self._rounded)


def load_embedding(context: LoadContext, vocab_size: int) -> VocabParallelEmbedding:
    weight = _read_shard(context, "embed_tokens", vocab_size)
    return VocabParallelEmbedding(weight, vocab_size, context.groups.attention)


def load_lm_head(
    context: LoadContext, vocab_size: int, token_ids: Tensor | None = None
) -> ParallelLMHead:
    weight, group = _read_shard(context, "lm_head", vocab_size), context.groups.attention
    return ParallelLMHead(weight, vocab_size, group, token_ids, context.batch_invariant)


def _read_shard(context: LoadContext, name: str, vocab_size: int) -> Tensor:
    shard = context.groups.attention.shard(vocab_size)
    weights, shape = context.weights, (vocab_size, context.config.hidden_size)
    if weights.scale_name(name):  # stored in FP8
        return dequantize(context.read_matrix(name, shape, shard), weights.dtype)
    return weights.read(f"{name}.weight", shape, shard)


class VocabLayers:
    """A model's embedding and LM head. Each loads when first used: a draft may borrow neither."""

    def __init__(self, context: LoadContext) -> None:
        self._context = context

    @cached_property
    def embed_tokens(self) -> VocabParallelEmbedding:
        return load_embedding(self._context, self._context.config.vocab_size)

    @cached_property
    def lm_head(self) -> ParallelLMHead:
        context, config = self._context, self._context.config
        # As in transformers, a stored LM head that differs from the embedding outranks the config.
        if "lm_head.weight" in context.weights or not config.tie_word_embeddings:
            stored = load_lm_head(context, config.vocab_size)
            if not (config.tie_word_embeddings and stored.weight.equal(self.embed_tokens.weight)):
                return stored
        weight, group = self.embed_tokens.weight, self.embed_tokens.group
        return ParallelLMHead(weight, config.vocab_size, group, None, context.batch_invariant)
