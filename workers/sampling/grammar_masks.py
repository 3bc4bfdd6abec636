"""Structured output: a token mask for every tree node, made on the host while the target runs.

Every rank of an attention group does the same work and comes to the same masks, since llguidance
limits its effort by counting and not by the clock.
"""

from collections import defaultdict, deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask, get_bitmask_shape
from torch import Tensor

from outrider.configs.text.llguidance import compile_grammar
from outrider.workers.batch.async_output import LaunchedStep, Readback
from outrider.workers.batch.request_table import RequestTable
from outrider.workers.messages import NewRequest, StepPlan

_GRAMMAR_CACHE_SIZE = 128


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

    def read_trees(self, plan: StepPlan) -> Readback | None:
        """Starts copying trees to the host: before the target runs, so as not to wait for it."""
        if not (constrained := [row for row in plan.tree_rows if row in self._matchers]):
            return None
        rows, trees = self._requests.upload(constrained, torch.int64), self._requests.trees
        columns = (column[rows, : plan.shape.size] for column in (trees.tokens, trees.parents))
        return Readback.start(torch.stack(tuple(columns), dim=1))  # [num_constrained, 2, tree_size]

    def masks(self, plan: StepPlan, readback: Readback | None) -> Masks | None:
        """The masks of this step's constrained requests. It waits for the previous step to end."""
        constrained = [row for row in plan.tree_rows if row in self._matchers]
        trees = dict(zip(constrained, readback.wait().tolist() if readback else (), strict=True))
        for chunk in plan.chunks:
            if chunk.row in self._matchers and chunk.is_last:
                trees[chunk.row] = [[0], [-1]]  # a prompt's end is a lone root
        if not trees:
            return None
        self._advance_matchers()

        num_masks = sum(len(tokens) for tokens, _ in trees.values())
        shape = get_bitmask_shape(num_masks, self._ll_tokenizer.vocab_size)
        bits = torch.full(
            shape, -1, dtype=torch.int32, pin_memory=self._requests.device.type == "cuda"
        )
        root_masks, failures, first = {}, {}, 0
        for row, (tokens, parents) in trees.items():
            matcher, own = self._matchers[row], bits.numpy()[first : first + len(tokens)]
            self._fill_tree_masks(matcher, tokens, parents, own)
            self._allow_stop_tokens(self._end_tokens[row], own)
            if matcher.is_error():
                failures[row], own[:] = f"the grammar failed: {matcher.get_error()}", -1
            root_masks[row], first = first, first + len(tokens)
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

    def _fill_tree_masks(
        self, matcher: LLMatcher, tokens: list[int], parents: list[int], masks: np.ndarray
    ) -> None:
        """Skips the nodes under an illegal token or an end token, which cannot become output."""
        children, end_tokens = defaultdict(list), self._ll_tokenizer.eos_tokens
        for node, parent in enumerate(parents):
            children[parent].append(node)

        def visit(node: int) -> None:
            fill_next_token_bitmask(matcher, masks, node)
            for child in children[node]:
                token = tokens[child]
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
