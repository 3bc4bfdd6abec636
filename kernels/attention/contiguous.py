"""Causal FlashAttention of one long prefill chunk, over keys and values that are not paged.

Hopper loads contiguous tiles with its tensor memory accelerator (TMA), which cannot follow small
pages. For a long chunk that gains far more than it costs to gather the pages first.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from outrider.kernels.attention.online_softmax import start_softmax, update_softmax
from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.dispatch import Op, has_large_shared_memory


class RotaryParts(NamedTuple):
    """More dimensions of the queries and keys: MLA's RoPE key, which all heads share."""

    queries: Tensor  # [num_queries, num_heads, rotary_dim]
    keys: Tensor  # [num_keys, 1, rotary_dim]


def fits_contiguous_attention(queries: Tensor, *dims: int) -> bool:
    has_tiles = all(dim in (16, 32, 64, 128, 256) for dim in dims)
    return has_tiles and queries.itemsize == 2 and has_large_shared_memory(queries.device)


def masked_attention(
    queries: Tensor,  # [num_queries, num_heads, head_dim]
    keys: Tensor,  # [num_keys, num_kv_heads, head_dim]
    values: Tensor,
    visible: Tensor,  # [num_queries, num_keys] bool, with any window applied
    options: AttentionOptions,
) -> Tensor:
    """Plain torch attention, for the twins."""
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    mask = visible
    if options.sinks is not None:  # one more key and value of zeros, which the mask gives a score
        k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
        mask = F.pad(torch.where(visible, 0.0, -torch.inf), (0, 1)).repeat(1, q.shape[1], 1, 1)
        mask[..., -1] = options.sinks[:, None]
    if len(queries) == 1 and q.is_cpu and q.dtype == torch.bfloat16:
        q = q.expand(-1, -1, 2, -1)  # torch takes 2 to 3 times as long for one query as for two
    out = F.scaled_dot_product_attention(q, k, v, mask, scale=options.scale, enable_gqa=True)
    return out[0, :, : len(queries)].transpose(0, 1)


def _contiguous_attention_torch(
    queries: Tensor,  # [num_queries, num_heads, head_dim]: those of the last keys
    keys: Tensor,  # [num_keys, num_kv_heads, head_dim]
    values: Tensor,  # [num_keys, num_kv_heads, value_dim]
    rotary: RotaryParts | None,
    options: AttentionOptions,
    out: Tensor,  # [num_queries, num_heads, value_dim]
) -> None:
    """The tensors may be views, with any strides for tokens and heads."""
    if rotary:
        queries = torch.cat([queries, rotary.queries], dim=2)
        keys = torch.cat([keys, rotary.keys.expand(-1, keys.shape[1], -1)], dim=2)
    ages = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    visible = (ages >= 0) & (ages < (options.window or len(keys)))
    out.copy_(masked_attention(queries, keys, values, visible, options))


@triton.jit(do_not_specialize=["num_queries", "prefix_length"])
def _contiguous_attention_kernel(
    queries_desc: tl.tensor_descriptor,
    keys_desc: tl.tensor_descriptor,
    values_desc: tl.tensor_descriptor,
    out_desc: tl.tensor_descriptor,
    rotary_queries_desc: tl.tensor_descriptor,
    rotary_keys_desc: tl.tensor_descriptor,
    sinks_ptr: tl.tensor,
    queries_stride: int,  # from one head to the next
    keys_stride: int,
    values_stride: int,
    out_stride: int,
    rotary_stride: int,
    num_queries: int,
    prefix_length: int,
    scale: float,
    WINDOW: tl.constexpr,
    GROUP: tl.constexpr,  # query heads for each KV head
    VALUE_DIM: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    # Last tiles first, since they have the most keys.
    first_query = (tl.num_programs(1) - 1 - tl.program_id(1)) * BLOCK_QUERIES
    head = tl.program_id(0)
    queries = queries_desc.load([first_query, head * queries_stride])
    if rotary_queries_desc is not None:
        rotary_queries = rotary_queries_desc.load([first_query, head * rotary_stride])
    first_position = prefix_length + first_query
    positions = first_position + tl.arange(0, BLOCK_QUERIES)[:, None]
    end_key = prefix_length + tl.minimum(first_query + BLOCK_QUERIES, num_queries)
    bounds = (0, first_position // BLOCK_KEYS * BLOCK_KEYS, end_key)  # unmasked, and then masked
    if WINDOW is not None:
        bounds = (0, tl.maximum(first_position - WINDOW + 1, 0), end_key)

    state = start_softmax(sinks_ptr, tl.full([BLOCK_QUERIES], head, tl.int32), True, VALUE_DIM)
    for masked in tl.static_range(0 if WINDOW is None else 1, 2):
        for start in range(bounds[masked], bounds[masked + 1], BLOCK_KEYS):
            scores = tl.dot(queries, keys_desc.load([start, head // GROUP * keys_stride]).T)
            if rotary_queries_desc is not None:
                scores = tl.dot(rotary_queries, rotary_keys_desc.load([start, 0]).T, scores)
            if masked:
                ages = positions - start - tl.arange(0, BLOCK_KEYS)[None, :]
                visible = ages >= 0 if WINDOW is None else (ages >= 0) & (ages < WINDOW)
                scores = tl.where(visible, scores, -float("inf"))
            values = values_desc.load([start, head // GROUP * values_stride])
            state = update_softmax(state, scores, values, scale)
    attended = state[0] / tl.maximum(state[1], 1.0)[:, None]  # 0 for some rows past the end
    out_desc.store([first_query, head * out_stride], attended.to(queries.dtype))


def _descriptor(x: Tensor, block_tokens: int) -> TensorDescriptor:
    """A token is a row, and a head is a range of its columns. Rows past the end read as zeros."""
    num_tokens, num_heads, dim = x.shape
    num_columns = (num_heads - 1) * x.stride(1) + dim
    return TensorDescriptor(x, [num_tokens, num_columns], [x.stride(0), 1], [block_tokens, dim])


def _tiling(head_dim: int, has_rotary: bool) -> tuple[int, int, int, int]:
    """Returns a tile's queries and keys, the stages and the warps. Tuned on an H100."""
    if head_dim > 128:
        return 128, 64, 2, 8
    if head_dim <= 64 and not has_rotary:
        return 64, 64, 3, 4
    return (256, 64, 3, 8) if has_rotary else (128, 64, 2, 4)


def _contiguous_attention_triton(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    rotary: RotaryParts | None,
    options: AttentionOptions,
    out: Tensor,
) -> None:
    num_queries, num_heads, value_dim = out.shape
    tiling = _tiling(max(keys.shape[2], value_dim), rotary is not None)
    block_queries, block_keys, num_stages, num_warps = tiling
    _contiguous_attention_kernel[num_heads, triton.cdiv(num_queries, block_queries)](
        _descriptor(queries, block_queries),
        _descriptor(keys, block_keys),
        _descriptor(values, block_keys),
        _descriptor(out, block_queries),
        rotary and _descriptor(rotary.queries, block_queries),
        rotary and _descriptor(rotary.keys, block_keys),
        options.sinks,
        *(x.stride(1) for x in (queries, keys, values, out)),
        rotary.queries.stride(1) if rotary else 0,
        num_queries,
        len(keys) - num_queries,
        math.log2(math.e) * options.scale,
        options.window,
        num_heads // keys.shape[1],
        value_dim,
        block_queries,
        block_keys,
        num_stages=num_stages,
        num_warps=num_warps,
    )


contiguous_attention = Op(_contiguous_attention_triton, _contiguous_attention_torch)
