"""Causal attention of one long prefill chunk by cuDNN, which comes with torch.

On Hopper it is faster than contiguous.py, but it plans for 50 ms whenever it meets new lengths. So
the work is cut into pieces of a few sizes, all planned at start-up: a causal square of the last
keys, and blocks of the earlier keys with no mask. The pieces are merged by their log-sum-exp (LSE).
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.dispatch import Op, is_nvidia

_MIN_VERSION = 91000
_HEAD_DIMS = (128, 256)  # with heads of 64, contiguous.py is as fast
_QUERY_UNIT = 512  # queries and squares are padded to a multiple of this
_MAX_QUERIES = 4096
_BLOCKS = (16384, 8192, 4096, 2048, 1024)  # of earlier keys. The square takes the rest
_MIN_WORK = 2048 * 2048  # queries times keys. Less would not repay the padding and the launches


def can_run_cudnn(device: torch.device) -> bool:
    """Heads of 256 need Hopper itself, and the call that we make would not check that."""
    is_hopper = is_nvidia(device) and torch.cuda.get_device_capability(device) == (9, 0)
    return is_hopper and (torch.backends.cudnn.version() or 0) >= _MIN_VERSION


def fits_cudnn_attention(
    num_queries: int, num_keys: int, head_dim: int, options: AttentionOptions
) -> bool:
    is_plain = options.window is None and options.sinks is None
    is_faster = head_dim in _HEAD_DIMS and num_queries * num_keys >= _MIN_WORK
    return options.may_use_cudnn and is_plain and is_faster


def _attend_torch(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> list[Tensor]:
    """All are [1, heads, tokens, head_dim]. Returns the result, and its LSE: [1, heads, tokens]."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return attend(q, k, v, is_causal=is_causal, scale=scale)


def _attend_cudnn(q: Tensor, k: Tensor, v: Tensor, is_causal: bool, scale: float) -> list[Tensor]:
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention  # SDPA does not return the LSE
    return attend(q, k, v, None, True, is_causal=is_causal, scale=scale)[:2]


_attend = Op(_attend_cudnn, _attend_torch)


def _piece(
    queries: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns [num_queries, num_heads, head_dim] and [num_queries, num_heads, 1]."""
    q, k, v = (x[None].transpose(1, 2) for x in (queries, keys, values))
    out, lse = _attend(q, k, v, is_causal, scale)
    return out[0].transpose(0, 1), lse.reshape(q.shape[1], -1, 1).transpose(0, 1)


def _padded(x: Tensor, before: int = 0) -> Tensor:
    after = -(before + len(x)) % _QUERY_UNIT
    return F.pad(x, (0, 0, 0, 0, before, after)) if before or after else x.contiguous()


def _blocks(num_keys: int) -> Iterator[slice]:
    start = 0
    for size in _BLOCKS:
        while start + size <= num_keys:
            yield slice(start, start := start + size)


def cudnn_attention(
    queries: Tensor,  # [num_queries, num_heads, head_dim]: those of the last keys
    keys: Tensor,  # [num_keys, num_kv_heads, head_dim], contiguous
    values: Tensor,
    scale: float,
    out: Tensor,  # [num_queries, num_heads, head_dim]
) -> None:
    for first in range(0, len(queries), _MAX_QUERIES):
        part = slice(first, min(first + _MAX_QUERIES, len(queries)))
        end = len(keys) - len(queries) + part.stop
        _attend_in_pieces(queries[part], keys[:end], values[:end], scale, out[part])


def _attend_in_pieces(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, out: Tensor
) -> None:
    count, prefix_length = len(queries), len(keys) - len(queries)
    num_rest = prefix_length % _BLOCKS[-1]  # keys that join the square, with padding for queries
    last_keys, last_values = (_padded(x[prefix_length - num_rest :]) for x in (keys, values))
    pieces = _piece(_padded(queries, num_rest), last_keys, last_values, True, scale)
    attended, lse = (x[num_rest : num_rest + count] for x in pieces)

    padded = _padded(queries) if prefix_length > num_rest else queries
    for block in _blocks(prefix_length):
        pieces = _piece(padded, keys[block], values[block], False, scale)
        other, other_lse = (x[:count] for x in pieces)
        weights = (other_lse - lse).sigmoid_().to(out.dtype)
        attended, lse = torch.lerp(attended, other, weights, out=out), lse.logaddexp(other_lse)
    if attended is not out:
        out.copy_(attended)


def plan_cudnn_attention(
    heads: Tensor,  # [0, num_heads, head_dim], for its type and device
    num_kv_heads: int,
    max_queries: int,
    max_keys: int,
) -> None:
    """Runs every size of piece once. cuDNN keeps its plans for each thread."""

    def run(num_queries: int, num_keys: int, is_causal: bool) -> None:
        keys = heads.new_zeros(num_keys, num_kv_heads, heads.shape[2])
        _piece(heads.new_zeros(num_queries, *heads.shape[1:]), keys, keys, is_causal, 1.0)

    max_queries = min(max_queries, max_keys, _MAX_QUERIES)
    for size in range(_QUERY_UNIT, max_queries + _BLOCKS[-1] + _QUERY_UNIT, _QUERY_UNIT):
        run(size, size, True)
        if size < max_queries + _QUERY_UNIT:
            for block in filter(lambda block: block < max_keys, _BLOCKS):
                run(size, block, False)
