"""A step's last stage: the drafter catches up with what was accepted, and proposes."""

from torch import Tensor

from ..kernels.tree import Tree
from .batch import Batch, even_starts
from .drafters.base import Drafter, Progress, Roots
from .inputs import join
from .outcome import Outcome
from .rows import Rows


def draft(
    drafter: Drafter,
    kv: Tensor,
    rows: Rows,
    outcome: Outcome,
    features: Tensor,  # [num_entries, num_taps * hidden_size]
    batch: Batch | None = None,  # of those entries, if the caller has it
) -> Tree | None:
    inputs, shape = outcome.inputs, outcome.inputs.size.shape
    batch = batch or inputs.lay_out(rows.table, outcome.old_lengths, shape.max_run)
    in_chunks = inputs.chunk_next_tokens.index_copy(
        0, inputs.chunk_ends.long(), outcome.after_chunks
    )
    state = drafter.catch_up(Progress(batch, features, join(outcome.runs.flatten(), in_chunks)), kv)
    if shape.depth == 0:
        return None

    run_starts = even_starts(outcome.run_lengths, shape.max_run)[:-1]
    last_entries = join(
        run_starts + outcome.run_lengths - 1, inputs.chunk_ends + outcome.runs.numel()
    )
    roots = Roots(
        inputs.rows, outcome.last_tokens, outcome.lengths, last_entries, rows.table, rows.sampling
    )
    return drafter.propose(state, roots, shape, kv)
