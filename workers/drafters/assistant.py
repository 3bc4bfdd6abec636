"""Gemma 4's assistant: a few small layers that attend to the target's own KV cache.

Like an MTP layer, it reads the target's last hidden state and the token after it, and then its own
output. But it has no KV, and every pass is at the root's position. So it has nothing to catch up
on, and a tree's nodes never see each other.
"""

import torch
from torch import Tensor

from outrider.configs.errors import ConfigError
from outrider.configs.speculative.draft_config import AssistantConfig
from outrider.configs.speculative.tree_shape import TreeShape
from outrider.kernels.attention.metadata import AttentionMetadata
from outrider.kernels.attention.paged import paged_attention
from outrider.kernels.speculative.tree import Candidates, Frontier
from outrider.workers.batch.forward_batch import even_cu_seqlens
from outrider.workers.drafters.base import Drafter, Progress, Roots, Setup
from outrider.workers.drafters.checkpoint import draft_context, restrict_vocab
from outrider.workers.drafters.levels import grow_tree
from outrider.workers.kv_cache.kv_pool import KVPool
from outrider.workers.layers.attention import KVSharingAttention, PagedAttention
from outrider.workers.layers.embedding import ParallelLMHead, VocabLayers
from outrider.workers.layers.linear import replicated_linear
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.models import gemma4
from outrider.workers.models.layer import MixerLayer
from outrider.workers.weights.random_weights import RandomWeights


class Assistant(Drafter):
    def __init__(self, setup: Setup) -> None:
        config, target = setup.draft.config, setup.target_decoder
        assert isinstance(config, AssistantConfig)
        assert target
        context, self._embed = draft_context(setup), target.embed
        mixers = (layer.mixer for layer in target.layers if isinstance(layer, MixerLayer))
        last = {bool(m.options.window): m for m in mixers if isinstance(m, PagedAttention)}
        self.layers = gemma4.layers(context, setup.num_positions, last)
        self._epilogues, self.norm = gemma4.Epilogues(context), RMSNorm(context, "norm")
        size = context.config.hidden_size
        self._project_in = replicated_linear(context, "pre_projection", 2 * setup.hidden_size)
        self._project_out = replicated_linear(context, "post_projection", size, setup.hidden_size)
        self.lm_head = restrict_vocab(VocabLayers(context).lm_head, setup)
        self._clusters = config.clusters and _Clusters(context, self.lm_head, *config.clusters)
        context.weights.check_all_read("embed_tokens.weight")  # of use only as a tied LM head

    def propose(self, progress: Progress, roots: Roots, shape: TreeShape, kv: Tensor) -> Candidates:
        features = progress.features.index_select(0, roots.last_entries)
        normed = self._run(roots.tokens, features, roots)

        def logits_of(frontier: Frontier, level: int) -> Tensor:
            nonlocal normed
            hidden = self._project_out(normed).index_select(0, frontier.sources.flatten())
            normed = self._run(frontier.tokens.flatten(), hidden, roots)
            return self.logits(normed)

        return grow_tree(roots, shape, self.lm_head, self.logits(normed), logits_of)

    def logits(self, normed: Tensor) -> Tensor:
        logits = self.lm_head.logits(normed)
        return self._clusters.keep_best(logits, normed) if self._clusters else logits

    def _run(self, tokens: Tensor, hidden: Tensor, roots: Roots) -> Tensor:
        """One pass over the same number of nodes for each row: [num_nodes, hidden_size]."""
        x = self._project_in(torch.cat([self._embed(tokens), hidden], dim=1))
        positions = roots.positions.repeat_interleave(len(tokens) // len(roots.rows))
        epilogue = self._epilogues(tokens, x)
        # As if from the last token that has KV. A padding row has none.
        last = (even_cu_seqlens(roots.rows, 1), (roots.positions - 1).clamp_(min=0), 1)
        for index, layer in enumerate(self.layers):
            attention, pool = layer.mixer, roots.target_pools[layer.mixer.cache_kind]
            assert isinstance(attention, KVSharingAttention)
            assert isinstance(pool, KVPool)
            queries = attention.queries(layer.input_norm(x)[0], positions)
            metadata = AttentionMetadata(pool.table, roots.rows, *last)
            mixed = attention.project_output(_attend(attention, queries, metadata, pool.kv[-1]))
            x = epilogue(index, torch.add(*layer.post_mixer(mixed, x)))
        return self.norm(x)[0]


def _attend(
    attention: PagedAttention,
    queries: Tensor,  # [num_nodes, num_heads, head_dim]
    metadata: AttentionMetadata,  # with one query for each row
    kv: Tensor,
) -> Tensor:
    """A row's nodes all see the same keys, so they go in as more heads of a single query."""
    num_rows, (num_nodes, num_heads, head_dim) = len(metadata), queries.shape
    by_node = queries.view(num_rows, num_nodes // num_rows, kv.shape[2], -1)
    as_heads = by_node.transpose(1, 2).reshape(num_rows, -1, head_dim)
    paged_attention(as_heads, kv, metadata, attention.options, out := torch.empty_like(as_heads))
    by_kv_head = out.view(num_rows, kv.shape[2], num_nodes // num_rows, -1)
    return by_kv_head.transpose(1, 2).reshape(num_nodes, num_heads * head_dim)


class _Clusters:
    """Some assistants sort the vocabulary into clusters, and guess only from the best few."""

    def __init__(
        self, context: LoadContext, lm_head: ParallelLMHead, count: int, top_k: int
    ) -> None:
        config, weights, self._top_k = context.config, context.weights, top_k
        name, places = "masked_embedding", torch.arange(config.vocab_size, device=weights.device)
        self._centroids = replicated_linear(context, f"{name}.centroids", config.hidden_size, count)
        order = places
        if not isinstance(weights, RandomWeights):
            order = weights.read(f"{name}.token_ordering", (config.vocab_size,), dtype=torch.int64)
        if not order.sort().values.equal(places):
            raise ConfigError("the draft's token_ordering must hold each token once")
        by_token = order.argsort() // (config.vocab_size // count)
        own = places if lm_head.token_ids is None else lm_head.token_ids
        self._of_logit = by_token[own[lm_head.shard]]  # [shard size]

    def keep_best(self, logits: Tensor, normed: Tensor) -> Tensor:
        scores = self._centroids(normed)
        is_dropped = scores < scores.topk(self._top_k).values[:, -1:]
        return logits.masked_fill_(is_dropped.index_select(1, self._of_logit), -torch.inf)
