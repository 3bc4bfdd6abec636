"""The base of drafters made of decoder layers. Each pass adds a level to EAGLE-2's dynamic tree.

Subclasses differ in what comes before their first layer and after their last.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from outrider.configs.speculative.tree_shape import TreeShape
from outrider.kernels.attention.metadata import AttentionMetadata
from outrider.kernels.speculative.tree import Candidates, Frontier
from outrider.workers.batch.forward_batch import ForwardBatch, even_cu_seqlens
from outrider.workers.drafters.base import Drafter, Progress, Roots
from outrider.workers.drafters.levels import grow_tree
from outrider.workers.layers.attention import Attention, Queries
from outrider.workers.layers.embedding import ParallelLMHead
from outrider.workers.models.layer import DecoderLayer


class StoredTokens(NamedTuple):
    """Tokens whose KV is written. Only those to draft from need the rest of the last layer."""

    residual: Tensor  # [num_tokens, hidden_size]
    queries: Queries

    def select(self, tokens: Tensor) -> "StoredTokens":
        return StoredTokens(self.residual.index_select(0, tokens), self.queries.select(tokens))


class DraftOutput(NamedTuple):
    for_lm_head: Tensor  # [num_tokens, hidden_size]
    for_children: Tensor  # [num_tokens, hidden_size]: the next draft step's `hidden`


class AutoregressiveDrafter(Drafter):
    token_shift = 1  # its KV at position t is for the token at t + token_shift

    def __init__(self, layers: Sequence[DecoderLayer], lm_head: ParallelLMHead) -> None:
        self.layers, self.lm_head = layers, lm_head
        assert isinstance(layers[-1].mixer, Attention)
        self._last_attention = layers[-1].mixer
        self.kv_layout = self._last_attention.cache_layout.with_layers(len(layers))

    def extend(self, progress: Progress, kv: Tensor) -> StoredTokens:
        """Writes the drafter's KV for each of `progress.next_tokens`, in their order."""
        inputs = self.pre_layers(progress.next_tokens, self.project(progress.features))
        return self.store(*inputs, progress.forward_batch, kv)

    def project(self, features: Tensor) -> Tensor:
        """Maps the target's features to the `hidden` of `pre_layers`."""
        return features

    @abstractmethod
    def pre_layers(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the first layer's attention input, and the residual."""

    @abstractmethod
    def post_layers(self, x: Tensor, residual: Tensor) -> DraftOutput:
        """Takes the last MLP's output, and the residual that it has yet to be added to."""

    def catch_up(self, progress: Progress, kv: Tensor) -> None:
        self.extend(progress, kv)

    def propose(self, progress: Progress, roots: Roots, shape: TreeShape, kv: Tensor) -> Candidates:
        rows, table = roots.rows, roots.table
        # Made first, since attention needs its metadata to be older than the projections (PDL).
        root_positions = roots.positions - self.token_shift
        metadata = AttentionMetadata(table, rows, even_cu_seqlens(rows, 1), root_positions, 1)
        last = self.extend(progress, kv).select(roots.last_entries)
        output = self._finish(last, metadata, kv)
        cu_seqlens = even_cu_seqlens(rows, shape.topk)
        prefix_lengths = roots.positions if self.token_shift else roots.positions + 1

        def logits_of(frontier: Frontier, level: int) -> Tensor:
            nonlocal output
            ancestors, num_earlier = frontier.ancestors.flatten(), (level - 1) * shape.topk
            nodes = AttentionMetadata(
                table, rows, cu_seqlens, prefix_lengths, shape.topk, ancestors, num_earlier
            )
            forward_batch = ForwardBatch.locate(len(ancestors), nodes)
            hidden = output.for_children.index_select(0, frontier.sources.flatten())
            x, residual = self.pre_layers(frontier.tokens.flatten(), hidden)
            output = self._finish(self.store(x, residual, forward_batch, kv), nodes, kv)
            return self.logits(output)

        return grow_tree(roots, shape, self.lm_head, self.logits(output), logits_of)

    def store(
        self, x: Tensor, residual: Tensor, forward_batch: ForwardBatch, kv: Tensor
    ) -> StoredTokens:
        """Runs the layers as far as writing the last one's KV."""
        for index, layer in enumerate(self.layers[:-1]):
            x, residual = layer(x, residual, forward_batch, kv[index])
            x, residual = self.layers[index + 1].input_norm(x, residual)
        return StoredTokens(residual, self._last_attention.store(x, forward_batch, kv[-1]))

    def logits(self, output: DraftOutput) -> Tensor:
        """[num_tokens, this rank's shard of the draft's vocabulary]"""
        return self.lm_head.logits(output.for_lm_head)

    def _finish(self, stored: StoredTokens, metadata: AttentionMetadata, kv: Tensor) -> DraftOutput:
        """Runs the rest of the last layer, and `post_layers`."""
        attended = self._last_attention.attend(stored.queries, [metadata], kv[-1])
        return self.post_layers(*self.layers[-1].post_mixer(attended, stored.residual))
