"""What one attention layer does differently from another, whichever kernel runs it."""

from typing import NamedTuple

from torch import Tensor


class AttentionOptions(NamedTuple):
    scale: float  # of the scores. With an FP8 KV cache it includes the keys' scale
    window: int | None = None  # a query sees only so many positions, its own among them
    # [num_heads] float32. A head's sink is one more score in its softmax, with a value of zero.
    sinks: Tensor | None = None
