"""Which tokens a draft head should have, by the answers that it has lately been trained on."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from outrider.workers.messages import TrainingSample

_DECAY = 0.9  # of the counts at each choice, as traffic changes
_INCUMBENT_USES = 1.5  # a trained row is not given up for a token that was seen once


class TokenCounts:
    def __init__(self, vocab_size: int) -> None:
        self._uses = np.zeros(vocab_size)

    def add(self, texts: Sequence[TrainingSample]) -> None:
        for text in texts:
            np.add.at(self._uses, text.tokens[text.prompt_length :], 1)

    def choose(self, vocabulary: Tensor) -> Tensor:
        """[draft_vocab_size], sorted: `vocabulary`, with its least used tokens replaced.

        Of unused tokens the lowest ids stay, which a tokenizer gives to its most frequent ones.
        """
        scores = self._uses.copy()
        scores[vocabulary.cpu().numpy()] += _INCUMBENT_USES
        self._uses *= _DECAY
        best = np.argsort(-scores, kind="stable")[: len(vocabulary)]
        return torch.from_numpy(np.sort(best)).to(vocabulary.device)
