"""Logprobs, hidden states and routed experts, of prompt tokens and output tokens alike.

The logits are computed anew from the final hidden states, a block at a time. So they are the
model's own, before any penalty or mask, and a long prompt needs no more memory than a short one.
With `--logprobs-mode processed_logprobs`, an output token's are those that the sampler saw.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.kernels.sampling.topk_topp import find_cutoffs
from outrider.workers.batch.async_output import Readback
from outrider.workers.batch.input_batch import TO_BE_SAMPLED
from outrider.workers.batch.request_table import RequestTable
from outrider.workers.batch.step_output import FinishedStep, Logits, path_indices
from outrider.workers.layers.embedding import ParallelLMHead
from outrider.workers.messages import LogprobParams, NewRequest, StepPlan, TokenLogprobs

_BLOCK = 128  # tokens whose logits are in memory at once
_ALIGNMENT = 16
_NEVER = -9999.0  # the logprob of a token that could not be sampled, as JSON has no infinity


@dataclass(frozen=True)
class PendingLogprobs:
    """A step's logprobs on their way to the host. Each has all that any request asked for."""

    spans: list[tuple[int, LogprobParams, int]]  # a row, its params, and its number of tokens
    token_ids: list[int]  # whose logprobs were asked for
    logprobs: Readback  # [num_tokens, 1 + num_token_ids + num_top]: the next token's comes first
    top_tokens: Readback  # [num_tokens, 1 + num_top]: the next token's rank comes first
    # [num_tokens, bytes or 0] each: the hidden states, the aux hidden states and the routed experts
    extras: tuple[Readback, ...]

    def read(self) -> dict[int, list[TokenLogprobs]]:
        """The logprobs by row. A tree's list is padded to `max_accept_length`."""
        tensors = (
            self.logprobs.wait(),
            self.top_tokens.wait().int(),
            *map(Readback.wait, self.extras),
        )
        by_token = zip(*(tensor.numpy() for tensor in tensors), strict=True)
        columns = {token: 1 + index for index, token in enumerate(self.token_ids)}

        def take(params: LogprobParams, count: int) -> Iterator[TokenLogprobs]:
            asked = np.array([columns[token] for token in params.token_ids], np.intp)
            for values, tokens, hidden, aux_hidden, routed_experts in islice(by_token, count):
                yield TokenLogprobs(
                    float(values[0]),
                    int(tokens[0]),
                    tokens[1 : 1 + params.num_top].tobytes(),
                    values[1 + len(columns) :][: params.num_top].tobytes(),
                    values[asked].tobytes(),
                    hidden.tobytes() * params.with_hidden,
                    aux_hidden.tobytes() * params.with_aux_hidden,
                    routed_experts.tobytes() * params.with_routed_experts,
                )

        return {row: list(take(params, count)) for row, params, count in self.spans}


class LogprobsComputer:
    def __init__(self, requests: RequestTable, lm_head: ParallelLMHead, is_processed: bool) -> None:
        self._requests, self._lm_head, self._is_processed = requests, lm_head, is_processed
        self._params: dict[int, LogprobParams] = {}  # by row

    @property
    def num_bytes(self) -> int:
        """Peak memory: a block's logits, then gathered, in float32, normalized, and as keys."""
        num_copies = 4 + 2 * (self._lm_head.batch_invariant or self._is_processed)
        return num_copies * _BLOCK * self._lm_head.vocab_size * torch.float32.itemsize

    def add_request(self, request: NewRequest) -> None:
        self._params.pop(request.row, None)
        if request.logprob_params:
            self._params[request.row] = request.logprob_params

    def compute(
        self, plan: StepPlan, logits: Logits, finished: FinishedStep
    ) -> PendingLogprobs | None:
        entries, spans = list[int](), []
        for row, wanted in self._wanted_entries(plan, finished.output.accepted_tokens.numel()):
            entries += wanted
            spans.append((row, self._params[row], len(wanted)))
        if not entries:
            return None
        indices = self._requests.upload(entries, torch.int64)
        in_batch = finished.entry_indices()[indices]
        hidden = logits.hidden[in_batch]
        token_ids = sorted({token for _, params, _ in spans for token in params.token_ids})
        next_tokens = finished.output.next_tokens()[indices, None].long()
        asked = self._requests.upload(token_ids, torch.int64).expand(len(entries), -1)
        columns = torch.cat([next_tokens, asked], dim=1)
        num_top = max(params.num_top for _, params, _ in spans)
        if self._is_processed:
            sources = _sampled_logits(finished)[indices]
            rows = [row for row, _, count in spans for _ in range(count)]
            sampled = (sources, self._requests.upload(rows, torch.int32))
        results = []
        for block in (slice(start, start + _BLOCK) for start in range(0, len(entries), _BLOCK)):
            values = self._gather(self._lm_head.logits(hidden[block]))
            if self._is_processed:
                values = self._as_sampled(values, logits.values, *(x[block] for x in sampled))
            results.append(self._compute_block(values, columns[block], num_top))
        logprobs, top = (Readback.start(torch.cat(parts)) for parts in zip(*results, strict=True))

        def extra(field: str, x: Tensor | None, dtype: torch.dtype | None = None) -> Readback:
            if x is None or not any(getattr(params, field) for _, params, _ in spans):
                return Readback.start(hidden.new_empty(len(hidden), 0, dtype=torch.uint8))
            return Readback.start(x[in_batch].to(dtype or x.dtype).view(torch.uint8))

        extras = (
            extra("with_hidden", logits.hidden, torch.float32),
            extra("with_aux_hidden", logits.aux_hidden),
            extra("with_routed_experts", logits.routed_experts),
        )
        return PendingLogprobs(spans, token_ids, logprobs, top, extras)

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

    def _gather(self, shard: Tensor) -> Tensor:
        return self._lm_head.group.gather_columns(shard, self._lm_head.vocab_size).float()

    def _as_sampled(self, raw: Tensor, sampled: Tensor, sources: Tensor, rows: Tensor) -> Tensor:
        """Replaces the raw logits where a token was sampled: penalized, filtered and scaled."""
        logits, table = self._gather(sampled[sources.clamp(min=0)]), self._requests.sampling
        logits.masked_fill_(logits < find_cutoffs(logits, rows, table)[:, None], -torch.inf)
        temperatures = table.temperatures[rows][:, None]
        logits /= torch.where(temperatures > 0, temperatures, 1)
        return torch.where(sources[:, None] >= 0, logits, raw)

    def _compute_block(
        self, logits: Tensor, columns: Tensor, num_top: int
    ) -> tuple[Tensor, Tensor]:
        """Returns `PendingLogprobs.logprobs` and `top_tokens`. The next token is column 0."""
        lm_head = self._lm_head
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
        return values.clamp(min=_NEVER), torch.cat([ranks, top], dim=1)


def _sampled_logits(finished: FinishedStep) -> Tensor:
    """[num_entries]: the row of `Logits.values` that each entry's next token came from, or -1."""
    inputs = finished.output.inputs
    num_nodes, ends = (
        inputs.size.num_tokens - inputs.size.num_chunk_tokens,
        inputs.chunk_ends.long(),
    )
    in_chunks = torch.full_like(inputs.chunk_next_tokens, -1, dtype=torch.int64)
    in_chunks[ends] = num_nodes + torch.arange(len(ends), device=ends.device)
    in_chunks.masked_fill_(inputs.chunk_next_tokens != TO_BE_SAMPLED, -1)
    return torch.cat([path_indices(inputs, finished.paths).long(), in_chunks])


def _stable_topk(logprobs: Tensor, count: int) -> Tensor:
    """Breaks ties by token id. In `topk` their order depends on `count`, and so on the batch."""
    keys = logprobs.abs().view(torch.int32).long().bitwise_left_shift_(32)
    return keys.add_(torch.arange(keys.shape[1], device=keys.device)).topk(count, 1, False).indices
