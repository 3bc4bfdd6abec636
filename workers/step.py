"""One speculative step, in three stages: run the target, sample and accept, draft.

The flat batch is every row's tree and then the prompt chunks. No shape depends on what is accepted
and nothing waits for the host, so the whole step can be captured as one CUDA graph. Plain decoding
is the same step with a lone root and no drafter.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels.accept import Accepted, accept
from ..kernels.compact import compact
from ..kernels.paging import Segments
from ..kernels.sample import best_tokens
from ..kernels.tree import Tree
from ..kernels.truncate import find_cutoffs
from .batch import Batch, even_starts
from .drafters.base import Drafter, Progress, Roots
from .inputs import TO_BE_SAMPLED, StepInputs
from .models.decoder import Decoder
from .pool import KVPool
from .rows import Rows


@dataclass(frozen=True)
class Verified:
    """The target's view of a step. A *choice* is a tree node or the last token of a chunk."""

    trees: Tree
    lengths: Tensor  # [num_trees], before this step
    batch: Batch
    streams: list[Tensor]  # [num_tokens, hidden_size] for each of the drafter's taps
    logits: Tensor  # [num_choices, vocab_size]
    rows: Tensor  # [num_choices]
    positions: Tensor  # [num_choices], of the token that is to be sampled


@dataclass(frozen=True)
class Outcome:
    accepted: Accepted
    after_chunks: Tensor  # [num_chunks]: the token after each, given or sampled
    last_tokens: Tensor  # [num_rows]: the next roots
    lengths: Tensor  # [num_rows], after this step


@dataclass(frozen=True)
class Step:
    target: Decoder
    drafter: Drafter | None
    rows: Rows
    pool: KVPool

    def __call__(self, inputs: StepInputs) -> Tensor:
        """Returns each tree's run length, then the padded runs, then the token after each chunk."""
        verified = self.verify(inputs)
        outcome = self.decide(inputs, verified)
        trees = self.draft(inputs, verified, outcome)
        self.rows.advance(inputs.rows, outcome.lengths, trees or outcome.last_tokens)
        accepted = outcome.accepted
        return torch.cat([accepted.lengths, accepted.tokens.flatten(), outcome.after_chunks])

    def verify(self, inputs: StepInputs) -> Verified:
        tree_rows, chunk_rows = inputs.rows.tensor_split([inputs.size.num_trees])
        width = inputs.size.shape.size
        trees = Tree(*(column[:, :width].index_select(0, tree_rows) for column in self.rows.trees))
        lengths = self.rows.lengths.index_select(0, tree_rows)
        batch = self._lay_out(inputs, lengths, width, trees.ancestors.flatten())
        tokens = _join(trees.tokens.flatten(), inputs.chunk_tokens)
        taps = self.drafter.taps if self.drafter else ()
        hidden, streams = self.target(tokens, batch, self.pool.target, taps)

        num_nodes, chunk_ends = trees.tokens.numel(), _chunk_ends(inputs)
        hidden, positions = (
            _join(values[:num_nodes], values[num_nodes:].index_select(0, chunk_ends))
            for values in (hidden, batch.positions)
        )
        rows = _join(tree_rows[:, None].expand_as(trees.tokens).flatten().contiguous(), chunk_rows)
        logits = self.target.head.logits(hidden)
        return Verified(trees, lengths, batch, streams, logits, rows, positions + 1)

    def decide(self, inputs: StepInputs, verified: Verified) -> Outcome:
        # Every node samples as plain decoding would there, so the draft cannot change the output.
        logits, rows, sampling = verified.logits, verified.rows, self.rows.sampling
        cutoffs = find_cutoffs(logits, rows, sampling)
        sampled, _ = best_tokens(logits, rows, verified.positions, sampling, 1, cutoffs)

        trees, num_nodes, shape = verified.trees, verified.trees.tokens.numel(), inputs.size.shape
        accepted = accept(sampled[:num_nodes].view_as(trees.tokens), trees, shape.max_run)
        run_ends = accepted.tokens
        if shape.depth > 0:
            slots = verified.batch.slots[:num_nodes].view_as(trees.tokens)
            compact(self.pool.target, slots, accepted)
            run_ends = run_ends.gather(1, (accepted.lengths - 1).long()[:, None])

        given = inputs.chunk_next_tokens.index_select(0, _chunk_ends(inputs))
        after_chunks = torch.where(given == TO_BE_SAMPLED, sampled[num_nodes:, 0], given)
        lengths = _join(verified.lengths + accepted.lengths, verified.positions[num_nodes:])
        return Outcome(accepted, after_chunks, _join(run_ends.flatten(), after_chunks), lengths)

    def draft(self, inputs: StepInputs, verified: Verified, outcome: Outcome) -> Tree | None:
        if self.drafter is None or self.pool.draft is None:
            return None
        state = self.drafter.catch_up(self._progress(inputs, verified, outcome), self.pool.draft)
        shape, num_trees = inputs.size.shape, inputs.size.num_trees
        if shape.depth == 0:
            return None
        run_starts = even_starts(outcome.accepted.lengths, shape.max_run)[:-1]
        last_entries = _join(
            run_starts + outcome.accepted.lengths - 1,
            _chunk_ends(inputs) + num_trees * shape.max_run,
        )
        roots = Roots(
            inputs.rows,
            outcome.last_tokens,
            outcome.lengths,
            last_entries,
            self.rows.table,
            self.rows.sampling,
        )
        return self.drafter.propose(state, roots, shape, self.pool.draft)

    def _progress(self, inputs: StepInputs, verified: Verified, outcome: Outcome) -> Progress:
        """Each accepted path, padded to the longest possible run, and then the chunks."""
        accepted, shape = outcome.accepted, inputs.size.shape
        batch, features = verified.batch, torch.cat(verified.streams, dim=1)
        if shape.depth > 0:  # a lone root is its own path
            tree_starts = even_starts(accepted.lengths, shape.size)[:-1, None]
            on_paths = features.index_select(0, (tree_starts + accepted.nodes).flatten())
            features = _join(on_paths, features[verified.trees.tokens.numel() :])
            batch = self._lay_out(inputs, verified.lengths, shape.max_run, ancestors=None)
        chunk_next_tokens = inputs.chunk_next_tokens.index_copy(
            0, _chunk_ends(inputs).long(), outcome.after_chunks
        )
        return Progress(batch, features, _join(accepted.tokens.flatten(), chunk_next_tokens))

    def _lay_out(
        self, inputs: StepInputs, lengths: Tensor, width: int, ancestors: Tensor | None
    ) -> Batch:
        """A batch of `width` tokens for each row that has a tree, and then the chunks."""
        size, table = inputs.size, self.rows.table
        tree_rows, chunk_rows = inputs.rows.tensor_split([size.num_trees])
        offset = size.num_trees * width
        chunk_starts = inputs.chunk_starts + offset if size.num_chunks else inputs.chunk_starts
        return Batch.locate(
            offset + size.num_chunk_tokens,
            Segments(table, tree_rows, even_starts(tree_rows, width), lengths, width, ancestors),
            Segments(
                table, chunk_rows, chunk_starts, inputs.chunk_prefix_lengths, size.longest_chunk
            ),
        )


def _chunk_ends(inputs: StepInputs) -> Tensor:
    """Each chunk's last token, as an index into the chunks' tokens."""
    return inputs.chunk_starts[1:] - 1


def _join(from_trees: Tensor, from_chunks: Tensor) -> Tensor:
    """Most steps have no chunks, and should not pay for a copy."""
    return torch.cat([from_trees, from_chunks]) if len(from_chunks) else from_trees
