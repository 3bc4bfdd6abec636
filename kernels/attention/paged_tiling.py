"""The tile sizes of paged.py's kernel, by the work. They were tuned on an H100, in whole steps."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from outrider.kernels.attention.metadata import AttentionMetadata
from outrider.kernels.dispatch import has_large_shared_memory

_PROGRAMS_TO_FILL_GPU = 256


class AttentionTiling(NamedTuple):
    pairs: int
    keys: int
    num_stages: int
    num_warps: int
    num_programs: int  # that fill the GPU


def choose_tiling(
    queries: Tensor, kv: Tensor, metadata: AttentionMetadata, is_skinny: bool
) -> AttentionTiling:
    (_, num_heads, head_dim), num_kv_heads = queries.shape, kv.shape[2]
    num_pairs = metadata.max_queries * num_heads // num_kv_heads
    tiling = _for_any_step(queries, num_pairs, num_seq_heads := len(metadata) * num_kv_heads)
    if metadata.ancestors is not None and num_pairs <= 16 and queries.itemsize == 2:
        tiling = _for_small_trees(kv, num_seq_heads) or tiling
    if is_skinny and head_dim > 64 and tiling.num_stages > 1:  # in under 48 KiB of shared memory
        if num_pairs <= 16:
            return AttentionTiling(16, 64, 2, 4, _PROGRAMS_TO_FILL_GPU * 3 // 2)
        return AttentionTiling(64, 32, 2, 4, _PROGRAMS_TO_FILL_GPU)
    has_short_keys = (kv.itemsize == 1 and head_dim <= 128) or (
        kv.itemsize == 2 and head_dim <= 64 <= num_heads
    )
    if has_short_keys and tiling.pairs == 16:  # as many bytes in flight
        return tiling._replace(keys=2 * tiling.keys)
    return tiling


def _for_any_step(queries: Tensor, num_pairs: int, num_seq_heads: int) -> AttentionTiling:
    """`num_pairs` are those of each (sequence, KV head)."""
    head_dim, is_large = queries.shape[2], has_large_shared_memory(queries.device)
    one_each = _PROGRAMS_TO_FILL_GPU // 2  # a deep pipeline takes a whole SM
    if 256 < head_dim <= 512 and is_large and queries.itemsize == 2:
        pairs, keys, num_stages = (16, 16, 5) if num_pairs <= 16 else (32, 32, 2)
        return AttentionTiling(pairs, keys, num_stages, 4, _PROGRAMS_TO_FILL_GPU)
    if queries.dtype == torch.float32 or head_dim > (256 if is_large else 128):
        return AttentionTiling(16, 32, 1, 4, _PROGRAMS_TO_FILL_GPU)  # or it would spill
    if head_dim > 128:
        if num_pairs >= 2048:
            return AttentionTiling(128, 64, 3, 8, one_each)
        if num_pairs > 16:
            return AttentionTiling(64, 32, 5, 4, one_each)
    if num_pairs > 16 and head_dim > 64 and is_large:
        if num_pairs >= 2048:
            return AttentionTiling(128, 64, 5, 8, one_each)
        if 2 * triton.cdiv(num_pairs, 64) * num_seq_heads <= one_each:
            return AttentionTiling(64, 64, 5, 4, one_each)
    return AttentionTiling(16 if num_pairs <= 16 else 64, 64, 3, 4, _PROGRAMS_TO_FILL_GPU)


def _for_small_trees(kv: Tensor, num_tiles: int) -> AttentionTiling | None:
    """For plain decoding and short chains, where a sequence and a KV head make one tile."""
    head_dim, is_16_bits = kv.shape[3], kv.itemsize == 2
    if head_dim not in (64, 128) or not has_large_shared_memory(kv.device):
        return None
    if num_tiles <= 16 and is_16_bits:  # each program has so few keys that a pipeline only delays
        return AttentionTiling(16, 64, 1, 4, _PROGRAMS_TO_FILL_GPU)
    if head_dim == 64:
        return None
    if 16 < num_tiles <= 128:
        return AttentionTiling(16, 128, 5, 4, _PROGRAMS_TO_FILL_GPU // 2)
    if num_tiles <= 384:
        return AttentionTiling(16, 64, 3, 4, _PROGRAMS_TO_FILL_GPU * 3 // 2)
    return AttentionTiling(16, 32, 3, 2, _PROGRAMS_TO_FILL_GPU * 3)
