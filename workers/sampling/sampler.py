"""The sampler: picks tokens from logits that may be sharded over the TP ranks."""

import torch
from torch import Tensor

from outrider.kernels.sampling.sample import TopTokens, best_tokens
from outrider.kernels.sampling.topk_topp import SamplingTable, find_cutoffs
from outrider.workers.layers.embedding import ParallelLMHead
from outrider.workers.messages import MAX_SMALL_TOP_K, Filters

_NUM_LARGEST = 2 * MAX_SMALL_TOP_K  # of each shard, with room for the ties that top-k keeps


def sample(
    lm_head: ParallelLMHead,
    logits: Tensor,  # [num_logits, shard size]
    rows: Tensor,  # [num_logits]
    positions: Tensor,  # [num_logits]
    table: SamplingTable,
    count: int,
    filters: Filters,
) -> TopTokens:
    """The `count` best tokens under Gumbel noise, of which the first is the sample.

    The noise does not depend on sharding, so ranks need exchange only each shard's best tokens.
    The result comes out of a collective, so all ranks agree.
    """
    group, token_ids = lm_head.group, lm_head.token_ids
    if _needs_every_logit(lm_head, count, filters):
        logits = group.gather_columns(logits, lm_head.vocab_size)
        cutoffs = find_cutoffs(logits, rows, table) if filters else None
        return best_tokens(logits, rows, positions, table, count, cutoffs, token_ids)

    assert token_ids is not None
    cutoffs = None
    if filters:  # top-k comes first, so the other filters look no further either
        largest = logits.topk(_NUM_LARGEST, sorted=False).values
        cutoffs = find_cutoffs(
            group.gather_columns(largest, group.size * _NUM_LARGEST), rows, table
        )
    local = best_tokens(logits, rows, positions, table, count, cutoffs, token_ids[lm_head.shard])
    packed = torch.stack([field.view(torch.int32) for field in local])
    # Each is [num_logits, num_ranks, count].
    tokens, *floats = group.all_gather(packed[None]).permute(1, 2, 0, 3)
    logprobs, scores = (field.view(torch.float32) for field in floats)
    # A shard whose tokens are all ruled out gives a NaN.
    log_total = (scores - logprobs)[:, :, 0].nan_to_num(-torch.inf).logsumexp(1, keepdim=True)
    # Stable, so that a tie goes to the lower rank, which has the lower index.
    scores, order = scores.flatten(1).sort(stable=True, descending=True)
    scores = scores[:, :count]
    return TopTokens(tokens.flatten(1).gather(1, order[:, :count]), scores - log_total, scores)


def _needs_every_logit(lm_head: ParallelLMHead, count: int, filters: Filters) -> bool:
    shard_size = lm_head.vocab_size // lm_head.group.size
    if lm_head.group.size == 1 or shard_size < count or filters == Filters.ANY:
        return True
    # Top-p's sum over fewer logits would round differently, and the batch chooses `filters`.
    return bool(filters) and (lm_head.batch_invariant or shard_size < _NUM_LARGEST)
