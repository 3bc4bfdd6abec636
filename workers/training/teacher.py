"""The frozen target, which gives the head its inputs and its labels."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.paging import PageTable, Segments
from ..batch import Batch, even_starts
from ..models.decoder import Decoder
from .data import TextBatch

# Greedy requests accept only the argmax, so it counts for more than its probability.
_ARGMAX_WEIGHT = 0.25
_PAGE_SIZE = 16


@dataclass(frozen=True)
class Lesson:
    """Each is [batch, length, ...], and describes the target at that position."""

    embeddings: Tensor
    features: Tensor
    labels: Tensor  # over the draft's vocabulary, for the next token; zero outside answers
    best: Tensor  # the argmax as a draft id; -1 if the draft lacks it
    writes_answer: Tensor


@dataclass(frozen=True)
class Teacher:
    target: Decoder
    taps: tuple[int, ...]
    vocabulary: Tensor  # [draft_vocab_size]: the target's id for each of the draft's

    @torch.no_grad()
    def __call__(self, text: TextBatch) -> Lesson:
        hidden, streams = self._prefill(text.tokens)
        logits = self.target.head.logits(hidden)
        is_best = logits.argmax(1, keepdim=True) == self.vocabulary
        # Not renormalized: a position counts for as much as the draft could get right there.
        labels = logits.softmax(1).index_select(1, self.vocabulary)
        labels = labels.lerp_(is_best.to(labels.dtype), _ARGMAX_WEIGHT)
        labels *= text.writes_answer.view(-1, 1)
        found, best = is_best.max(1)
        flat = (
            self.target.embedding.embed(text.tokens.flatten()),
            torch.cat(streams, dim=1),
            labels,
            torch.where(found, best, -1),
            text.writes_answer.flatten(),
        )
        return Lesson(*(x.unflatten(0, text.tokens.shape) for x in flat))

    def _prefill(self, tokens: Tensor) -> tuple[Tensor, list[Tensor]]:
        (size, length), device = tokens.shape, tokens.device
        pages = torch.arange(tokens.numel() // _PAGE_SIZE, dtype=torch.int32, device=device)
        # A width of one kind, since Triton compiles again for one that 16 does not divide.
        pages = F.pad(pages.view(size, -1), (0, -(length // _PAGE_SIZE) % 16))
        rows = torch.arange(size, dtype=torch.int32, device=device)
        segments = Segments(
            PageTable(pages, _PAGE_SIZE), rows, even_starts(rows, length), rows * 0, length
        )
        kv = self.target.kv_layout.allocate(tokens.numel(), device)
        return self.target(tokens.flatten(), Batch.locate(tokens.numel(), segments), kv, self.taps)
