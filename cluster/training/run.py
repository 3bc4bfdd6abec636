"""One run of `outrider train-draft`, new or resumed: generate data, train, and export the head."""

import hashlib
import logging
import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.training.checkpoint.output_dir import DRAFTER_SETTINGS, OutputDir
from outrider.cluster.training.data.generation import count_records, generate_corpus
from outrider.cluster.training.loop import TrainLoop
from outrider.cluster.training.model_card import model_card
from outrider.cluster.training.worker import TrainingGroup, TrainingWorker
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError
from outrider.configs.speculative.block_config import BLOCK_ALGORITHMS
from outrider.configs.speculative.resolve import Draft
from outrider.configs.speculative.trainable import why_untrainable
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShapeSet
from outrider.configs.training import TrainingSettings

logger = logging.getLogger(__name__)

_GENERATION_BATCH_SIZE = {"cuda": 1024, "cpu": 64}
_TYPICAL_PROMPT_TOKENS = 512
# A checkpoint depends on these. The budget, learning rate, batch size and ranks may change.
_PINNED_SETTINGS = (
    "revision",
    "max_answer_tokens",
    "max_length",
    "num_conversations",
    "seed",
    *DRAFTER_SETTINGS,
)


def open_output_dir(settings: TrainingSettings) -> OutputDir:
    pinned: dict[str, Any] = settings.model_dump(include=set(_PINNED_SETTINGS))
    for name in ("model_path", "speculative_draft_model_path"):
        path = getattr(settings, name) and os.path.expanduser(getattr(settings, name))
        pinned[name] = os.path.realpath(path) if path and os.path.isdir(path) else path
    if settings.speculative_draft_model_path:
        del pinned["algorithm"]  # that checkpoint says which
    pinned["data"] = settings.data and f"a file with SHA-256 {_digest(Path(settings.data))}"
    return OutputDir(Path(os.path.expanduser(settings.output)), pinned)


def _digest(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():  # a pipe could be read only once
            raise ConfigError(f"--data {path} must be a file")
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None


class TrainingRun:
    def __init__(self, settings: TrainingSettings, config: EngineConfig, output: OutputDir) -> None:
        """Makes every check that needs no rank, so that mistakes show before the model loads."""
        self._settings, self._output = settings, output
        self._check_time_is_left(output.progress.seconds)
        _check_can_train_further(config.draft, settings)
        self.config = _generation_config(config, settings)
        self._tokenizer = Tokenizer(config.folder, settings.trust_remote_code)
        self._num_records: float = math.inf
        if settings.data and output.progress.training_began is None:
            self._num_records = count_records(Path(settings.data), self._tokenizer)

    def complete(self, group: TrainingGroup) -> None:
        """Runs the stages that remain, and writes the head to --output."""
        settings, output, target = self._settings, self._output, self.config.model
        progress = output.progress
        if progress.seconds:
            logger.info("Resuming from %s, at step %d", output.checkpoint, progress.step)
        if self.config.draft and progress.training_began is None:
            group.call(TrainingWorker.check_saved_drafter)  # before minutes go into data
        corpus = generate_corpus(
            group, self.config, settings, self._tokenizer, output, self._num_records
        )
        logger.info("%d conversations, %d answer tokens", len(corpus), corpus.num_answer_tokens)

        loop = TrainLoop(group, settings, corpus, output)
        if not progress.step:
            progress.tokens_a_step_before = None
        if self.config.draft:
            group.call(TrainingWorker.load_saved_drafter)
            if not progress.step:  # before its vocabulary changes
                logger.info("Before training. Held out: %s", first := loop.evaluate())
                progress.tokens_a_step_before = first.tokens_a_step
        uses = corpus.token_uses(target.vocab_size)
        sample = next(corpus.batches(settings.batch_tokens, settings.seed, 0))
        group.call(TrainingWorker.init_trainer, settings, uses, sample, output.load_state())
        # Checked before the corpus is final, so that a larger budget also generates more data.
        self._check_time_is_left(output.seconds)
        progress.num_shards = corpus.num_shards
        if progress.training_began is None:
            progress.training_began = output.seconds
            output.save()
        evaluation = loop.run()

        card = model_card(settings, self.config, corpus, output, evaluation)
        output.finish(group.call(TrainingWorker.export)[0] | {"README.md": card.encode()})
        logger.info("Wrote %s. Held out: %s", output.path, evaluation)
        if evaluation.tokens_a_step < (before := progress.tokens_a_step_before or 0):
            logger.warning(
                "That is less than the %.2f tokens a step that it started with: "
                "lower --learning-rate, or train on more data",
                before,
            )

    def _check_time_is_left(self, seconds: float) -> None:
        minutes, output = self._settings.minutes, self._output
        if minutes and not output.progress.step and seconds >= 60 * minutes:
            raise ConfigError(
                f"--minutes is {minutes:g}, and {seconds / 60:.2f} were spent before the first "
                "step: raise --minutes and run again. What the model has written is kept in "
                f"{output.checkpoint}"
            )


def _check_can_train_further(draft: Draft | None, settings: TrainingSettings) -> None:
    if draft is None:
        return
    path = settings.speculative_draft_model_path
    if reason := why_untrainable(draft.config):
        raise ConfigError(
            f"train-draft cannot train the {draft.algorithm} drafter {path}: {reason}"
        )
    # As when serving, either name stands for any block drafter.
    names = BLOCK_ALGORITHMS if draft.algorithm in BLOCK_ALGORITHMS else (draft.algorithm,)
    if "algorithm" in settings.model_fields_set and settings.algorithm not in names:
        raise ConfigError(
            f"--algorithm is {settings.algorithm}, but {path} is a checkpoint for {draft.algorithm}"
        )


def _generation_config(config: EngineConfig, settings: TrainingSettings) -> EngineConfig:
    """The engine config for data generation: large batches, and no speculation."""
    batch_size = _GENERATION_BATCH_SIZE[config.device]
    length = min(config.context_length, settings.max_length)
    kv_tokens = max(batch_size * (_TYPICAL_PROMPT_TOKENS + settings.max_answer_tokens), length)
    return replace(
        config,
        settings=config.settings.model_copy(update={"max_total_tokens": kv_tokens}),
        tree_shapes=TreeShapeSet({NO_SPECULATION: batch_size}),
        context_length=length,
        max_running_requests=batch_size,
        chunked_prefill_size=16 * batch_size,
    )
