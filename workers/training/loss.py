"""A drafter's training loss, and its accuracy on held-out text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.kernels.speculative.distillation import loss_terms
from outrider.workers.training.drafter import Guesses
from outrider.workers.training.target import TrainBatch

_STEP_DISCOUNT = 0.8
# Greedy requests accept only the argmax, so it counts for more than its probability.
ARGMAX_WEIGHT = 0.25
# A tree expands a node only if its path is about this likely. Other positions count for little.
_EXPANDED = math.log(0.03)
_UNREACHED_WEIGHT = 0.2
# The weight of the chance to miss the argmax. Unlike cross-entropy, it ignores hopeless positions.
_MISS_WEIGHT = 1.5


def summed_loss(guesses: Guesses, batch: TrainBatch) -> Tensor:
    """Cross-entropy against the target, weighted by how likely drafting is to reach a position."""
    losses, path_logprob = [], torch.zeros_like(batch.best, dtype=torch.float32)
    for step, logits in enumerate(guesses.logits):
        ahead, path_logprob = guesses.predicted(step), path_logprob[:, : logits.shape[1]]
        best, written = batch.best[:, ahead], batch.written[:, ahead]
        terms = loss_terms(logits, batch.labels[:, ahead], best.clamp(min=0))
        cross_entropy = terms.cross_entropy.lerp(-terms.logprob * (best >= 0), ARGMAX_WEIGHT)
        miss = 1 - terms.logprob.exp() * (best >= 0)
        is_reached = (path_logprob - _EXPANDED).sigmoid()
        weight = _UNREACHED_WEIGHT + (1 - _UNREACHED_WEIGHT) * is_reached
        loss = weight * cross_entropy + _MISS_WEIGHT * miss
        losses.append(_STEP_DISCOUNT**step * (loss * batch.text.is_answer[:, ahead]).sum())
        logit = logits.detach().gather(2, written.clamp(min=0)[..., None])[..., 0]
        path_logprob = path_logprob + (logit - terms.lse).masked_fill(written < 0, -torch.inf)
    return torch.stack(losses).sum() * guesses.stride


@dataclass(frozen=True)
class EvalResult:
    """How often a draft head's first guess is the target's argmax."""

    hits: np.ndarray  # [num_draft_steps]
    tries: np.ndarray
    num_tokens: int  # that a chain of such guesses would commit along the texts
    num_steps: int  # verify steps that it would take
    loss: float  # summed over those tokens

    @classmethod
    def of(cls, guesses: Guesses, batch: TrainBatch) -> "EvalResult":
        """`guesses` are from every position."""
        hits, tries, is_answer = [], [], batch.text.is_answer
        for step, logits in enumerate(guesses.logits):
            ahead = guesses.predicted(step)
            is_hit = (logits.argmax(-1) == batch.best[:, ahead]) & is_answer[:, ahead]
            hits.append(F.pad(is_hit, (0, is_answer.shape[1] - is_hit.shape[1])))
            tries.append(int(is_answer[:, ahead].sum()))
        stacked, num_steps = torch.stack(hits), 0  # [num_draft_steps, batch, window]
        lengths = (is_answer.sum(1) - 1).tolist()
        by_sample = (1 + stacked.cumprod(0).sum(0)).tolist()
        for accept_lengths, length in zip(by_sample, lengths, strict=True):
            position = 0
            while position < length:
                position, num_steps = position + accept_lengths[position], num_steps + 1
        num_hits, loss = stacked.sum((1, 2)).tolist(), summed_loss(guesses, batch).item()
        return cls(np.array(num_hits), np.array(tries), sum(lengths), num_steps, loss)

    @classmethod
    def total(cls, results: Sequence["EvalResult"]) -> "EvalResult":
        zeros = np.zeros(1, np.int64)  # a rank may have had no text, and so no steps
        return cls(
            sum((result.hits for result in results), zeros),
            sum((result.tries for result in results), zeros),
            sum(result.num_tokens for result in results),
            sum(result.num_steps for result in results),
            sum(result.loss for result in results),
        )

    @property
    def tokens_a_step(self) -> float:
        return self.num_tokens / max(self.num_steps, 1)

    @property
    def mean_loss(self) -> float:
        return self.loss / max(self.num_tokens, 1)

    @property
    def by_step(self) -> str:
        return ", ".join(f"{rate:.1%}" for rate in self.hits / self.tries.clip(min=1))

    def __str__(self) -> str:
        return f"{self.tokens_a_step:.2f} tokens a step as a chain; first guesses {self.by_step}"
