"""Logprobs and final hidden states, of prompt tokens and output tokens alike.

The logits are computed anew from the final hidden states, a block at a time. So they are the
model's own, before any penalty or mask, and a long prompt needs no more memory than a short one.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.workers.batch.async_output import Readback
from outrider.workers.batch.request_table import RequestTable
from outrider.workers.batch.step_output import FinishedStep
from outrider.workers.layers.embedding import ParallelLMHead
from outrider.workers.messages import LogprobParams, NewRequest, StepPlan, TokenLogprobs

_BLOCK = 128  # tokens whose logits are in memory at once
_ALIGNMENT = 16


@dataclass(frozen=True)
class PendingLogprobs:
    """A step's logprobs on their way to the host. Each has all that any request asked for."""

    spans: list[tuple[int, LogprobParams, int]]  # a row, its params, and its number of tokens
    token_ids: list[int]  # whose logprobs were asked for
    logprobs: Readback  # [num_tokens, 1 + num_token_ids + num_top]: the next token's comes first
    top_tokens: Readback  # [num_tokens, 1 + num_top]: the next token's rank comes first
    hidden: Readback  # [num_tokens, hidden_size or 0] float32

    def read(self) -> dict[int, list[TokenLogprobs]]:
        """The logprobs by row. A tree's list is padded to `max_accept_length`."""
        tensors = (self.logprobs.wait(), self.top_tokens.wait().int(), self.hidden.wait())
        by_token = zip(*(tensor.numpy() for tensor in tensors), strict=True)
        columns = {token: 1 + index for index, token in enumerate(self.token_ids)}

        def take(params: LogprobParams, count: int) -> Iterator[TokenLogprobs]:
            asked = np.array([columns[token] for token in params.token_ids], np.intp)
            for values, tokens, hidden in islice(by_token, count):
                yield TokenLogprobs(
                    float(values[0]),
                    int(tokens[0]),
                    tokens[1 : 1 + params.num_top].tobytes(),
                    values[1 + len(columns) :][: params.num_top].tobytes(),
                    values[asked].tobytes(),
                    hidden.tobytes() * params.with_hidden,
                )

        return {row: list(take(params, count)) for row, params, count in self.spans}


class LogprobsComputer:
    def __init__(self, requests: RequestTable, lm_head: ParallelLMHead) -> None:
        self._requests, self._lm_head = requests, lm_head
        self._params: dict[int, LogprobParams] = {}  # by row

    @property
    def num_bytes(self) -> int:
        """Peak memory: a block's logits, then gathered, in float32, normalized, and as keys."""
        num_copies = 4 + 2 * self._lm_head.batch_invariant
        return num_copies * _BLOCK * self._lm_head.vocab_size * torch.float32.itemsize

    def add_request(self, request: NewRequest) -> None:
        self._params.pop(request.row, None)
        if request.logprob_params:
            self._params[request.row] = request.logprob_params

    def compute(
        self,
        plan: StepPlan,
        hidden: Tensor,  # [num_tokens, hidden_size], of the whole step
        finished: FinishedStep,
    ) -> PendingLogprobs | None:
        entries, spans = list[int](), []
        for row, wanted in self._wanted_entries(plan, finished.output.accepted_tokens.numel()):
            entries += wanted
            spans.append((row, self._params[row], len(wanted)))
        if not entries:
            return None
        indices = self._requests.upload(entries, torch.int64)
        hidden = hidden[finished.entry_indices()[indices]]
        token_ids = sorted({token for _, params, _ in spans for token in params.token_ids})
        next_tokens = finished.output.next_tokens()[indices, None].long()
        asked = self._requests.upload(token_ids, torch.int64).expand(len(entries), -1)
        columns = torch.cat([next_tokens, asked], dim=1)
        num_top = max(params.num_top for _, params, _ in spans)
        blocks = zip(hidden.split(_BLOCK), columns.split(_BLOCK), strict=True)
        logprobs, top = zip(*(self._compute_block(*x, num_top) for x in blocks), strict=True)
        if not any(params.with_hidden for _, params, _ in spans):
            hidden = hidden[:, :0]
        results = (torch.cat(logprobs), torch.cat(top), hidden.float())
        return PendingLogprobs(spans, token_ids, *map(Readback.start, results))

    def _wanted_entries(self, plan: StepPlan, first_of_chunks: int) -> Iterator[tuple[int, range]]:
        """Each row that asked for logprobs, and its entries in the `StepOutput`."""
        max_accept_length, first = plan.shape.max_accept_length, first_of_chunks
        for index, row in enumerate(plan.tree_rows):
            if row in self._params:
                yield row, range(index * max_accept_length, (index + 1) * max_accept_length)
        for chunk in plan.chunks:
            if params := self._params.get(chunk.row):
                skipped = max(params.start - chunk.start, 0)
                yield chunk.row, range(first + skipped, first + len(chunk.tokens))
            first += len(chunk.tokens)

    def _compute_block(
        self, hidden: Tensor, columns: Tensor, num_top: int
    ) -> tuple[Tensor, Tensor]:
        """Returns `PendingLogprobs.logprobs` and `top_tokens`. The next token is column 0."""
        lm_head = self._lm_head
        logits = lm_head.group.gather_columns(lm_head.logits(hidden), lm_head.vocab_size).float()
        if lm_head.batch_invariant:  # torch sums a row in an order that depends on its alignment
            logits = F.pad(logits, (0, -lm_head.vocab_size % _ALIGNMENT), value=-torch.inf)
        logprobs = logits.log_softmax(1)  # [num_tokens, vocab_size]
        if lm_head.batch_invariant:
            top = _stable_topk(logprobs, num_top)
        else:
            top = logprobs.topk(num_top).indices
        values = logprobs.gather(1, torch.cat([columns, top], dim=1))
        # In place, and summed as floats, since a sum of booleans copies them all to int64.
        ranks = 1 + logprobs.gt_(values[:, :1]).sum(1, keepdim=True).long()
        return values, torch.cat([ranks, top], dim=1)


def _stable_topk(logprobs: Tensor, count: int) -> Tensor:
    """Breaks ties by token id. In `topk` their order depends on `count`, and so on the batch."""
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(32)
    return keys.add_(torch.arange(keys.shape[1], device=keys.device)).topk(count, 1, False).indices
