"""The token embedding and the LM head, each sharded by token for TP."""

from dataclasses import dataclass, replace
from functools import cache, cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.kernels.activation import softcap
from outrider.kernels.gemm.batch_invariant import batch_invariant_linear
from outrider.kernels.gemm.cpu_weights import prepack
from outrider.kernels.gemm.fp8_weights import Fp8Matrix
from outrider.kernels.gemm.linear import linear
from outrider.kernels.gemm.matrix import Matrix, concat_rows, dequantize
from outrider.kernels.gemm.scaled_mm import scaled_mm
from outrider.workers.distributed.groups import Group
from outrider.workers.layers.load_context import LoadContext, MatrixPart
from outrider.workers.weights.parameters import MatrixParameter, Parameters
from outrider.workers.weights.source import ALL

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


@dataclass(eq=False)
class ParallelLMHead:
    weight: Matrix  # [shard size, hidden_size]
    vocab_size: int
    context: LoadContext
    token_ids: Tensor | None = None  # [vocab_size] int32: the target's, if a draft's differ

    def __post_init__(self) -> None:
        self.group, weights = self.context.groups.attention, self.context.weights
        self.shard, self.device = self.group.shard(self.vocab_size), weights.device
        self.dtype, self.batch_invariant = weights.dtype, self.context.batch_invariant
        self._prepacked = cache(prepack)
        self.context.parameters.on_refresh(self._prepacked.cache_clear)
        if self.token_ids is None and self.group.size > 1:  # a shard's indices are not token ids
            self.token_ids = torch.arange(self.vocab_size, dtype=torch.int32, device=self.device)

    def logits(self, hidden: Tensor) -> Tensor:
        """This rank's shard of the logits: [num_tokens, hidden_size] -> [num_tokens, shard size]"""
        if self.batch_invariant:
            logits = batch_invariant_linear(hidden, self.weight)
        elif isinstance(self.weight, Tensor):
            logits = linear(
                hidden, self._prepacked(self.weight), None, False, self.context.max_skinny_tokens
            )
        else:
            logits = scaled_mm(hidden, self.weight)
        cap = self.context.config.logit_softcap
        return softcap(logits, cap) if cap else logits

    def rows(self, tokens: Tensor) -> Tensor:
        """These tokens' weights, from all the ranks: [num_tokens, hidden_size]."""
        weight = dequantize(self.weight, self.dtype)
        return VocabParallelEmbedding(weight, self.vocab_size, self.group)(tokens)

    def subset(self, tokens: Tensor) -> "ParallelLMHead":
        """A draft's LM head for these tokens alone, sharded evenly again."""
        own = self.group.shard(len(tokens))
        weight = self.context.parameters.derive(lambda: self.rows(tokens)[own].clone())
        return self._for_draft(weight, len(tokens), tokens.int())

    def in_fp8(self) -> "ParallelLMHead":
        """A draft's LM head with a rounded copy of the weight, which is half as much to read."""
        if not isinstance(weight := self.weight, Tensor):
            return self

        def rounded() -> Matrix:
            parts = [Fp8Matrix.round(rows) for rows in weight.split(_ROUNDED_ROWS)]
            return concat_rows(parts, weight.dtype)

        copy = MatrixParameter(rounded())
        self.context.parameters.on_refresh(lambda: copy.write(ALL, rounded()))
        return self._for_draft(copy.value, self.vocab_size, self.token_ids)

    def uncapped(self) -> "ParallelLMHead":
        """For a draft that was trained on the bare weight, without the target's logit cap."""
        if not self.context.config.logit_softcap:
            return self
        config = replace(self.context.config, logit_softcap=None)
        return replace(self, context=replace(self.context, config=config))

    def _for_draft(self, weight: Matrix, size: int, token_ids: Tensor | None) -> "ParallelLMHead":
        return ParallelLMHead(weight, size, replace(self.context, batch_invariant=False), token_ids)


def load_embedding(
    context: LoadContext, vocab_size: int, name: str = "embed_tokens", size: int | None = None
) -> VocabParallelEmbedding:
    """`size` is that of a token's vector, if not `hidden_size`."""
    group, shape = context.groups.attention, (vocab_size, size or context.config.hidden_size)
    weight = _read_unquantized(context, MatrixPart(name, shape, group.shard(vocab_size)))
    return VocabParallelEmbedding(weight, vocab_size, group)


def load_lm_head(
    context: LoadContext, vocab_size: int, token_ids: Tensor | None = None
) -> ParallelLMHead:
    part = _lm_head_part(context, vocab_size)
    is_packed = context.weights.storage_of(part.layer) == "4-bit"
    weight = context.read_matrices([part]).value if is_packed else _read_unquantized(context, part)
    return ParallelLMHead(weight, vocab_size, context, token_ids)


def _lm_head_part(context: LoadContext, vocab_size: int) -> MatrixPart:
    shard = context.groups.attention.shard(vocab_size)
    return MatrixPart("lm_head", (vocab_size, context.config.hidden_size), shard)


def _read_unquantized(context: LoadContext, part: MatrixPart) -> Tensor:
    """`--quantization` spares it, and stored FP8 is widened: a large batch would be W8A8."""
    if context.weights.storage_of(part.layer) == "plain":
        return context.read(f"{part.layer}.weight", part.shape, part.rows)
    return context.read_dequantized(part)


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
        if not config.tie_word_embeddings or self._has_untied_lm_head():
            return load_lm_head(context, config.vocab_size)
        return ParallelLMHead(self.embed_tokens.weight, config.vocab_size, context)

    def _has_untied_lm_head(self) -> bool:
        """As in transformers, a stored one that differs from the embedding outranks the config."""
        if "lm_head.weight" not in self._context.weights:
            return False
        unkept = replace(self._context, parameters=Parameters())
        stored = _read_unquantized(unkept, _lm_head_part(unkept, unkept.config.vocab_size))
        return not stored.equal(self.embed_tokens.weight)
