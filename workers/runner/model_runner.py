"""The model runner: one speculative step, as verify, sample and accept, then draft.

The forward batch is every request's tree and then the prefill chunks. No tensor shape depends on
what is accepted and nothing waits for the host, so the whole step can be captured as one CUDA
graph. Plain decoding is the same step with a tree of one node and no drafter.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.kernels.speculative.accept import accept
from outrider.kernels.speculative.tree import Tree
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.batch.input_batch import TO_BE_SAMPLED, InputBatch, concat, pack_dummy
from outrider.workers.batch.node_budget import VerifiedNodes
from outrider.workers.batch.request_table import RequestTable
from outrider.workers.batch.step_output import FinishedStep, Logits, StepOutput, path_indices
from outrider.workers.distributed.draft_channel import FeatureBuffer, pack_trees
from outrider.workers.kv_cache.interface import CachePool, CacheViews
from outrider.workers.messages import StepSize
from outrider.workers.models.decoder import Decoder
from outrider.workers.runner.draft_runner import DraftRunner
from outrider.workers.sampling.nan_check import NanCheck
from outrider.workers.sampling.sampler import sample
from outrider.workers.sampling.simulated_acceptance import simulate_accept
from outrider.workers.training.feature_store import FeatureWriter


@dataclass(frozen=True)
class TargetOutput:
    """The target's forward pass over the trees and chunks, and what the later stages need of it."""

    trees: Tree
    nodes: VerifiedNodes | None  # under a node budget
    lengths: Tensor  # [num_trees], before this step
    forward_batch: ForwardBatch
    caches: CacheViews
    aux_hidden_states: list[Tensor]  # [num_tokens, hidden_size] for each aux layer
    logits: Logits
    rows: Tensor  # [num_logits]


@dataclass(frozen=True)
class ModelRunner:
    """Runs a step on a rank that holds the target."""

    target: Decoder
    requests: RequestTable
    pools: dict[CacheKind, CachePool]
    aux_layers: tuple[int, ...]
    draft_runner: DraftRunner | None
    feature_buffer: FeatureBuffer | None  # in its place, if the draft is dedicated
    nan_check: NanCheck | None
    simulated_accept_length: float | None
    returned_layers: tuple[int, ...]  # aux layers whose hidden states requests may ask for
    feature_writer: FeatureWriter | None  # under online training

    def __call__(self, inputs: InputBatch) -> Tensor:
        """Returns the packed `StepOutput`."""
        return self.finish(inputs, self.verify(inputs)).packed

    def verify(self, inputs: InputBatch, is_split: bool = False) -> TargetOutput:
        """Runs the target, as far as its logits.

        A split step is for the host, so its trees have one size and it keeps every hidden state.
        """
        requests, tree_rows, shape = self.requests, inputs.tree_rows, inputs.size.shape
        trees = Tree(*(x[:, : shape.width].index_select(0, tree_rows) for x in requests.trees))
        nodes = None
        if shape.max_size:
            nodes = requests.node_budget.choose(tree_rows, trees, shape.size, is_split)
            trees = nodes.cut(trees)
        flatten = nodes.gather if nodes else torch.flatten
        lengths, ancestors = requests.lengths.index_select(0, tree_rows), flatten(trees.ancestors)
        batch = inputs.forward_batch(requests.page_table, lengths, shape.size, ancestors, nodes)
        tokens = concat(flatten(trees.tokens), inputs.chunk_tokens)
        caches = {kind: pool.view(batch) for kind, pool in self.pools.items()}
        num_nodes, layers = len(ancestors), self.aux_layers + self.returned_layers

        def at_logits(x: Tensor) -> Tensor:
            return concat(x[:num_nodes], x[num_nodes:].index_select(0, inputs.chunk_ends))

        outputs, is_read = None, is_split or self.nan_check or self.feature_writer
        if inputs.size.num_chunks and not (is_read or self.target.needs_every_output(layers)):
            outputs = at_logits(torch.arange(len(tokens), device=tokens.device))
        hidden, states = self.target(tokens, caches, layers, outputs)
        aux_hidden_states, returned = states[: len(self.aux_layers)], states[len(self.aux_layers) :]

        to_sample = at_logits(hidden) if outputs is None else hidden
        node_rows = flatten(tree_rows[:, None].expand_as(trees.tokens)).contiguous()
        values, rows = self.target.lm_head.logits(to_sample), concat(node_rows, inputs.chunk_rows)
        routed = self.target.routed_experts
        extras = (torch.cat(returned, 1) if returned else None, routed.take() if routed else None)
        logits = Logits(values, at_logits(batch.positions) + 1, hidden, *extras)
        return TargetOutput(trees, nodes, lengths, batch, caches, aux_hidden_states, logits, rows)

    def finish(self, inputs: InputBatch, verified: TargetOutput) -> FinishedStep:
        """Samples and accepts, then drafts the next trees or leaves that to a dedicated draft."""
        if self.nan_check:
            self.nan_check.count(inputs, verified.logits, verified.nodes)
        output, paths = self._sample_and_accept(inputs, verified)
        trees = None
        if self.feature_buffer:
            self.feature_buffer.features(inputs.size).copy_(_features(inputs, verified, paths))
        elif self.draft_runner:
            entries = None if inputs.size.shape.depth else verified.forward_batch
            features = _features(inputs, verified, paths)
            if self.feature_writer:
                hidden = _at_entries(inputs, verified, paths, verified.logits.hidden)
                self.feature_writer.write(output, hidden, features)
            trees = self.draft_runner(output, features, entries)
        self.requests.advance(inputs.rows, output.lengths, trees or output.last_tokens)
        return FinishedStep(output, output.pack(), paths)

    def _sample_and_accept(
        self, inputs: InputBatch, verified: TargetOutput
    ) -> tuple[StepOutput, Tensor]:
        """Also returns the accepted tree nodes: [num_trees, max_accept_length]."""
        # Every node samples as plain decoding would there, so the draft cannot change the output.
        (logits, positions, *_), lm_head = verified.logits, self.target.lm_head
        table, filters = self.requests.sampling, inputs.size.filters
        sampled = sample(lm_head, logits, verified.rows, positions, table, 1, filters).tokens

        trees, nodes, shape = verified.trees, verified.nodes, inputs.size.shape
        num_nodes, longest = inputs.size.num_nodes, shape.max_accept_length
        at_nodes = sampled[nodes.indices, 0] if nodes else sampled[:num_nodes].view_as(trees.tokens)
        if mean := self.simulated_accept_length:
            accepted = simulate_accept(at_nodes, trees, longest, verified.lengths, mean)
        else:
            accepted = accept(at_nodes, trees, longest)
        if shape.depth > 0 and num_nodes:  # a lone root is always accepted, so it is in place
            for cache in verified.caches.values():
                cache.commit(accepted, nodes.indices if nodes else None)
        if nodes:
            self.requests.node_budget.calibrate(inputs.tree_rows, trees, accepted.lengths)

        given = inputs.chunk_next_tokens.index_select(0, inputs.chunk_ends)
        after_chunks = torch.where(given == TO_BE_SAMPLED, sampled[num_nodes:, 0], given)
        tokens = (accepted.lengths, accepted.tokens, after_chunks)
        output = StepOutput(inputs, verified.lengths, *tokens, nodes.counts if nodes else None)
        return output, accepted.nodes


def _features(inputs: InputBatch, verified: TargetOutput, paths: Tensor) -> Tensor:
    """The aux hidden states of each entry: [num_entries, num_aux_layers * hidden_size]."""
    if not verified.aux_hidden_states:
        return verified.logits.values.new_empty(inputs.size.num_entries, 0)
    return _at_entries(inputs, verified, paths, torch.cat(verified.aux_hidden_states, dim=1))


def _at_entries(inputs: InputBatch, verified: TargetOutput, paths: Tensor, x: Tensor) -> Tensor:
    """[num_tokens, ...] -> [num_entries, ...]"""
    if inputs.size.shape.depth == 0:  # a lone root is its own path
        return x
    if nodes := verified.nodes:
        indices = nodes.indices.gather(1, paths.long()).flatten()
    else:
        indices = path_indices(inputs, paths)
    return concat(x.index_select(0, indices), x[inputs.size.num_nodes :])


@dataclass(frozen=True)
class DedicatedDraftRunner:
    """Runs a step on a rank of a dedicated draft: it only drafts, from what the target sent."""

    requests: RequestTable
    draft_runner: DraftRunner
    feature_buffer: FeatureBuffer

    def __call__(self, inputs: InputBatch) -> Tensor:
        """Returns the packed trees or, if this step does not speculate, their roots."""
        lengths = self.requests.lengths.index_select(0, inputs.tree_rows)
        output = StepOutput.unpack(self.feature_buffer.step_output(inputs.size), inputs, lengths)
        trees = self.draft_runner(output, self.feature_buffer.features(inputs.size))
        self.requests.advance(inputs.rows, output.lengths, output.last_tokens)
        return pack_trees(trees) if trees else output.last_tokens.clone()


AnyRunner = ModelRunner | DedicatedDraftRunner


def dummy_run(runner: AnyRunner, size: StepSize) -> None:
    """Runs a step that is all padding, to compile its kernels or measure its memory."""
    runner(InputBatch.upload(pack_dummy(size, runner.requests).cpu(), size, runner.requests.device))
