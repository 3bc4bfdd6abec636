"""Plans online training: which recorded texts to learn from, and when to swap the drafter.

Each command is one batch, so that it delays a request only briefly. Some prompts are held out, and
a swap needs the trained drafter to do better on them than the one that serves.
"""

import random
from collections import deque
from collections.abc import Iterable, Sequence

from outrider.cluster.ipc.stats import DraftTrainingStats
from outrider.cluster.scheduler.speculation.recorder import Recorder
from outrider.configs.training import padded_length
from outrider.workers import control
from outrider.workers.control import DraftScores
from outrider.workers.messages import RecordedText

_NUM_USES = 4  # of each text: more would teach it by heart
_MIN_TEXTS = 8  # so that a batch mixes several
_FIRST_TEXTS = 64  # fewer would be learned by heart before any is held out
_MIN_HELD_OUT = 4
_COMPARED_BATCHES = 8
_STEPS_TO_COMPARE = (8, 32)  # at least, when the texts run out, and at most
_MIN_GAIN = 1.02  # a swap empties the prefix cache, so it must be worth that


class TrainingPlanner:
    def __init__(self, num_pages: int, page_size: int, max_output: int, max_length: int) -> None:
        """The limits are a batch's tokens with its padding: those trained on, and all."""
        self.recorder = Recorder(num_pages, page_size, max_output, max_length)
        self._pool, self._held_out = self.recorder.trained_on, self.recorder.held_out
        self._max_output, self._max_length = max_output, max_length
        self._rng = random.Random(0)
        self._queued: deque[control.TrainingCommand] = deque()
        self._scores: list[DraftScores] = []
        self._has_started, self._steps_uncompared, self._pending_gain = False, 0, 1.0
        self.stats = DraftTrainingStats()

    def forget_texts(self) -> None:
        """For when the feature store loses its contents. A comparison under way is given up."""
        self.recorder.clear()
        if self._held_out.is_pinned:
            self._queued.clear()
            self._end_comparison()

    @property
    def has_work(self) -> bool:
        return bool(self._queued) or self._can_train or self._should_compare

    def next_command(self) -> control.TrainingCommand:
        """Needs `has_work`. Run it before the next step, and give the answer to `observe`."""
        if not self._queued and self._should_compare:
            self._start_comparison()
        if self._queued:
            return self._queued.popleft()
        self._rng.shuffle(shuffled := [*self._pool])
        # A text is used again only when no fresher one is left.
        shuffled.sort(key=lambda pooled: -pooled.num_uses)
        batch = self._take_batch([pooled.text for pooled in shuffled])
        if not self._has_started:
            self._has_started = True
            return control.StartTraining(batch)
        for pooled in shuffled[-len(batch) :]:
            self._pool.use(pooled)
            if pooled.num_uses == _NUM_USES:
                self._pool.remove(pooled)
        return control.TrainDraft(batch)

    def observe(self, command: control.TrainingCommand, scores: Iterable[DraftScores]) -> None:
        stats = self.stats
        match command:
            case control.TrainDraft():
                self._steps_uncompared += 1
                self.stats = stats._replace(num_steps=stats.num_steps + 1)
            case control.CompareDrafts():
                self._scores += scores
                if not self._queued:
                    self._judge(DraftScores(*map(sum, zip(*self._scores, strict=True))))
                    self._end_comparison()
            case control.SwapDraft():
                self.stats = stats._replace(
                    num_swaps=stats.num_swaps + 1,
                    gain=stats.gain * self._pending_gain,
                    accept_length=stats.accept_length * self._pending_gain,
                )

    @property
    def _can_train(self) -> bool:
        # The store may never hold that many at once: if it is small, or if each rollout empties it.
        has_enough = self._pool.num_added >= _FIRST_TEXTS or self._pool.is_half_full
        return (self._has_started or has_enough) and len(self._pool) >= _MIN_TEXTS

    @property
    def _should_compare(self) -> bool:
        needed = _STEPS_TO_COMPARE[self._can_train]
        return self._steps_uncompared >= needed and len(self._held_out) >= _MIN_HELD_OUT

    def _start_comparison(self) -> None:
        by_age = sorted(self._held_out, key=lambda pooled: pooled.number)
        self._steps_uncompared, newest = 0, [pooled.text for pooled in by_age]
        while newest and len(self._queued) < _COMPARED_BATCHES:
            self._queued.append(control.CompareDrafts(self._take_batch(newest)))
        for pooled in by_age:  # all of them, so that the next comparison can have newer ones
            self._held_out.use(pooled)
        self._held_out.is_pinned = True

    def _end_comparison(self) -> None:
        self._scores.clear()
        self._held_out.is_pinned = False

    def _judge(self, total: DraftScores) -> None:
        if not total.num_tokens:
            return
        self.stats = self.stats._replace(accept_length=total.num_tokens / total.served_steps)
        self._pending_gain = total.served_steps / total.candidate_steps
        if self._pending_gain >= _MIN_GAIN:
            self._queued.append(control.SwapDraft())

    def _take_batch(self, texts: list[RecordedText]) -> list[RecordedText]:
        """Removes texts from the end of the list, for as long as they fit."""
        batch = [texts.pop()]
        while texts and self._fits([*batch, texts[-1]]):
            batch.append(texts.pop())
        return batch

    def _fits(self, batch: Sequence[RecordedText]) -> bool:
        output = padded_length(max(len(text.tokens) - text.prompt_length for text in batch))
        length = padded_length(max(len(text.tokens) for text in batch))
        return len(batch) * output <= self._max_output and len(batch) * length <= self._max_length
