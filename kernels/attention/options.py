"""What one attention layer does differently from another, whichever kernel runs it."""

from typing import NamedTuple

from torch import Tensor


class AttentionOptions(NamedTuple):
    scale: float  # of the scores. With an FP8 KV cache it includes the keys' scale
    window: int | None = None  # a query sees only so many positions, its own among them
    # [num_heads] float32. A head's sink is one more score in its softmax, with a value of zero.
    sinks: Tensor | None = None
    may_use_cudnn: bool = False  # for long prefill chunks
    # For a block drafter, and only in `paged_attention` without a tree mask.
    is_causal: bool = True  # if not, a sequence's queries all see each other
    has_fixed_window: bool = False  # they all see `window` positions before the first of them
    # A step of so few tokens has skinny GEMMs, which deep pipelines would leave no L1 cache.
    max_skinny_tokens: int = 0
