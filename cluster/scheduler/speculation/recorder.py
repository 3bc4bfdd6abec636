"""Chooses the requests that online training records, and gives them pages of the feature store.

A request gets all its pages when it starts to run, so its steps allocate nothing. Ranks run steps
in order, so a page can go to a new request while a step that writes it is in flight.
"""

import random
from collections import deque
from dataclasses import dataclass

from outrider.cluster.scheduler.kv_cache.page_pool import PagePool
from outrider.cluster.scheduler.request import RunningRequest
from outrider.cluster.scheduler.speculation.text_pool import PooledText, TextPool
from outrider.configs.speculative.feature_store import longest_text
from outrider.workers.messages import RecordedText

_HELD_OUT_EVERY = 8
_MAX_TEXTS, _MAX_HELD_OUT = 1024, 64
_STALE_AFTER = 16 * _MAX_TEXTS  # requests, as traffic changes
_KEPT_START = 16  # of a prompt that is cut: models need their first tokens as attention sinks


@dataclass(frozen=True)
class _Recording:
    pool: TextPool
    number: int
    group: int
    spans: tuple[range, range]  # the positions of its tokens: the first few, and the stretch
    answer_start: int
    pages: dict[int, int]  # by the page table's column. Those of a prefix cache hit are shared.


class Recorder:
    def __init__(self, num_pages: int, page_size: int, max_output: int, max_length: int) -> None:
        """The limits are a text's tokens: those trained on, and all."""
        self._page_size, self.store = page_size, PagePool(num_pages)
        self._max_length = min(max_length, longest_text(num_pages, page_size))
        self._max_output = min(max_output, self._max_length // 2)
        self.held_out = TextPool(self.store, num_pages // 4, _MAX_HELD_OUT)
        self.trained_on = TextPool(self.store, num_pages - num_pages // 4, _MAX_TEXTS)
        self._recordings: dict[RunningRequest, _Recording] = {}
        self._rng, self._output_lengths = random.Random(0), deque([0], maxlen=_MAX_TEXTS)
        self._num_started = self._first_of_these_weights = 0

    def start(self, running: RunningRequest, group: int) -> dict[int, int] | None:
        """If a request that was just admitted is to be recorded, the pages that it writes."""
        request, number, size = running.sequence.request, self._num_started, self._page_size
        if not request.speculates:
            return None
        self._num_started += 1
        # By the prompt, or one sample of `n` would be tested on what its twins had taught.
        is_held_out = hash(tuple(request.prompt)) % _HELD_OUT_EVERY == 0
        pool = self.held_out if is_held_out else self.trained_on
        stale_before = max(self._first_of_these_weights, number - _STALE_AFTER)
        if pool.is_full(stale_before):
            return None
        answer_start, spans = self._choose_stretch(running)
        if spans[1].stop < answer_start + 2:  # a draft follows the first output token
            return None
        first = range(-(-spans[0].stop // size))
        rest = range(max(spans[1].start // size, first.stop), -(-spans[1].stop // size))
        columns, num_hit = [*first, *rest], running.length_bound // size
        own = [column for column in columns if column >= num_hit]
        # The store has a hit's pages if the request that computed them was recorded too.
        keys = {column: _key(running, column, group) for column in columns if column < num_hit}
        found = {column: key for column, key in keys.items() if self.store.is_cached(key)}
        if not pool.reserve(len(found) + len(own), stale_before):
            return None
        shared = dict(zip(found, self.store.acquire([*found.values()]), strict=True))
        pages = dict(zip(own, self.store.allocate(len(own)), strict=True))
        recording = _Recording(pool, number, group, spans, answer_start, shared | pages)
        self._recordings[running] = recording
        return pages

    def on_cached(self, running: RunningRequest, columns: range) -> None:
        """Offers pages as the prefix cache gets them, for the requests that will skip them."""
        if recording := self._recordings.get(running):
            for column in columns:
                if page := recording.pages.get(column):
                    self.store.prefix_cache.insert(page, _key(running, column, recording.group))

    def stop(self, running: RunningRequest) -> None:
        """Keeps what a request has committed, whether it finished, was aborted or was preempted."""
        length = len(running.sequence.tokens)
        self._output_lengths.append(length - running.prefill_end)
        if not (recording := self._recordings.pop(running, None)):
            return
        if length < recording.answer_start + 2:
            self._discard(recording)
            return
        # The last token has no features, since it was never an input.
        end = min(length, recording.spans[1].stop) - 1
        pages = {c: page for c, page in recording.pages.items() if c * self._page_size < end}
        self.store.release([page for c, page in recording.pages.items() if c not in pages])
        text = self._text(recording, pages, running.sequence.tokens, end)
        recording.pool.cancel(len(recording.pages))
        recording.pool.add(PooledText(text, [*pages.values()], recording.number))

    def discard_recordings(self) -> None:
        """For when the running requests are forgotten."""
        while self._recordings:
            self._discard(self._recordings.popitem()[1])

    def on_new_weights(self) -> None:
        """The texts so far are stale: still of use, but only until a new one needs their room."""
        self._first_of_these_weights = self._num_started
        self.store.flush()

    def clear(self) -> None:
        self.discard_recordings()
        for pool in (self.trained_on, self.held_out):
            for pooled in [*pool]:
                pool.remove(pooled)
        self.store.flush()

    def _choose_stretch(self, running: RunningRequest) -> tuple[int, tuple[range, range]]:
        """Where the part that is trained on starts, and the positions of the whole text.

        That is anywhere in a long output, whose length is taken to be that of a recent one. The
        last one would not do, since a batch's longest output ends last.
        """
        limit = running.sequence.request.max_length
        expected = min(self._rng.choice(self._output_lengths), limit - running.prefill_end)
        start = running.prefill_end
        if expected > self._max_output:
            start += self._rng.randint(0, expected - self._max_output)
        end = min(start + self._max_output, limit)
        room = self._max_length - (end - start)
        first = min(_KEPT_START, room // 2, start - 1)
        return start, (range(first), range(max(start - room + first, first), end))

    def _text(
        self, recording: _Recording, pages: dict[int, int], tokens: list[int], end: int
    ) -> RecordedText:
        """The tokens before `end` that have a page, and the one at `end`."""
        size, (first, rest) = self._page_size, recording.spans
        positions = [n for n in (*first, *range(rest.start, end)) if n // size in pages]
        slots = [pages[n // size] * size + n % size for n in positions]
        prompt_length = len(positions) - (end - recording.answer_start)
        own = [tokens[n] for n in (*positions, end)]
        return RecordedText(own, prompt_length, slots, recording.group)

    def _discard(self, recording: _Recording) -> None:
        recording.pool.cancel(len(recording.pages))
        self.store.release([*recording.pages.values()])


def _key(running: RunningRequest, column: int, group: int) -> bytes:
    """Only the attention group that computed a page has its contents."""
    return running.sequence.page_hashes[column] + b"%d" % group
