"""Each running request's state on the device, so that a plan need only say what changed."""

from collections.abc import Mapping, Sequence
from math import ceil

import torch
from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.kernels.attention.metadata import PageTable
from outrider.kernels.sampling.topk_topp import SamplingTable
from outrider.kernels.speculative.ngram import Predictions
from outrider.kernels.speculative.tree import Tree
from outrider.workers.batch.node_budget import NodeBudget
from outrider.workers.messages import (
    MAX_PREDICTION,
    PREDICTION_LEAD,
    SCRATCH_PAGE,
    NewPages,
    NewRequest,
    StepPlan,
)


def host_tensor(values: Sequence, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Pinned if `device` is a GPU, so that copying it there does not wait for the step before."""
    return torch.tensor(values, dtype=dtype, pin_memory=device.type == "cuda")


class RequestTable:
    """One row for each running request, and a last one, `scratch_row`, for padding."""

    def __init__(
        self,
        num_rows: int,
        num_positions: int,
        page_sizes: Mapping[CacheKind, int],  # tokens for each column of its page tables
        tree_size: int,
        device: torch.device,
    ) -> None:
        def column(fill: float, dtype: torch.dtype, *size: int) -> Tensor:
            return torch.full((num_rows + 1, *size), fill, dtype=dtype, device=device)

        self.device = device
        self.scratch_row = num_rows
        # Room is reserved in whole pages, and the recurrent group's row begins with its live slot.
        self.page_tables = {
            kind: PageTable(column(SCRATCH_PAGE, torch.int32, ceil(num_positions / size) + 1), size)
            for kind, size in page_sizes.items()
        }
        self.page_table = self.page_tables[CacheKind.FULL]
        self.lengths = column(0, torch.int32)  # committed KV slots, and so the root's position
        self.sampling = SamplingTable(
            seeds=column(0, torch.int64),
            temperatures=column(0, torch.float32),
            top_ks=column(0, torch.int32),
            top_ps=column(1, torch.float32),
            min_ps=column(0, torch.float32),
        )
        self.trees = Tree(  # what each request's next step verifies
            tokens=column(0, torch.int32, tree_size),
            parents=column(-1, torch.int32, tree_size),
            ancestors=column(1, torch.int64, tree_size),
        )
        self.pad_trees_from(1)
        self.node_budget = NodeBudget(num_rows, tree_size, device)
        max_size = PREDICTION_LEAD + min(num_positions, MAX_PREDICTION) if tree_size > 1 else 0
        self.predictions = Predictions(
            tokens=column(0, torch.int32, max_size),
            sizes=column(0, torch.int32),
            cursors=column(0, torch.int32),
        )
        self._predicted_rows: set[int] = set()

    def add_requests(self, requests: Sequence[NewRequest]) -> None:
        if not requests:
            return
        rows = self.upload([request.row for request in requests], torch.int64)
        self.node_budget.reset(rows)
        params = (request.sampling for request in requests)
        fields = ((p.seed, p.temperature, p.top_k, p.top_p, p.min_p) for p in params)
        for column, values in zip(self.sampling, zip(*fields, strict=True), strict=True):
            column.index_copy_(0, rows, self.upload(values, column.dtype))
        for request in requests:
            if request.prediction or request.row in self._predicted_rows:
                self._write_prediction(request.row, request.prediction)

    def set_excerpts(self, by_row: Mapping[int, list[int]]) -> None:
        """Makes them the rows' predictions, in one copy."""
        tokens, sizes, cursors = self.predictions
        width = min(max(map(len, by_row.values())), tokens.shape[1])
        padded = [[min(len(x), width), *(x + [0] * width)[:width]] for x in by_row.values()]
        rows, new = self.upload(list(by_row), torch.int64), self.upload(padded, torch.int32)
        tokens[:, :width].index_copy_(0, rows, new[:, 1:])
        sizes.index_copy_(0, rows, new[:, 0])
        cursors.index_fill_(0, rows, 0)
        self._predicted_rows.update(by_row)

    def add_pages(self, plan: StepPlan) -> None:
        for kind, table in self.page_tables.items():
            if new_pages := plan.new_pages.get(kind):
                self._write_pages(table, new_pages)

    def advance(self, rows: Tensor, lengths: Tensor, trees: Tree | Tensor) -> None:
        """Stores each row's new length and its next tree, which may be just the root's token."""
        rows = rows.long()
        self.lengths.index_copy_(0, rows, lengths)
        self.lengths[self.scratch_row :].zero_()  # padding must not grow
        self._write_trees(rows, trees if isinstance(trees, Tree) else [trees[:, None]])

    def set_trees(self, rows: Sequence[int], trees: Tree) -> None:
        """Stores the trees that a dedicated draft sent, or that were fitted to grammars."""
        self._write_trees(self.upload(rows, torch.int64), trees)

    def pad_trees_from(self, first_node: int) -> None:
        """Turns the nodes from `first_node` on into padding: they are left from older trees."""
        nodes = torch.arange(first_node, self.trees.parents.shape[1], device=self.device)
        self.trees.tokens[:, first_node:] = 0  # another request's token could bring its NaN along
        self.trees.parents[:, first_node:] = -1
        self.trees.ancestors[:, first_node:] = 1 << nodes

    def cut_to_roots(self, rows: Sequence[int]) -> None:
        self.trees.parents.index_fill_(0, self.upload(rows, torch.int64), -1)

    def upload(self, values: Sequence, dtype: torch.dtype) -> Tensor:
        return host_tensor(values, dtype, self.device).to(self.device, non_blocking=True)

    def _write_prediction(self, row: int, prediction: Sequence[int]) -> None:
        tokens, size, cursor = (column[row] for column in self.predictions)
        prediction = prediction[: len(tokens)]
        tokens[: len(prediction)] = self.upload(prediction, torch.int32)
        size.fill_(len(prediction))
        cursor.zero_()
        if prediction:
            self._predicted_rows.add(row)
        else:
            self._predicted_rows.discard(row)

    def _write_pages(self, table: PageTable, new_pages: Sequence[NewPages]) -> None:
        indices: list[int] = []
        pages: list[int] = []
        for new in new_pages:
            assert new.start + len(new.pages) <= table.pages.shape[1]  # or it reaches the next row
            start = new.row * table.pages.shape[1] + new.start
            indices += range(start, start + len(new.pages))
            pages += new.pages
        table.pages.view(-1).index_copy_(
            0, self.upload(indices, torch.int64), self.upload(pages, torch.int32)
        )

    def _write_trees(self, rows: Tensor, columns: Sequence[Tensor]) -> None:
        for stored, new in zip(self.trees, columns, strict=False):
            stored[:, : new.shape[1]].index_copy_(0, rows, new.to(stored.dtype))
