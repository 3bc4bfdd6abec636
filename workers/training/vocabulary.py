"""Which tokens a draft head should have, by the answers that it is trained on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.workers.messages import TrainingSample

_DECAY = 0.9  # of the counts at each choice, as traffic changes
_INCUMBENT_USES = 1.5  # a trained row is not given up for a token that was seen once


def most_used(uses: np.ndarray, size: int) -> list[int]:
    """The `size` tokens with the most `uses`, sorted by id.

    Ties go to the lower id, which a tokenizer gives to its more frequent token.
    """
    return sorted(np.argsort(-uses, kind="stable")[:size].tolist())


def replace_least_used(vocabulary: Tensor, uses: np.ndarray) -> Tensor:
    """[draft_vocab_size], sorted: a trained head's `vocabulary`, fitted to `uses`."""
    scores = uses.astype(float)
    scores[vocabulary.cpu().numpy()] += _INCUMBENT_USES
    return torch.tensor(most_used(scores, len(vocabulary)), device=vocabulary.device)


def guess_rows(
    trained: Tensor,  # [draft_vocab_size, hidden_size]: a head's LM head
    known: Tensor,  # the same shape: the target's rows for those tokens
    wanted: Tensor,  # [num_tokens, hidden_size]: the target's rows for other tokens
) -> Tensor:
    """The head's first rows for `wanted`, from a least-squares line through the rows that it has.

    Training shifts and shrinks the rows. The target's own would outscore them for many inputs.
    """
    center = known.mean(0, dtype=trained.dtype)
    offsets = (known - center).flatten()
    slope = offsets.dot(trained.flatten()) / offsets.dot(offsets)
    return (wanted - center).mul_(slope.nan_to_num(0)).add_(trained.mean(0))


class TokenCounts:
    """Each token's uses in recent answers."""

    def __init__(self, vocab_size: int) -> None:
        self._uses = np.zeros(vocab_size)

    def add(self, texts: Sequence[TrainingSample]) -> None:
        for text in texts:
            np.add.at(self._uses, text.tokens[text.prompt_length :], 1)

    def choose(self, vocabulary: Tensor) -> Tensor:
        chosen = replace_least_used(vocabulary, self._uses)
        self._uses *= _DECAY
        return chosen
