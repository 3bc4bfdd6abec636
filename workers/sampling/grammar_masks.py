"""Structured output: a token mask for every tree node, made on the host while the target runs.

Every rank of an attention group does the same work and comes to the same masks, since llguidance
limits its effort by counting and not by the clock.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, get_bitmask_shape
from torch import Tensor

from outrider.configs.text.llguidance import compile_grammar
from outrider.kernels.speculative.tree import Tree
from outrider.workers.batch.async_output import LaunchedStep, Readback
from outrider.workers.batch.request_table import RequestTable
from outrider.workers.messages import NewRequest, StepPlan
from outrider.workers.sampling.grammar_trees import HostTree, fit_tree

_GRAMMAR_CACHE_SIZE = 128
_MAX_FITTED_NODES = 128

HostTrees = dict[int, HostTree]  # by row


@dataclass(frozen=True)
class Masks:
    bits: Tensor  # [num_masks, num_words] int32
    root_masks: dict[int, int]  # by row: the index of its root's mask
    failures: dict[int, str]  # by row


class GrammarMasks:
    def __init__(self, requests: RequestTable, ll_tokenizer: LLTokenizer) -> None:
        self._requests, self._ll_tokenizer = requests, ll_tokenizer
        self._compile = lru_cache(_GRAMMAR_CACHE_SIZE)(partial(compile_grammar, ll_tokenizer))
        self._compiler = ThreadPoolExecutor(1)
        self._grammars: dict[str, Future[LLMatcher]] = {}  # by request id, until it finishes
        self._compiling: deque[tuple[str, Future[LLMatcher]]] = deque()
        self._matchers: dict[int, LLMatcher] = {}  # by row
        self._end_tokens: dict[int, frozenset[int]] = {}  # by row
        # Steps whose tokens the matchers have yet to consume.
        self._unconsumed: list[tuple[LaunchedStep, dict[int, LLMatcher]]] = []

    def update_grammars(self, plan: StepPlan) -> tuple[str, ...]:
        """Compiles the plan's grammars on a thread. Returns the requests newly compiled."""
        if plan.step == 0:  # a new engine core, which knows none of an interrupted one's requests
            self._grammars.clear()
        for request_id in plan.finished_grammars:
            self._grammars.pop(request_id).cancel()
        for request_id, grammar in plan.new_grammars.items():
            self._grammars[request_id] = future = self._compiler.submit(self._compile, grammar)
            self._compiling.append((request_id, future))
        done = []
        while self._compiling and self._compiling[0][1].done():
            done.append(self._compiling.popleft()[0])
        return tuple(done)

    def add_request(self, request: NewRequest) -> None:
        self._matchers.pop(request.row, None)
        if grammar := self._grammars.get(request.id):
            self._matchers[request.row] = matcher = grammar.result().deep_copy()
            matcher.consume_tokens(list(request.output))
            assert request.logits_params
            self._end_tokens[request.row] = request.logits_params.end_tokens

    def prepare_trees(self, plan: StepPlan) -> Callable[[], HostTrees]:
        """Call it before the target runs. Its result gives the trees that have a grammar."""
        if not (constrained := [row for row in plan.tree_rows if row in self._matchers]):
            return dict
        rows, stored = self._requests.upload(constrained, torch.int64), self._requests.trees
        columns = (column[rows, : plan.shape.size] for column in (stored.tokens, stored.parents))
        readback = Readback.start(torch.stack(tuple(columns), 1))  # [num_constrained, 2, tree_size]

        def wait() -> HostTrees:
            trees = map(HostTree._make, readback.wait().tolist())
            return dict(zip(constrained, trees, strict=True))

        drafted = [row for row in constrained if row not in plan.undrafted_rows]
        if not _is_worth_fitting(plan, len(drafted)):
            return wait
        trees = wait()
        self._fit_trees(trees, drafted, plan.shape.max_accept_length - 1)
        return lambda: trees

    def masks(self, plan: StepPlan, trees: HostTrees) -> Masks | None:
        """The masks of this step's constrained requests. It waits for the previous step to end."""
        ends = (c.row for c in plan.chunks if c.row in self._matchers and c.is_last)
        if not (trees := trees | dict.fromkeys(ends, HostTree([0], [-1]))):  # each is a lone root
            return None
        self._advance_matchers()

        num_masks = sum(len(tokens) for tokens, _ in trees.values())
        shape = get_bitmask_shape(num_masks, self._ll_tokenizer.vocab_size)
        bits = torch.full(
            shape, -1, dtype=torch.int32, pin_memory=self._requests.device.type == "cuda"
        )
        root_masks, failures, first = {}, {}, 0
        for row, tree in trees.items():
            matcher, own = self._matchers[row], bits.numpy()[first : first + len(tree.tokens)]
            self._fill_tree_masks(matcher, tree, own)
            self._allow_stop_tokens(self._end_tokens[row], own)
            if matcher.is_error():
                failures[row], own[:] = f"the grammar failed: {matcher.get_error()}", -1
            root_masks[row], first = first, first + len(own)
        return Masks(bits.to(self._requests.device, non_blocking=True), root_masks, failures)

    def advance_later(self, launched: LaunchedStep, masks: Masks) -> None:
        """Has the matchers consume this step's tokens when the next masks are due."""
        self._unconsumed.append((launched, {row: self._matchers[row] for row in masks.root_masks}))

    def _advance_matchers(self) -> None:
        for launched, matchers in self._unconsumed:
            plan, (accepted_tokens, chunk_tokens) = launched.plan, launched.tokens()
            by_row = dict(zip(plan.tree_rows, accepted_tokens, strict=True))
            by_row |= {c.row: [token] for c, token in zip(plan.chunks, chunk_tokens, strict=True)}
            for row, matcher in matchers.items():
                matcher.consume_tokens(by_row[row])
        self._unconsumed.clear()

    def _fit_trees(self, trees: HostTrees, rows: list[int], max_depth: int) -> None:
        """Replaces these rows' trees, here and on the device."""
        self._advance_matchers()
        end_tokens = self._ll_tokenizer.eos_tokens
        fitted = [fit_tree(trees[row], self._matchers[row], max_depth, end_tokens) for row in rows]
        trees.update(zip(rows, fitted, strict=True))
        columns = [(*tree, tree.ancestors()) for tree in fitted]  # [num_rows, 3, tree_size]
        self._requests.set_trees(rows, Tree(*self._requests.upload(columns, torch.int64).unbind(1)))

    def _fill_tree_masks(self, matcher: LLMatcher, tree: HostTree, masks: np.ndarray) -> None:
        """Skips the nodes under an illegal token or an end token, which cannot become output."""
        children, end_tokens = tree.children(), self._ll_tokenizer.eos_tokens

        def visit(node: int) -> None:
            fill_next_token_bitmask(matcher, masks, node)
            for token, child in children[node].items():
                if masks[node, token // 32] >> token % 32 & 1 and token not in end_tokens:
                    matcher.consume_token(token)
                    visit(child)
                    matcher.rollback(1)

        visit(0)

    def _allow_stop_tokens(self, end_tokens: frozenset[int], masks: np.ndarray) -> None:
        """Wherever the grammar may end, the request's own stop tokens may come too."""
        eos, *_ = eos_tokens = self._ll_tokenizer.eos_tokens
        for token in end_tokens.difference(eos_tokens):
            masks[:, token // 32] |= (masks[:, eos // 32] >> eos % 32 & 1) << token % 32


def _is_worth_fitting(plan: StepPlan, num_trees: int) -> bool:
    """The device idles while the host fits trees, so that must be brief and help many rows."""
    is_brief = num_trees * plan.shape.size <= _MAX_FITTED_NODES
    return plan.shape.depth > 0 and is_brief and 2 * num_trees >= len(plan.tree_rows)
