"""Training samples, and padded batches of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from outrider.configs.training import padded_length
from outrider.workers.messages import TrainingSample

_CONTEXT_FACTOR = 4  # a prompt's token costs a fraction of an answer's


@dataclass(frozen=True)
class TextBatch:
    """Samples laid end to end, with two padded views of them as indices into `tokens`.

    A *window* is the part that is trained on. It starts at the prompt's last token, so each of its
    tokens is followed by one that the target wrote.
    """

    tokens: Tensor  # [num_tokens] int32
    starts: Tensor  # [batch + 1] int32
    positions: Tensor  # [num_tokens] int32
    contexts: Tensor  # [batch, length] int32: each whole sample
    windows: Tensor  # [batch, window] int32: each sample's answer
    window_positions: Tensor  # [batch, window] int32
    is_answer: Tensor  # [batch, window] bool: not padding


def group_by_length(lengths: Sequence[Sequence[int]], batch_tokens: int) -> list[list[int]]:
    """Groups (length, prompt length) pairs into batches with little padding. Returns indices."""
    sizes = [(padded_length(length - prompt), padded_length(length)) for length, prompt in lengths]
    batches: list[list[int]] = []
    cost = 0  # of each row of the open batch
    for index in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        own = max(sizes[index][0], sizes[index][1] // _CONTEXT_FACTOR)
        cost = max(cost, own)
        if not batches or (len(batches[-1]) + 1) * cost > batch_tokens:
            batches.append([])
            cost = own
        batches[-1].append(index)
    return batches


def batches_of(samples: Sequence[TrainingSample], batch_tokens: int) -> list[list[TrainingSample]]:
    lengths = [(len(s.tokens), s.prompt_length) for s in samples]
    return [[samples[i] for i in batch] for batch in group_by_length(lengths, batch_tokens)]


def collate(samples: Sequence[TrainingSample], device: torch.device) -> TextBatch:
    lengths = np.array([len(s.tokens) for s in samples])
    lasts, prompts = lengths[:, None] - 1, np.array([[s.prompt_length] for s in samples])
    starts = np.concatenate([[0], lengths.cumsum()])
    in_window = prompts - 1 + np.arange(padded_length(max(s.answer_length for s in samples)))
    arrays = (
        np.concatenate([s.tokens for s in samples]),
        starts,
        np.arange(starts[-1]) - starts[:-1].repeat(lengths),
        starts[:-1, None] + np.minimum(np.arange(padded_length(lengths.max())), lasts),
        starts[:-1, None] + np.minimum(in_window, lasts),
        np.minimum(in_window, lasts),
    )
    tensors = [
        *(torch.from_numpy(x.astype(np.int32)) for x in arrays),
        torch.from_numpy(in_window < lasts),
    ]
    if device.type == "cuda":
        tensors = [tensor.pin_memory() for tensor in tensors]
    return TextBatch(*(tensor.to(device, non_blocking=True) for tensor in tensors))


def pick(values: Tensor, indices: Tensor) -> Tensor:
    """[num_tokens, ...] -> [*indices.shape, ...]"""
    return values.index_select(0, indices.flatten()).unflatten(0, indices.shape)
