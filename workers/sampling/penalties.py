"""Penalties, logit bias and minimum length: each request's state for them, and applying them."""

from array import array

import torch
from torch import Tensor

from outrider.kernels.sampling.penalties import (
    ENDS,
    IN_PROMPT,
    NO_MASK,
    ONE_OUTPUT,
    PenaltyTable,
    apply_penalties,
)
from outrider.workers.batch.request_table import RequestTable
from outrider.workers.batch.step_output import Logits, StepOutput
from outrider.workers.messages import NewRequest, StepPlan, StepSize


class LogitsProcessor:
    def __init__(self, requests: RequestTable, vocab_size: int, shard_start: int) -> None:
        def column(dtype: torch.dtype, *size: int) -> Tensor:
            return torch.empty(
                (requests.scratch_row + 1, *size), dtype=dtype, device=requests.device
            )

        self._requests, self._shard_start = requests, shard_start
        self._table = PenaltyTable(
            marks=column(torch.int32, vocab_size),
            biases=column(torch.float32, vocab_size),
            penalties=column(torch.float32, 3),
            min_lengths=column(torch.int32),
        )
        self._no_masks = torch.empty(1, dtype=torch.int32, device=requests.device)
        self.active_rows: set[int] = set()  # whose requests have `LogitsParams`

    @property
    def num_bytes(self) -> int:
        return sum(column.nbytes for column in self._table)

    def add_request(self, request: NewRequest) -> None:
        self.active_rows.discard(request.row)
        if (params := request.logits_params) is None:
            return
        self.active_rows.add(request.row)
        upload = self._requests.upload
        marks, biases, penalties, min_length = (column[request.row] for column in self._table)
        prompt = set(request.prompt)
        marked = [*prompt, *params.end_tokens, *request.output]
        amounts = [IN_PROMPT.value] * len(prompt) + [ENDS.value] * len(params.end_tokens)
        amounts += [ONE_OUTPUT.value] * len(request.output)
        marks.zero_().index_add_(0, upload(marked, torch.int64), upload(amounts, torch.int32))
        biased, values = array("i", params.biased_tokens), array("f", params.biases)
        biases.zero_().index_copy_(0, upload(biased, torch.int64), upload(values, torch.float32))
        penalties.copy_(upload(params.penalties, torch.float32))
        min_length.fill_(params.min_length)

    def apply(
        self,
        logits: Logits,
        plan: StepPlan,
        size: StepSize,
        masks: Tensor | None,  # [num_masks, num_words]
        root_masks: dict[int, int],  # by row: the index of its root's mask
    ) -> None:
        """Changes the logits in place. The same kernel applies the grammars' masks."""
        tree_size = size.shape.size
        num_nodes = size.num_trees * tree_size
        # A row, the index of its first logits, and how many it has.
        spans = [(row, index * tree_size, tree_size) for index, row in enumerate(plan.tree_rows)]
        spans += ((chunk.row, num_nodes + index, 1) for index, chunk in enumerate(plan.chunks))
        jobs = [(*s, root_masks.get(s[0], NO_MASK)) for s in spans if s[0] in self.active_rows]
        if jobs:
            apply_penalties(
                logits.values,
                logits.positions,
                self._requests.upload(jobs, torch.int32),
                self._table,
                self._requests.trees,
                self._no_masks if masks is None else masks,
                self._shard_start,
                tree_size,
            )

    def count_output(self, output: StepOutput, plan: StepPlan) -> None:
        """Adds the step's new tokens to the counts that the penalties read."""
        marks, upload = self._table.marks, self._requests.upload
        trees = [(n, row) for n, row in enumerate(plan.tree_rows) if row in self.active_rows]
        if trees:
            indices, rows = upload(trees, torch.int64).unbind(1)
            is_new = output.is_accepted()[indices]  # [num_trees, max_accept_length]
            cells = rows[:, None] * marks.shape[1] + output.accepted_tokens[indices]
            marks.view(-1).index_add_(0, cells.flatten(), is_new.flatten().int() * ONE_OUTPUT.value)
        for index, chunk in enumerate(plan.chunks):
            if chunk.row in self.active_rows and chunk.is_last:
                token = output.after_chunks[index : index + 1]
                marks[chunk.row].index_add_(0, token, torch.full_like(token, ONE_OUTPUT.value))
