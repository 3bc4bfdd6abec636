"""Gumbel noise as a hash of (seed, position, token), for sampling by the Gumbel-max trick.

The argmax of logits / temperature + noise is an exact sample. Since the noise has no generator
state, a tree node draws the token that plain decoding would draw there, and a drafter can look at
the same noise to guess it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Below this, a series gives -log(1 - u) more exactly than float32's 1 - u does. Small u make the
# largest noise, which is the only way for a rare token to win.
_SERIES_LIMIT = tl.constexpr(0.01)
_LARGEST_UNIFORM = tl.constexpr(1 - 2**-24)


def _fmix32_torch(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on int32 for want of unsigned shifts."""
    x = (x >> 16).bitwise_and_(0xFFFF).bitwise_xor_(x).mul_(0x85EBCA6B - 2**32)
    x = (x >> 13).bitwise_and_(0x7FFFF).bitwise_xor_(x).mul_(0xC2B2AE35 - 2**32)
    return (x >> 16).bitwise_and_(0xFFFF).bitwise_xor_(x)


def gumbel_torch(
    seeds: Tensor,  # [num_nodes, 1] int64
    positions: Tensor,  # [num_nodes, 1] int32
    tokens: Tensor,  # [num_tokens] or [num_nodes, num_tokens]
) -> Tensor:
    first = _fmix32_torch(_fmix32_torch(seeds.int()) + positions)
    second = _fmix32_torch(_fmix32_torch((seeds >> 32).int() ^ first) + positions)
    bits = _fmix32_torch(_fmix32_torch(tokens.int() ^ first) + second)
    u = (((bits & 0x7FFFFFFF).float() + 0.5) * 2**-31).clamp_(max=_LARGEST_UNIFORM.value)
    series = u * (1 + u * (0.5 + u * (1 / 3)))
    return -torch.where(u < _SERIES_LIMIT.value, series, -(1 - u).log()).log()


@triton.jit
def _fmix32(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def gumbel(seed: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    position = position.to(tl.uint32)
    first = _fmix32(_fmix32(seed.to(tl.uint32)) + position)
    second = _fmix32(_fmix32((seed >> 32).to(tl.uint32) ^ first) + position)
    bits = _fmix32(_fmix32(tokens.to(tl.uint32) ^ first) + second)
    u = tl.minimum(((bits & 0x7FFFFFFF).to(tl.float32) + 0.5) * 2**-31, _LARGEST_UNIFORM)
    series = u * (1 + u * (0.5 + u * (1 / 3)))
    return -tl.log(tl.where(u < _SERIES_LIMIT, series, -tl.log(1 - u)))
