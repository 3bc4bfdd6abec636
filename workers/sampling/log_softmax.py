"""The logprobs of a few tokens in each row of logits. Ranks exchange a few numbers a row."""

from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor

from outrider.kernels.sampling.softmax_stats import softmax_stats
from outrider.workers.distributed.groups import Group

BLOCK_ROWS = 128  # of whole logits that are in memory at once
_NEVER = -9999.0  # the logprob of a token that could not be sampled, as JSON has no infinity


@dataclass(frozen=True)
class LogSoftmax:
    group: Group  # over which the vocabulary is sharded
    vocab_size: int
    batch_invariant: bool

    def __call__(
        self,
        logits: Tensor,  # [num_rows, shard size]
        rows: Tensor,  # [num_tokens] int64: each token's row, or -1 for padding
        columns: Tensor,  # [num_tokens, num_columns]: token ids, and the token's own comes first
        num_top: int,
    ) -> tuple[Tensor, Tensor]:
        """Returns the logprobs of `columns` and then of the top tokens, and the token's rank and
        then the top tokens' ids. Padding has the rank 0.
        """
        readable = rows.clamp(min=0)
        top = self._top_tokens(logits, readable, num_top) if num_top else columns[:, :0]
        picked = self._pick(logits, readable, torch.cat([columns, top], dim=1))
        stats = softmax_stats(logits.contiguous(), rows, picked[:, 0].contiguous())
        largest, total, num_above = reduce(
            _merge, self.group.all_gather(stats).chunk(self.group.size)
        ).split(1, dim=1)
        logprobs = (picked - largest - total.log()).clamp_(min=_NEVER)
        return logprobs, torch.cat([(num_above.long() + 1) * (rows >= 0)[:, None], top], dim=1)

    def gather(self, logits: Tensor) -> Tensor:
        """[num_rows, shard size] -> [num_rows, vocab_size] float32"""
        return self.group.gather_columns(logits, self.vocab_size).float()

    def _pick(self, logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
        """[num_tokens, num_columns] float32: each logit, from the rank that has it."""
        if self.group.size == 1:
            return logits[rows[:, None], tokens].float()
        local = tokens - self.group.shard(self.vocab_size).start
        is_local = (local >= 0) & (local < logits.shape[1])
        own = logits[rows[:, None], local * is_local].float()
        return self.group.all_reduce(own.where(is_local, 0))

    def _top_tokens(self, logits: Tensor, rows: Tensor, count: int) -> Tensor:
        blocks = (self.gather(logits[block]) for block in rows.split(BLOCK_ROWS))
        if self.batch_invariant:
            return torch.cat([_stable_topk(block, count) for block in blocks])
        return torch.cat([block.topk(count).indices for block in blocks])


def _merge(first: Tensor, second: Tensor) -> Tensor:
    """Two shards' `softmax_stats`. A reduction in torch would add them in an order of its own."""
    largest = torch.maximum(first[:, 0], second[:, 0])
    totals = [stats[:, 1] * (stats[:, 0] - largest).exp() for stats in (first, second)]
    return torch.stack([largest, totals[0] + totals[1], first[:, 2] + second[:, 2]], dim=1)


def _stable_topk(logits: Tensor, count: int) -> Tensor:
    """Breaks ties by token id. In `topk` their order depends on `count`, and so on the batch."""
    gaps = (logits.amax(1, keepdim=True) - logits).abs_()  # whose bits sort as they do
    keys = gaps.view(torch.int32).long().bitwise_left_shift_(32)
    return keys.add_(torch.arange(keys.shape[1], device=keys.device)).topk(count, 1, False).indices
