"""A step's last stage: the drafter extends its KV cache with the accepted tokens, and proposes."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.kernels.speculative.tree import Tree, select
from outrider.workers.batch.forward_batch import ForwardBatch, even_cu_seqlens
from outrider.workers.batch.input_batch import InputBatch, concat
from outrider.workers.batch.request_table import RequestTable
from outrider.workers.batch.step_output import StepOutput
from outrider.workers.drafters.base import Drafter, Progress, Roots
from outrider.workers.drafters.ngram import add_ngram_branch
from outrider.workers.kv_cache.interface import CachePool


@dataclass(frozen=True)
class DraftRunner:
    drafter: Drafter
    requests: RequestTable
    kv: Tensor  # the drafter's KV cache, which uses the target's slot numbers
    history: Tensor  # [num_slots] int32: the token after the one in each KV slot
    falls_behind: bool  # whether it idles while speculation is off; a later plan catches it up
    target_pools: Mapping[CacheKind, CachePool]

    def __call__(
        self,
        output: StepOutput,
        features: Tensor,  # [num_entries, num_aux_layers * hidden_size]
        entries: ForwardBatch | None = None,  # if the caller has it already
    ) -> Tree | None:
        """Returns each request's next tree, or None if this step does not speculate."""
        inputs, shape, table = output.inputs, output.inputs.size.shape, self.requests.page_table
        entries = entries or inputs.forward_batch(
            table, output.old_lengths, shape.max_accept_length
        )
        next_tokens = output.next_tokens()
        self.history.index_copy_(0, entries.slots, next_tokens)
        progress = Progress(entries, features, next_tokens, inputs.chunk_first_tokens)
        if shape.depth == 0:
            if not self.falls_behind:
                self.drafter.catch_up(progress, self.kv)
            return None

        path_starts = even_cu_seqlens(output.accept_lengths, shape.max_accept_length)[:-1]
        last_entries = concat(
            path_starts + output.accept_lengths - 1,
            inputs.chunk_ends + output.accepted_tokens.numel(),
        )
        ends = (inputs.rows, output.last_tokens, output.lengths, last_entries)
        sampling = (self.requests.sampling, inputs.size.filters)
        texts = (self.history, self.requests.predictions)
        roots = Roots(*ends, table, *sampling, *texts, self.target_pools)
        candidates = self.drafter.propose(progress, roots, shape, self.kv)
        if shape.ngram_depth:
            candidates = add_ngram_branch(candidates, roots, shape)
        if shape.max_size:
            self.requests.node_budget.store_scores(inputs.rows, candidates, shape.width)
        return select(roots.tokens, candidates, shape.width)

    def by_page(self) -> list[tuple[Tensor, int]]:
        """Its part of each full-attention page, as `CachePool.by_page` gives the target's."""
        return [(self.kv, 2), (self.history, 0)]

    def catch_up(self, inputs: InputBatch) -> None:
        """Writes KV for chunks that the drafter missed. `history` has all but their first token."""
        entries = inputs.forward_batch(self.requests.page_table, inputs.tree_rows, 1)  # no trees
        next_tokens = self.history.index_select(0, entries.slots)
        no_features = torch.empty(len(next_tokens), 0, device=self.kv.device)
        progress = Progress(entries, no_features, next_tokens, inputs.chunk_first_tokens)
        self.drafter.catch_up(progress, self.kv)
