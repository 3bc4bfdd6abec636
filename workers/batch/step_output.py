"""What a step produces on the device: the target's logits, and then the accepted tokens.

A step's *entries* are the tokens that it commits, which a drafter extends its KV cache with: each
tree's accepted path, padded to `max_accept_length`, and then the prefill chunks.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.workers.batch.forward_batch import even_cu_seqlens
from outrider.workers.batch.input_batch import InputBatch, concat
from outrider.workers.messages import StepSize


class Logits(NamedTuple):
    """The target's logits at every tree node, and then at the last token of each chunk."""

    values: Tensor  # [num_logits, this rank's shard of the vocabulary]
    positions: Tensor  # [num_logits], of the token that is to be sampled
    hidden: Tensor  # the final hidden states: of every token if anything reads them, else of these
    # These two are only there if requests may ask for them.
    aux_hidden: Tensor | None = None  # [num_tokens, num_layers_returned * hidden_size]
    routed_experts: Tensor | None = None  # [num_tokens, num_layers * top_k] int32


def packed_sizes(size: StepSize) -> list[int]:
    """The lengths of the three parts of a packed `StepOutput` that has no tree sizes."""
    return [size.num_trees, size.num_trees * size.shape.max_accept_length, size.num_chunks]


@dataclass(frozen=True)
class StepOutput:
    """The accepted tokens. The host and a dedicated draft receive them packed in one tensor."""

    inputs: InputBatch
    old_lengths: Tensor  # [num_trees], before this step
    accept_lengths: Tensor  # [num_trees]
    accepted_tokens: Tensor  # [num_trees, max_accept_length]
    after_chunks: Tensor  # [num_chunks]: the token after each, given or sampled
    tree_sizes: Tensor | None = None  # [num_trees], under a node budget

    def pack(self) -> Tensor:
        parts = [self.accept_lengths, self.accepted_tokens.flatten(), self.after_chunks]
        return torch.cat(parts if self.tree_sizes is None else [*parts, self.tree_sizes])

    @classmethod
    def unpack(cls, packed: Tensor, inputs: InputBatch, old_lengths: Tensor) -> "StepOutput":
        accept_lengths, accepted_tokens, after_chunks = packed.split(packed_sizes(inputs.size))
        accepted_tokens = accepted_tokens.view(-1, inputs.size.shape.max_accept_length)
        return cls(inputs, old_lengths, accept_lengths, accepted_tokens, after_chunks)

    def is_accepted(self) -> Tensor:
        """[num_trees, max_accept_length]: false for the padding of an accepted path."""
        depths = torch.arange(self.accepted_tokens.shape[1], device=self.accepted_tokens.device)
        return depths < self.accept_lengths[:, None]

    def next_tokens(self) -> Tensor:
        """[num_entries]: the token after each entry."""
        chunk_ends = self.inputs.chunk_ends.long()
        in_chunks = self.inputs.chunk_next_tokens.index_copy(0, chunk_ends, self.after_chunks)
        return concat(self.accepted_tokens.flatten(), in_chunks)

    @cached_property
    def last_tokens(self) -> Tensor:
        """[num_rows]: each request's newest token, which is the root of its next tree."""
        last = self.accepted_tokens
        if self.inputs.size.shape.depth > 0:
            last = last.gather(1, (self.accept_lengths - 1).long()[:, None])
        return concat(last.flatten(), self.after_chunks)

    @cached_property
    def lengths(self) -> Tensor:
        """[num_rows]: each request's committed KV slots after this step."""
        starts, prefix_lengths = self.inputs.chunk_starts, self.inputs.chunk_prefix_lengths
        return concat(
            self.old_lengths + self.accept_lengths, prefix_lengths + starts[1:] - starts[:-1]
        )


@dataclass(frozen=True)
class FinishedStep:
    output: StepOutput
    packed: Tensor  # `output.pack()`
    paths: Tensor  # [num_trees, max_accept_length]: the accepted tree nodes

    def entry_indices(self) -> Tensor:
        """[num_entries]: each entry's index in the target's forward batch."""
        inputs = self.output.inputs
        num_nodes = inputs.size.num_tokens - inputs.size.num_chunk_tokens
        in_chunks = torch.arange(num_nodes, inputs.size.num_tokens, device=self.paths.device)
        return concat(path_indices(inputs, self.paths).long(), in_chunks)


def path_indices(inputs: InputBatch, paths: Tensor) -> Tensor:
    """[num_trees * max_accept_length]: each accepted node's index in the target's forward batch."""
    return (even_cu_seqlens(inputs.tree_rows, inputs.size.shape.size)[:-1, None] + paths).flatten()
