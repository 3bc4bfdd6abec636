"""Conversations, and batches of them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_LENGTH_MULTIPLE = 16  # matrix units want aligned sizes


@dataclass(frozen=True)
class Conversation:
    tokens: list[int]
    prompt_length: int


@dataclass(frozen=True)
class TextBatch:
    tokens: Tensor  # [batch, length] int32, padded at the end
    writes_answer: Tensor  # [batch, length] bool: the token after this one is the model's own

    def to(self, device: torch.device) -> "TextBatch":
        tensors = (self.tokens, self.writes_answer)
        if device.type == "cuda":
            tensors = (self.tokens.pin_memory(), self.writes_answer.pin_memory())
        return TextBatch(*(tensor.to(device, non_blocking=True) for tensor in tensors))


def padded_length(length: int) -> int:
    return -(-length // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE


def make_batches(
    conversations: Sequence[Conversation], batch_tokens: int, rng: random.Random
) -> list[list[Conversation]]:
    """Groups of similar length, so that little is padding, in random order."""
    by_length = sorted(conversations, key=lambda c: (-padded_length(len(c.tokens)), rng.random()))
    batches, start = [], 0
    while start < len(by_length):
        size = max(batch_tokens // padded_length(len(by_length[start].tokens)), 1)
        batches.append(by_length[start : start + size])
        start += size
    rng.shuffle(batches)
    return batches


def collate(conversations: Sequence[Conversation]) -> TextBatch:
    length = padded_length(max(len(c.tokens) for c in conversations))
    tokens = np.zeros((len(conversations), length), np.int32)
    writes_answer = np.zeros(tokens.shape, np.bool_)
    for row, conversation in enumerate(conversations):
        tokens[row, : len(conversation.tokens)] = conversation.tokens
        writes_answer[row, conversation.prompt_length - 1 : len(conversation.tokens) - 1] = True
    return TextBatch(torch.from_numpy(tokens), torch.from_numpy(writes_answer))


def common_tokens(conversations: Sequence[Conversation], vocab_size: int, count: int) -> Tensor:
    """The `count` tokens that answers use most, in ascending order. Ties go to the lower id."""
    answers = np.concatenate([c.tokens[c.prompt_length :] for c in conversations])
    uses = torch.from_numpy(np.bincount(answers, minlength=vocab_size))
    return uses.argsort(descending=True, stable=True)[:count].sort().values
