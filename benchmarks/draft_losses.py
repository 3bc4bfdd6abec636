"""Trains one drafter with each loss, on the same batches, and evaluates it on held-out text.

On a GPU, from the repository root: python benchmarks/draft_losses.py FOLDER [TRAIN-DRAFT FLAGS]
The conversations are generated into FOLDER, unless a run of train-draft has left them there.
"""

import argparse
import math
import sys
from functools import partial
from itertools import islice
from unittest.mock import patch

import torch
from torch import Tensor

from outrider.cli.bench.report import table
from outrider.cli.flags import add_flags, read_flags
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.training.data.generation import generate_corpus
from outrider.cluster.training.run import TrainingRun, open_output_dir
from outrider.cluster.training.worker import TrainingWorker
from outrider.configs.engine import resolve
from outrider.configs.training import TrainingSettings
from outrider.kernels.speculative.distillation import loss_terms
from outrider.workers.distributed.groups import Groups
from outrider.workers.model_loader import detect_hardware
from outrider.workers.training import trainer
from outrider.workers.training.data import batches_of
from outrider.workers.training.drafter import Guesses
from outrider.workers.training.target import TrainBatch

NUM_STEPS, WARMUP_STEPS = 500, 20


def published_loss(
    l1_weight: float, decay_steps: int, guesses: Guesses, batch: TrainBatch
) -> Tensor:
    """Cross-entropy against the text's token, mixed with the L1 distance to the target's odds."""
    losses = []
    for step, logits in enumerate(guesses.logits):
        ahead = guesses.predicted(step)
        terms = loss_terms(logits, batch.labels[:, ahead], batch.written[:, ahead])
        loss = (-terms.logprob).lerp(2 * (1 - terms.overlap), l1_weight)
        losses.append(math.exp(-step / decay_steps) * (loss * batch.text.is_answer[:, ahead]).sum())
    return torch.stack(losses).sum() * guesses.stride


LOSSES = {
    "train-draft's": trainer.summed_loss,
    "DSpark's": partial(published_loss, 0.9, 4),
    "DFlash's": partial(published_loss, 0.0, 7),
}


def main(folder: str, *flags: str) -> None:
    add_flags(parser := argparse.ArgumentParser(), TrainingSettings)
    arguments = parser.parse_args(["--output", folder, "--algorithm", "DSPARK", *flags])
    settings, rows = read_flags(arguments, TrainingSettings), []
    output = open_output_dir(settings)
    config = TrainingRun(settings, resolve(settings.for_engine(), detect_hardware()), output).config
    worker, tokenizer = TrainingWorker(config, Groups()), Tokenizer(config.folder, False)
    corpus = generate_corpus(worker, config, settings, tokenizer, output, math.inf)
    batches = [*islice(corpus.batches(settings.batch_tokens, settings.seed, 0), NUM_STEPS)]
    scales = (min((step + 1) / WARMUP_STEPS, 1 - step / NUM_STEPS) for step in range(NUM_STEPS))
    rates = (settings.peak_learning_rate * scale for scale in scales)
    steps = [*zip(batches, rates, strict=True)]
    uses = corpus.token_uses(config.model.vocab_size)
    for name, loss in LOSSES.items():
        worker.init_trainer(settings, uses, batches[0], None)
        with patch.object(trainer, "summed_loss", loss):
            worker.train_steps(steps)
        result = worker.evaluate(batches_of(corpus.held_out(), settings.batch_tokens))
        rows.append(
            {"loss": name, "first guesses": result.by_step, "as a chain": result.tokens_a_step}
        )
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
