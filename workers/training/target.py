"""The frozen target, which gives a draft head its inputs and labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.configs.engine import EngineConfig
from outrider.kernels.attention.metadata import AttentionMetadata, PageTable
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.layers.embedding import ParallelLMHead, VocabLayers, VocabParallelEmbedding
from outrider.workers.messages import TrainingSample
from outrider.workers.model_loader import load_models
from outrider.workers.models.decoder import Decoder
from outrider.workers.training.data import TextBatch, collate, pick


@dataclass(frozen=True)
class TrainBatch:
    text: TextBatch
    embeddings: Tensor  # [num_tokens, hidden_size]
    features: Tensor  # [num_tokens, num_aux_layers * hidden_size]
    # These describe the token after each position of the windows, by the draft's ids.
    labels: Tensor  # [batch, window, draft_vocab_size]
    best: Tensor  # [batch, window]: the target's argmax; -1 if the draft lacks it
    written: Tensor  # [batch, window]: the token in the text; -1 likewise


class UnshardedVocab(NamedTuple):
    embed_tokens: VocabParallelEmbedding
    lm_head: ParallelLMHead

    @classmethod
    def gather(cls, layers: VocabLayers) -> "UnshardedVocab":
        """Copies of a sharded target's, which follow its weight updates."""
        embed_tokens, lm_head = layers.embed_tokens, layers.lm_head
        if lm_head.group.size == 1:
            return cls(embed_tokens, lm_head)
        context, size = replace(lm_head.context, groups=Groups()), lm_head.vocab_size
        tokens, derive = torch.arange(size, device=lm_head.device), context.parameters.derive
        embeddings = derive(lambda: embed_tokens(tokens))
        is_tied = lm_head.weight is embed_tokens.weight
        weight = embeddings if is_tied else derive(lambda: lm_head.rows(tokens))
        return cls(
            VocabParallelEmbedding(embeddings, size, Group()), ParallelLMHead(weight, size, context)
        )


class FrozenTarget:
    def __init__(self, target: Decoder, aux_layers: tuple[int, ...], vocabulary: Tensor) -> None:
        self.target, self.aux_layers, self.group = target, aux_layers, target.lm_head.group
        # Each rank labels its own samples, over the whole vocabulary.
        self.unsharded = UnshardedVocab.gather(target.vocab_layers)
        self.set_vocabulary(vocabulary)

    @classmethod
    def load(
        cls, config: EngineConfig, groups: Groups, aux_layers: tuple[int, ...], vocabulary: Tensor
    ) -> "FrozenTarget":
        target = load_models(config, groups, config.context_length).target
        assert target is not None
        return cls(target, aux_layers, vocabulary)

    def set_vocabulary(self, vocabulary: Tensor) -> None:
        """`vocabulary` is the target's id for each of the draft's tokens."""
        self.vocabulary = vocabulary
        self.draft_ids = vocabulary.new_full([self.target.lm_head.vocab_size], -1)
        own = torch.arange(len(vocabulary), device=vocabulary.device)
        self.draft_ids[vocabulary] = own
        self._is_whole = self.draft_ids.equal(own)

    @torch.no_grad()
    def __call__(self, by_rank: Sequence[Sequence[TrainingSample]]) -> TrainBatch | None:
        """Prefills this rank's batch. A sharded target's ranks run all their samples together."""
        device, rank = self.vocabulary.device, self.group.rank
        if not any(by_rank):
            return None
        text = collate([sample for samples in by_rank for sample in samples], device)
        hidden, features = self._prefill(text)
        if not by_rank[rank]:
            return None
        if len(by_rank) > 1:
            start = sum(len(s.tokens) for samples in by_rank[:rank] for s in samples)
            text = collate(by_rank[rank], device)
            hidden, features = (x[start : start + len(text.tokens)] for x in (hidden, features))
        return self.label(text, hidden, features)

    @torch.no_grad()
    def label(
        self,
        text: TextBatch,
        hidden: Tensor,  # [num_tokens, hidden_size]: the final hidden states
        features: Tensor,  # [num_tokens, num_aux_layers * hidden_size]
    ) -> TrainBatch:
        """Needs only the target's embedding and LM head."""
        logits = self.unsharded.lm_head.logits(pick(hidden, text.windows).flatten(0, 1))
        best, labels = self.draft_ids[logits.argmax(1)], logits.softmax(1)
        if not self._is_whole:
            # Not renormalized: a position counts for as much as the draft could get right there.
            labels = labels.index_select(1, self.vocabulary)
        return TrainBatch(
            text,
            self.unsharded.embed_tokens(text.tokens),
            features,
            labels.unflatten(0, text.windows.shape),
            best.view_as(text.windows),
            pick(self.draft_ids, pick(text.tokens.roll(-1), text.windows)),
        )

    def _prefill(self, text: TextBatch) -> tuple[Tensor, Tensor]:
        (size, length), layouts = text.contexts.shape, self.target.cache_layouts
        rows = torch.arange(size, dtype=torch.int32, device=text.tokens.device)
        table = PageTable(text.contexts, 1)
        metadata = AttentionMetadata(table, rows, text.starts, rows * 0, length)
        forward_batch = ForwardBatch.locate(len(text.tokens), metadata)
        caches = {kind: layout.temporary_view(forward_batch) for kind, layout in layouts.items()}
        hidden, aux_hidden_states = self.target(text.tokens, caches, self.aux_layers)
        return hidden, torch.cat(aux_hidden_states, dim=1)
