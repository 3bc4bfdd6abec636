"""Tracks where a standalone drafter's KV is stale, and plans the work that brings it up to date.

That drafter is skipped while speculation is off, so it writes no KV for the tokens of those steps.
Once speculation is back, each step first has it read a budget of the tokens that it missed.
"""

from collections.abc import Iterable, Iterator

from outrider.cluster.scheduler.batch import ScheduledBatch
from outrider.cluster.scheduler.request import RunningRequest
from outrider.workers.messages import DraftCatchUp


class CatchUpPlanner:
    def __init__(self, page_size: int, max_tokens: int) -> None:
        self._page_size, self._max_tokens = page_size, max_tokens
        self._stale_from: dict[RunningRequest, int] = {}  # the first position without draft KV
        self._stale_trees: set[RunningRequest] = set()  # their next tree came from stale KV
        self._stale_pages: set[int] = set()  # meaningful only for pages in the prefix cache
        self._has_cached_stale = False

    def on_admit(self, request: RunningRequest, pages_from_host: Iterable[int]) -> None:
        if self._has_cached_stale:  # host memory does not record which of its pages are stale
            self._stale_pages.update(pages_from_host)
        for index, page in enumerate(request.pages[: request.num_cached_pages]):
            if page in self._stale_pages:
                self._stale_from[request] = index * self._page_size
                return

    def on_cached(self, request: RunningRequest, page_indices: range) -> None:
        stale_from = self._stale_from.get(request)
        for index in page_indices:
            if stale_from is not None and stale_from < (index + 1) * self._page_size:
                self._stale_pages.add(request.pages[index])
                self._has_cached_stale = True
            else:
                self._stale_pages.discard(request.pages[index])

    def on_end(self, request: RunningRequest) -> None:
        self._stale_from.pop(request, None)
        self._stale_trees.discard(request)

    def plan(self, batch: ScheduledBatch) -> tuple[tuple[DraftCatchUp, ...], set[int]]:
        """The catch-ups to run before the step, and the rows whose trees came from stale KV."""
        stale_rows = {request.row for request in batch.decodes if request in self._stale_trees}
        # Where each request's tokens in this step begin, at the latest.
        starts = {r: r.length_bound - batch.shape.max_accept_length for r in batch.decodes}
        starts |= {request: chunk.start for request, chunk in batch.prefills.items()}
        catch_ups = tuple(self._catch_up(starts)) if batch.shape.depth else ()
        if not batch.shape.depth:
            for request, start in starts.items():
                self._stale_from.setdefault(request, min(start, len(request.sequence.tokens) - 1))
        self._stale_trees.difference_update(starts)
        self._stale_trees.update(request for request in starts if request in self._stale_from)
        return catch_ups, stale_rows

    def _catch_up(self, ends: dict[RunningRequest, int]) -> Iterator[DraftCatchUp]:
        behind = [(r, self._stale_from[r], end) for r, end in ends.items() if r in self._stale_from]
        budget = self._max_tokens
        # The least behind go first, so that some trees are good soon.
        for request, start, end in sorted(behind, key=lambda each: each[2] - each[1]):
            tokens = request.sequence.tokens
            if end - start <= budget:
                del self._stale_from[request]
            else:
                # The next catch-up must start at a token that the scheduler knows.
                end = self._stale_from[request] = min(start + budget, len(tokens) - 1)
            if end > start:
                yield DraftCatchUp(request.row, start, end - start, tokens[start])
                budget -= end - start
                pages = request.pages[start // self._page_size : end // self._page_size]
                self._stale_pages.difference_update(pages)
