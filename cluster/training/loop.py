"""The training loop, the second stage of a run: it feeds the ranks until the budget is spent."""

import logging
from typing import Any

from tqdm import tqdm

from outrider.cluster.training.checkpoint.corpus import Corpus
from outrider.cluster.training.checkpoint.output_dir import OutputDir
from outrider.cluster.training.worker import TrainingGroup, TrainingWorker
from outrider.configs.errors import OutriderError
from outrider.configs.training import TrainingSettings
from outrider.workers.messages import TrainingSample
from outrider.workers.training.data import batches_of
from outrider.workers.training.loss import EvalResult

logger = logging.getLogger(__name__)

_WARMUP_FRACTION = 0.02
_WARMUP_STEPS = 50  # warm-up ends at whichever comes first
_SECONDS_PER_CALL = 2.0  # a call runs several steps, and synchronizes with the device once
_DIVERGED_LOSS = 1000.0  # per token; a head that guesses at random has under 50
_BAR = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class TrainLoop:
    def __init__(
        self, group: TrainingGroup, settings: TrainingSettings, corpus: Corpus, output: OutputDir
    ) -> None:
        self._group, self._settings, self._output = group, settings, output
        self._progress = progress = output.progress
        held_out = corpus.held_out()
        self._held_out = batches_of(held_out, settings.batch_tokens)
        epoch_tokens = corpus.num_answer_tokens - sum(c.answer_length for c in held_out)
        self._max_tokens = settings.max_train_tokens(epoch_tokens)
        self._batches = corpus.batches(settings.batch_tokens, settings.seed, progress.num_tokens)

    def run(self) -> EvalResult:
        """Trains, saves checkpoints, and returns the final evaluation on the held-out set."""
        output, progress, records = self._output, self._progress, list[dict[str, Any]]()
        num_steps, saved_at = 1, output.seconds
        with tqdm(desc="Training", total=1.0, initial=self._fraction_done, bar_format=_BAR) as bar:
            while self._fraction_done < 1:
                start = output.seconds
                records += self._train_steps(num_steps)
                seconds = min(_SECONDS_PER_CALL, self._settings.save_every)
                num_steps = int(num_steps * min(seconds / (output.seconds - start), 2)) or 1
                bar.set_postfix(step=progress.step, loss=records[-1]["loss"], refresh=False)
                bar.update(self._fraction_done - bar.n)
                if (
                    output.seconds - saved_at >= self._settings.save_every
                    or self._fraction_done == 1
                ):
                    bar.clear()
                    self._save(records)
                    records, saved_at = [], output.seconds
        if records:
            self._save(records)
        return self.evaluate()

    def evaluate(self) -> EvalResult:
        return EvalResult.total(self._group.call(TrainingWorker.evaluate, self._held_out))

    @property
    def _fraction_done(self) -> float:
        """The part that is spent of the token budget or the time budget, whichever is larger."""
        progress, share = self._progress, self._progress.num_tokens / self._max_tokens
        if self._settings.minutes and progress.step:
            began = progress.training_began or 0.0
            allowed = max(60 * self._settings.minutes - began, 1e-9)
            share = max(share, (self._output.seconds - began) / allowed)
        return min(share, 1.0)

    def _train_steps(self, num_steps: int) -> list[dict[str, Any]]:
        """Runs up to `num_steps` steps, with warm-up and linear decay. Returns log records."""
        progress, records = self._progress, list[dict[str, Any]]()
        steps: list[tuple[list[TrainingSample], float]] = []  # a batch and its learning rate
        while len(steps) < num_steps and (self._fraction_done < 1 or not steps):
            batch, before = next(self._batches), self._fraction_done
            progress.step += 1
            progress.num_tokens += sum(conversation.answer_length for conversation in batch)
            warmup = max(self._fraction_done / _WARMUP_FRACTION, progress.step / _WARMUP_STEPS)
            steps.append((batch, self._settings.peak_learning_rate * min(warmup, 1 - before)))
            records.append({"step": progress.step, "tokens": progress.num_tokens})
        losses = self._group.call(TrainingWorker.train_steps, steps)[0]
        self._check_not_diverged(losses)
        return [r | {"loss": round(loss, 5)} for r, loss in zip(records, losses, strict=True)]

    def _check_not_diverged(self, losses: list[float]) -> None:
        if not all(loss < _DIVERGED_LOSS for loss in losses):  # NaN fails this too
            raise OutriderError(
                f"the loss diverged by step {self._progress.step}: lower --learning-rate, "
                "and the run goes on from its last checkpoint"
            )

    def _save(self, records: list[dict[str, Any]]) -> None:
        result, last = self.evaluate(), records[-1]
        self._check_not_diverged([result.mean_loss])  # a step's own loss is from before its update
        last["held_out_tokens_a_step"] = round(result.tokens_a_step, 3)
        logger.info("Step %d, loss %.3f. Held out: %s", last["step"], last["loss"], result)
        self._output.save(self._group.call(TrainingWorker.state)[0], tuple(records))
