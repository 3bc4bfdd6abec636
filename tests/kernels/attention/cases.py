"""The batch layouts that every attention kernel is tested on."""

import torch

from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.attention.paged import paged_attention
from tests.kernels.harness import assert_twins_agree, random_metadata, random_tree


def prefill(page_size):
    return random_metadata([0, 150, 7], [70, 5, 1], page_size, offset=3)


def verify(page_size):
    return random_metadata([1, 200], [7, 7], page_size, random_tree(2, 7).ancestors.flatten())


def largest_tree(page_size):
    return random_metadata([61], [64], page_size, random_tree(1, 64).ancestors.flatten())


def draft(page_size):
    ancestors = random_tree(2, 12).ancestors[:, 8:].flatten()
    return random_metadata([60, 130], [4, 4], page_size, ancestors, num_earlier=8)


LAYOUTS = (prefill, verify, largest_tree, draft)


def check_attention(
    metadata,
    num_slots,
    dtype,
    heads=(6, 2, 64),
    window=None,
    scale=None,
    op=paged_attention,
    kv_dtype=None,
    has_sinks=False,
    **block_options,
):
    num_heads, num_kv_heads, head_dim = heads
    queries = torch.randn(int(metadata.cu_seqlens[-1]), num_heads, head_dim).to(dtype)
    # What was never written, or has left the window, may be anything.
    kv = torch.full((2, num_slots, num_kv_heads, head_dim), torch.nan, dtype=dtype)
    for sequence in metadata.sequences:
        last = int(sequence.positions[0]) - block_options.get("has_fixed_window", 0)
        first = max(last - window + 1, 0) if window else 0
        kv[:, sequence.key_slots[first:]] = torch.randn_like(kv[:, sequence.key_slots[first:]])
    kv = kv.to(kv_dtype or dtype)
    sinks = torch.linspace(-3, 8, num_heads) if has_sinks else None
    options = AttentionOptions(scale or head_dim**-0.5, window, sinks, **block_options)
    assert_twins_agree(op, queries, kv, metadata, options, torch.zeros_like(queries))
    paged_attention.twin(queries, kv, metadata, options, out := torch.zeros_like(queries))
    assert out.isfinite().all()
