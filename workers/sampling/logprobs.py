"""Logprobs, hidden states and routed experts, of prompt tokens and output tokens alike.

An output token's logprobs come from the logits that its step already has. Those of a prompt token,
or of a request whose penalties or masks have changed them, are computed anew from the final hidden
states, a block at a time. So they are always the model's own, and a long prompt needs no more
memory than a short one. With `--logprobs-mode processed_logprobs`, an output token's are those that
the sampler saw.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from outrider.kernels.sampling.topk_topp import find_cutoffs
from outrider.workers.batch.async_output import Readback
from outrider.workers.batch.input_batch import TO_BE_SAMPLED, concat
from outrider.workers.batch.request_table import RequestTable
from outrider.workers.batch.step_output import FinishedStep, Logits, StepOutput, path_indices
from outrider.workers.distributed.groups import Group
from outrider.workers.layers.embedding import ParallelLMHead
from outrider.workers.messages import LogprobParams, NewRequest, StepPlan, TokenLogprobs
from outrider.workers.sampling.log_softmax import BLOCK_ROWS, LogSoftmax


class _Span(NamedTuple):
    """One request's entries in the `StepOutput`."""

    row: int
    params: LogprobParams
    entries: range
    has_logits: bool  # whether the step's own logits will do for all of them


class _Block(NamedTuple):
    """The logits for some of the entries that were asked for."""

    entries: slice
    logits: Tensor  # [num_rows, vocab_size or shard size]
    rows: Tensor  # [num_entries] int64

    @classmethod
    def of_all(cls, entries: slice, logits: Tensor) -> "_Block":
        return cls(entries, logits, torch.arange(len(logits), device=logits.device))


@dataclass(frozen=True)
class PendingLogprobs:
    """A step's logprobs on their way to the host. Each has all that any request asked for."""

    spans: list[_Span]
    token_ids: list[int]  # whose logprobs were asked for
    logprobs: Readback  # [num_tokens, 1 + num_token_ids + num_top]: the next token's comes first
    top_tokens: Readback  # [num_tokens, 1 + num_top]: first the next token's rank, or 0 for padding
    # [num_tokens, bytes or 0] each: the hidden states, the aux hidden states and the routed experts
    extras: tuple[Readback, ...]

    def read(self) -> dict[int, list[TokenLogprobs]]:
        """The logprobs by row."""
        tensors = (
            self.logprobs.wait(),
            self.top_tokens.wait().int(),
            *map(Readback.wait, self.extras),
        )
        arrays = [tensor.numpy() for tensor in tensors]
        is_real = arrays[1][:, 0] > 0
        by_token = zip(*(array[is_real] for array in arrays), strict=True)
        ends = np.cumsum([0, *(len(span.entries) for span in self.spans)])
        counts = np.diff(np.append(0, is_real.cumsum())[ends]).tolist()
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

        pairs = zip(self.spans, counts, strict=True)
        return {span.row: list(take(span.params, count)) for span, count in pairs}


class LogprobsComputer:
    def __init__(self, requests: RequestTable, lm_head: ParallelLMHead, is_processed: bool) -> None:
        self._requests, self._lm_head, self._is_processed = requests, lm_head, is_processed
        self._of_shards = LogSoftmax(lm_head.group, lm_head.vocab_size, lm_head.batch_invariant)
        self._of_whole = replace(self._of_shards, group=Group())
        self._params: dict[int, LogprobParams] = {}  # by row

    @property
    def num_bytes(self) -> int:
        """Peak memory: a block's logits, then gathered, in float32, normalized, and as keys."""
        num_copies = 4 + 2 * (self._lm_head.batch_invariant or self._is_processed)
        return num_copies * BLOCK_ROWS * self._lm_head.vocab_size * torch.float32.itemsize

    def compile_kernels(self, logits: Tensor) -> None:
        """So that no request waits for them. `logits` is like a step's, and no rank is called."""
        first = logits.new_zeros(1, dtype=torch.int64)
        if self._is_processed:
            whole = logits.new_zeros(1, self._lm_head.vocab_size, dtype=torch.float32)
            logits = self._as_sampled(whole, first.int() + self._requests.scratch_row)
        self._of_whole(logits, first, first[:, None], 0)

    def add_request(self, request: NewRequest) -> None:
        self._params.pop(request.row, None)
        if request.logprob_params:
            self._params[request.row] = request.logprob_params

    def compute(
        self, plan: StepPlan, logits: Logits, finished: FinishedStep, changed_rows: Container[int]
    ) -> PendingLogprobs | None:
        """The logits of `changed_rows` have had penalties, biases or masks."""
        spans = [*self._spans(plan, finished.output.accepted_tokens.numel(), changed_rows)]
        spans.sort(key=lambda span: not span.has_logits)
        if not (entries := [entry for span in spans for entry in span.entries]):
            return None
        indices = self._requests.upload(entries, torch.int64)
        in_batch = finished.entry_indices()[indices]
        token_ids = sorted({token for span in spans for token in span.params.token_ids})
        next_tokens = finished.output.next_tokens()[indices, None].long()
        asked = self._requests.upload(token_ids, torch.int64).expand(len(entries), -1)
        is_real = _is_committed(finished.output)[indices]
        columns = torch.cat([next_tokens, asked], dim=1)
        num_top = max(span.params.num_top for span in spans)

        if self._is_processed:
            blocks = self._processed(spans, logits, in_batch, _sampled_logits(finished)[indices])
        else:
            blocks = self._raw(spans, logits, in_batch)
        log_softmax = self._of_whole if self._is_processed else self._of_shards
        results = [
            log_softmax(values, rows.where(is_real[block], -1), columns[block], num_top)
            for block, values, rows in blocks
        ]
        logprobs, top = (Readback.start(torch.cat(parts)) for parts in zip(*results, strict=True))

        def extra(field: str, x: Tensor | None, dtype: torch.dtype | None = None) -> Readback:
            if x is None or not any(getattr(span.params, field) for span in spans):
                return Readback.start(torch.empty(len(entries), 0, dtype=torch.uint8))
            return Readback.start(x[in_batch].to(dtype or x.dtype).view(torch.uint8))

        extras = (
            extra("with_hidden", logits.hidden, torch.float32),
            extra("with_aux_hidden", logits.aux_hidden),
            extra("with_routed_experts", logits.routed_experts),
        )
        return PendingLogprobs(spans, token_ids, logprobs, top, extras)

    def _spans(
        self, plan: StepPlan, first_of_chunks: int, changed_rows: Container[int]
    ) -> Iterator[_Span]:
        size, first = plan.shape.max_accept_length, first_of_chunks
        for index, row in enumerate(plan.tree_rows):
            if params := self._params.get(row):
                has_logits = self._is_processed or row not in changed_rows
                yield _Span(row, params, range(index * size, (index + 1) * size), has_logits)
        for chunk in plan.chunks:
            if params := self._params.get(chunk.row):
                entries = range(first, first + len(chunk.tokens))
                yield _Span(chunk.row, params, entries[max(params.start - chunk.start, 0) :], False)
            first += len(chunk.tokens)

    def _raw(self, spans: list[_Span], logits: Logits, in_batch: Tensor) -> Iterator[_Block]:
        if count := _num_with_logits(spans):  # a tree node's logits have its place in the batch
            yield _Block(slice(count), logits.values, in_batch[:count])
        for block in _blocks(count, len(in_batch)):
            yield _Block.of_all(block, self._lm_head.logits(logits.hidden[in_batch[block]]))

    def _processed(
        self, spans: list[_Span], logits: Logits, in_batch: Tensor, sources: Tensor
    ) -> Iterator[_Block]:
        """Whole logits, since the filters need them."""
        rows = self._requests.upload([s.row for s in spans for _ in s.entries], torch.int32)
        count, gather = _num_with_logits(spans), self._of_shards.gather
        for block in (*_blocks(0, count), *_blocks(count, len(in_batch))):
            values = gather(logits.values[sources[block].clamp(min=0)])
            values = self._as_sampled(values, rows[block])
            if block.start >= count:  # a prompt's stay raw
                raw = gather(self._lm_head.logits(logits.hidden[in_batch[block]]))
                values = values.where(sources[block, None] >= 0, raw)
            yield _Block.of_all(block, values)

    def _as_sampled(self, logits: Tensor, rows: Tensor) -> Tensor:
        """Filters and scales them in place. The penalties are in them already."""
        table = self._requests.sampling
        logits.masked_fill_(logits < find_cutoffs(logits, rows, table)[:, None], -torch.inf)
        temperatures = table.temperatures[rows][:, None]
        return logits.div_(torch.where(temperatures > 0, temperatures, 1))


def _num_with_logits(spans: list[_Span]) -> int:
    return sum(len(span.entries) for span in spans if span.has_logits)


def _blocks(start: int, stop: int) -> list[slice]:
    return [slice(first, min(first + BLOCK_ROWS, stop)) for first in range(start, stop, BLOCK_ROWS)]


def _is_committed(output: StepOutput) -> Tensor:
    """[num_entries]: false for the padding of an accepted path."""
    in_chunks = torch.ones_like(output.inputs.chunk_next_tokens, dtype=torch.bool)
    return concat(output.is_accepted().flatten(), in_chunks)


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
