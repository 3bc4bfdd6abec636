"""An EAGLE-3 head that drafts EAGLE-2's dynamic tree.

The head's entry at position t reads the target's features at t and the token at t + 1, and predicts
the token at t + 2. Past the committed tokens there are no features, so it reads its own output.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ...configs.draft import Eagle3Config
from ...configs.errors import ConfigError
from ...configs.shape import TreeShape
from ...kernels.linear import linear
from ...kernels.paging import Segments
from ...kernels.tree import Candidates, Tree, grow, select
from ..batch import Batch, even_starts
from ..group import Groups
from ..models.layers import Attention, GatedMLP, RMSNorm, Source
from ..models.rotary import rotary_table
from ..models.vocabulary import Vocabularies, Vocabulary
from ..pool import KVLayout
from ..weights import RandomWeights, Weights
from .base import Progress, Roots


class Entries(NamedTuple):
    """Entries whose KV is written, and whose output is yet to be computed."""

    hidden: Tensor  # [num_tokens, hidden_size]
    queries: Tensor  # [num_tokens, num_heads, head_dim]


class Eagle3:
    def __init__(
        self,
        config: Eagle3Config,
        weights: Weights,
        groups: Groups,
        target: Vocabularies,
        num_positions: int,
    ) -> None:
        source, width = Source(config.layer, weights, groups), config.layer.hidden_size
        target_width = target.hidden_size
        name = "layers.0" if "layers.0.hidden_norm.weight" in weights else "midlayer"
        # Heads often declare fewer positions than their target has, and work beyond them.
        cos_sin = rotary_table(config.layer, num_positions, weights.device)

        self.taps = config.taps
        self.fc = weights.read("fc.weight", (width, len(config.taps) * target_width))
        self.token_norm = RMSNorm(source, f"{name}.input_layernorm")
        self.hidden_norm = RMSNorm(source, f"{name}.hidden_norm")
        self.attention = Attention(source, f"{name}.self_attn", 2 * width, cos_sin, window=None)
        self.mlp_norm = RMSNorm(source, f"{name}.post_attention_layernorm")
        self.mlp = GatedMLP(source, f"{name}.mlp")
        self.norm = RMSNorm(source, "norm")

        if "embed_tokens.weight" in weights or width != target_width:
            self.embedding = Vocabulary(source, "embed_tokens", config.layer.vocab_size)
        else:
            self.embedding = target.embedding
        is_reduced = config.draft_vocab_size != config.layer.vocab_size
        if "lm_head.weight" in weights or width != target_width or is_reduced:
            tokens = _read_vocabulary(config, weights) if is_reduced else None
            self.head = Vocabulary(source, "lm_head", config.draft_vocab_size, tokens)
        else:
            self.head = target.head
        weights.check_all_read("t2d", "d2t")
        self.kv_layout = KVLayout(
            1, self.attention.num_kv_heads, config.layer.head_dim, weights.dtype
        )

    def catch_up(self, progress: Progress, kv: Tensor) -> Entries:
        hidden = linear(progress.features, self.fc)
        return self._store(progress.next_tokens, hidden, progress.batch, kv)

    def propose(self, state: Entries, roots: Roots, shape: TreeShape, kv: Tensor) -> Tree:
        # With one layer, only a row's last entry needs its output.
        last = Entries(*(x.index_select(0, roots.last_entries) for x in state))
        ends = Segments(roots.table, roots.rows, even_starts(roots.rows, 1), roots.positions - 1, 1)
        output = self._finish(last, ends, kv)
        # Each guess is made with the noise that the target will sample with at that position.
        children = self._children(output, roots.rows, roots.positions + 1, roots, shape)
        candidates = Candidates.empty(len(roots.rows), shape, output.device)
        frontier = grow(*children, None, 0, candidates)

        starts = even_starts(roots.rows, shape.topk)
        node_rows = roots.rows.repeat_interleave(shape.topk)
        for level in range(1, shape.depth):
            nodes = Segments(
                roots.table,
                roots.rows,
                starts,
                prefix_lengths=roots.positions,
                max_queries=shape.topk,
                ancestors=frontier.ancestors.flatten(),
                num_earlier=(level - 1) * shape.topk,
            )
            batch = Batch.locate(len(node_rows), nodes)
            hidden = output.index_select(0, frontier.sources.flatten())
            output = self._finish(
                self._store(frontier.tokens.flatten(), hidden, batch, kv), nodes, kv
            )
            children = self._children(output, node_rows, batch.positions + 2, roots, shape)
            frontier = grow(*children, frontier, level, candidates)
        return select(roots.tokens, candidates, shape)

    def logits(self, output: Tensor) -> Tensor:
        """[num_tokens, hidden_size] -> [num_tokens, this rank's shard of the draft's vocabulary]"""
        return self.head.logits(self.norm(output)[0])

    def _store(self, tokens: Tensor, hidden: Tensor, batch: Batch, kv: Tensor) -> Entries:
        embedded = self.embedding.embed(tokens)
        joined = torch.cat([self.token_norm(embedded)[0], self.hidden_norm(hidden)[0]], dim=1)
        return Entries(hidden, self.attention.store(joined, batch, kv[0]))

    def _finish(self, entries: Entries, segments: Segments, kv: Tensor) -> Tensor:
        attended = self.attention.attend(entries.queries, [segments], kv[0])
        x, stream = self.mlp_norm(attended, entries.hidden)
        return self.mlp(x) + stream

    def _children(
        self, output: Tensor, rows: Tensor, positions: Tensor, roots: Roots, shape: TreeShape
    ) -> tuple[Tensor, Tensor]:
        best = self.head.best(self.logits(output), rows, positions, roots.sampling, shape.topk)
        return best.tokens, best.log_probs


def _read_vocabulary(config: Eagle3Config, weights: Weights) -> Tensor:
    """The target's id for each of the draft's. The checkpoint stores the difference."""
    tokens = torch.arange(config.draft_vocab_size, device=weights.device)
    if not isinstance(weights, RandomWeights):
        tokens += weights.read("d2t", (config.draft_vocab_size,), dtype=torch.int64)
    in_range = 0 <= tokens.min() <= tokens.max() < config.layer.vocab_size
    if not in_range or len(tokens.unique()) < len(tokens):
        raise ConfigError("the draft's d2t must hold offsets to distinct tokens of the target")
    return tokens.int()
