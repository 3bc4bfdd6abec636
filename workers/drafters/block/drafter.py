"""A block drafter: one pass gives logits for every depth, and the tree is then built from those."""

import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.configs.speculative.block_config import BlockConfig
from outrider.configs.speculative.tree_shape import MAX_TOPK, TreeShape
from outrider.kernels.activation import softcap
from outrider.kernels.attention.metadata import AttentionMetadata
from outrider.kernels.speculative.shortlist_tree import grow_from_shortlists
from outrider.kernels.speculative.tree import Candidates, Frontier
from outrider.workers.batch.forward_batch import ForwardBatch, even_cu_seqlens
from outrider.workers.drafters.base import Drafter, Progress, Roots, Setup
from outrider.workers.drafters.block.backbone import Backbone
from outrider.workers.drafters.block.markov import MarkovHead
from outrider.workers.drafters.block.selector import Selector
from outrider.workers.drafters.checkpoint import cheapest, draft_head_context, load_draft_lm_head
from outrider.workers.drafters.levels import grow_tree
from outrider.workers.messages import Filters
from outrider.workers.sampling.sampler import sample

# The first three are frozen copies of the target's. The last predicts acceptance under rejection
# sampling, where a path's own score serves here.
UNUSED_TENSORS = ("embed_tokens.", "lm_head.", "verifier_", "confidence_head.", "t2d")


class BlockDrafter(Drafter):
    def __init__(self, setup: Setup) -> None:
        assert isinstance(setup.draft.config, BlockConfig)
        self.config = config = setup.draft.config
        context, _ = draft_head_context(setup, "layers.0")
        self.backbone = Backbone(context, config, setup.num_positions)
        layers, self.embed_tokens = self.backbone.layers, setup.target.embed_tokens
        self.kv_layout = layers[0].attention.cache_layout.with_layers(len(layers))
        if config.draft_vocab_size == setup.vocab_size and "d2t" not in context.weights:
            self.lm_head = cheapest(setup.target.lm_head.uncapped(), setup)
        else:
            self.lm_head = load_draft_lm_head(setup, context, config.draft_vocab_size)
        self.markov = config.markov and MarkovHead(context, config.markov, self.lm_head)
        self.selector = config.dflash_2 and Selector(context, config.dflash_2)
        for prefix in UNUSED_TENSORS:
            context.weights.skip(prefix)
        context.weights.check_all_read()

    def catch_up(self, progress: Progress, kv: Tensor) -> None:
        self.backbone.store_context(progress.features, progress.forward_batch, kv)

    def propose(self, progress: Progress, roots: Roots, shape: TreeShape, kv: Tensor) -> Candidates:
        # The whole block runs at any depth, since its slots have been trained to see each other.
        rows, size = roots.rows, self.config.block_size
        tokens = F.pad(roots.tokens[:, None], (0, size - 1), value=self.config.mask_token_id)
        x = self.embed_tokens(tokens.flatten())
        if self.config.embedding_scale != 1:
            x *= self.config.embedding_scale
        slots = AttentionMetadata(
            roots.table, rows, even_cu_seqlens(rows, size), roots.positions, size
        )
        blocks = ForwardBatch.locate(len(x), slots)
        hidden = self.backbone(progress.features, progress.forward_batch, x, blocks, kv)
        first = size - self.config.num_guesses
        hidden = hidden.view(len(rows), size, -1)[:, first : first + shape.depth].contiguous()
        build = self._tree_by_markov_head if self.markov else self._tree_by_shortlists
        return build(roots, shape, hidden, self.logits(hidden))

    def logits(self, hidden: Tensor) -> Tensor:
        """[num_rows, depth, hidden_size] -> [num_rows, depth, shard size]"""
        logits, cap = self.lm_head.logits(hidden.flatten(0, 1)), self.config.logit_softcap
        if self.config.logit_scale != 1:
            logits *= self.config.logit_scale
        return (softcap(logits, cap) if cap else logits).unflatten(0, hidden.shape[:2])

    def _tree_by_markov_head(
        self, roots: Roots, shape: TreeShape, hidden: Tensor, logits: Tensor
    ) -> Candidates:
        markov, state = self.markov, None
        assert markov

        def children_of(tokens: Tensor, level: int, before: Tensor | None) -> Tensor:
            nonlocal state
            bias, state = markov(tokens, hidden[:, level], before)
            bias.unflatten(0, (len(logits), -1)).add_(logits[:, level, None])
            return bias

        def logits_of(frontier: Frontier, level: int) -> Tensor:
            before = None if state is None else state.index_select(0, frontier.sources.flatten())
            return children_of(frontier.tokens.flatten(), level, before)

        return grow_tree(roots, shape, self.lm_head, children_of(roots.tokens, 0, None), logits_of)

    def _tree_by_shortlists(
        self, roots: Roots, shape: TreeShape, hidden: Tensor, logits: Tensor
    ) -> Candidates:
        """The shortlists are chosen with the noise that the target will sample with."""
        own, depth = self.config.dflash_2, shape.depth
        count = max(min(own.selector_top_k, MAX_TOPK) if own else 0, shape.topk)
        levels = torch.arange(1, depth + 1, dtype=torch.int32, device=logits.device)
        places = (
            roots.rows.repeat_interleave(depth),
            (roots.positions[:, None] + levels).flatten(),
        )
        filters = roots.filters if count == 1 else Filters.NONE
        best = sample(self.lm_head, logits.flatten(0, 1), *places, roots.sampling, count, filters)
        shortlists = best.tokens.unflatten(0, (-1, depth))
        logprobs = best.logprobs.unflatten(0, (-1, depth))[:, :, None]
        if self.selector:
            pairs = self.selector.pair_scores(roots.tokens, shortlists, hidden.flatten(0, 1))
            # The pairs move probability within a shortlist, and leave the rest outside it.
            logprobs = (logprobs + pairs).log_softmax(3) + logprobs.logsumexp(3, keepdim=True)
        children = logprobs.topk(shape.topk)
        return grow_from_shortlists(shortlists, children.indices, children.values)
