"""Plans online training: which finished requests to learn from, and when to swap the drafter.

Each command is one batch, so that it delays a request only briefly. Some prompts are held out, and
a swap needs the trained drafter to do better on them than the one that serves.
"""

import random
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from outrider.cluster.ipc.stats import DraftTrainingStats
from outrider.configs.training import padded_length
from outrider.workers import control
from outrider.workers.control import DraftScores
from outrider.workers.messages import TrainingSample

_HELD_OUT_EVERY = 8
_NUM_USES = 4  # of each text: more would teach it by heart
_MAX_TEXTS = 1024  # that wait to be used
_MIN_TEXTS = 8  # so that a batch mixes several
_FIRST_TEXTS = 64  # fewer would be learned by heart before any is held out
_MAX_HELD_OUT = 64  # the newest, as traffic changes
_MIN_HELD_OUT = 4
_KEPT_START = 16  # of a prompt that is cut: models need their first tokens as attention sinks
_COMPARED_BATCHES = 8
_STEPS_TO_COMPARE = (8, 32)  # at least, when the texts run out, and at most
_MIN_GAIN = 1.02  # a swap empties the prefix cache, so it must be worth that


@dataclass
class _Pooled:
    text: TrainingSample
    num_uses: int = 0


class TrainingPlanner:
    def __init__(self, max_output: int, max_length: int) -> None:
        """The limits are a batch's tokens with its padding: those trained on, and all."""
        self._max_output, self._max_length = max_output, max_length
        self._rng = random.Random(0)
        self._pool: deque[_Pooled] = deque(maxlen=_MAX_TEXTS)
        self._held_out: deque[TrainingSample] = deque(maxlen=_MAX_HELD_OUT)
        self._queued: deque[control.TrainingCommand] = deque()
        self._scores: list[DraftScores] = []
        self._has_started, self._steps_uncompared, self._pending_gain = False, 0, 1.0
        self.stats = DraftTrainingStats()

    def add(self, tokens: list[int], prompt_length: int) -> None:
        if len(tokens) < prompt_length + 2:  # a draft follows the first output token
            return
        text = self._cut(tokens, prompt_length)
        # By the prompt, or one sample of `n` would be tested on what its twins had taught.
        if hash(tuple(tokens[:prompt_length])) % _HELD_OUT_EVERY:
            self._pool.append(_Pooled(text))
        else:
            self._held_out.append(text)

    @property
    def has_work(self) -> bool:
        return bool(self._queued) or self._can_train or self._should_compare

    def next_command(self) -> control.TrainingCommand:
        """Needs `has_work`. Give the ranks' answer to `observe` before asking for another."""
        if not self._queued and self._should_compare:
            self._steps_uncompared, newest = 0, [*self._held_out]
            while newest and len(self._queued) < _COMPARED_BATCHES:
                self._queued.append(control.CompareDrafts(self._take_batch(newest)))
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
            pooled.num_uses += 1
        self._pool = deque((p for p in self._pool if p.num_uses < _NUM_USES), _MAX_TEXTS)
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
                    self._scores.clear()
            case control.SwapDraft():
                self.stats = stats._replace(
                    num_swaps=stats.num_swaps + 1,
                    gain=stats.gain * self._pending_gain,
                    accept_length=stats.accept_length * self._pending_gain,
                )

    @property
    def _can_train(self) -> bool:
        return len(self._pool) >= (_MIN_TEXTS if self._has_started else _FIRST_TEXTS)

    @property
    def _should_compare(self) -> bool:
        needed = _STEPS_TO_COMPARE[self._can_train]
        return self._steps_uncompared >= needed and len(self._held_out) >= _MIN_HELD_OUT

    def _judge(self, total: DraftScores) -> None:
        if not total.num_tokens:
            return
        self.stats = self.stats._replace(accept_length=total.num_tokens / total.served_steps)
        self._pending_gain = total.served_steps / total.candidate_steps
        if self._pending_gain >= _MIN_GAIN:
            self._queued.append(control.SwapDraft())

    def _cut(self, tokens: list[int], prompt_length: int) -> TrainingSample:
        """A random stretch of the output that fits a batch, with the tokens before it."""
        start = self._rng.randint(prompt_length, max(len(tokens) - self._max_output, prompt_length))
        output, room = tokens[start : start + self._max_output], self._max_length
        room -= len(output)
        if start <= room:
            return TrainingSample(tokens[:start] + output, start)
        first = min(_KEPT_START, room // 2)
        return TrainingSample(
            tokens[:first] + tokens[start - (room - first) : start] + output, room
        )

    def _take_batch(self, texts: list[TrainingSample]) -> list[TrainingSample]:
        """Removes texts from the end of the list, for as long as they fit."""
        batch = [texts.pop()]
        while texts and self._fits([*batch, texts[-1]]):
            batch.append(texts.pop())
        return batch

    def _fits(self, batch: Sequence[TrainingSample]) -> bool:
        output = padded_length(max(len(text.tokens) - text.prompt_length for text in batch))
        length = padded_length(max(len(text.tokens) for text in batch))
        return len(batch) * output <= self._max_output and len(batch) * length <= self._max_length
