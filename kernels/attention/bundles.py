"""Finds the sequences of a decode batch that share a long prefix, for cascade attention.

The prefix cache gives two requests the same page only if they agree up to that page's end. So the
page table alone tells who shares how much, and a CUDA graph needs no help from the host.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.metadata import MAX_SEQUENCES, UNALIGNED, AttentionMetadata
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait

_MIN_SHARED = 512  # tokens. Rereading fewer costs less than a second pass


class Bundles(NamedTuple):
    """A *bundle* is a few sequences with a common prefix, whose queries fit in one tile."""

    members: Tensor  # [num_seqs, bundle_size] int32: each sequence's bundle, padded with -1
    shared_lengths: Tensor  # [num_seqs] int32: the tokens that its bundle shares, or 0


@triton.jit(do_not_specialize=[*UNALIGNED, "num_seqs", "bundle_size"])
def _find_bundles_kernel(
    members_ptr: tl.tensor,
    shared_lengths_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    prefix_lengths_ptr: tl.tensor,
    max_pages: int,
    num_seqs: int,
    bundle_size: int,
    PAGE_SIZE: tl.constexpr,
    MIN_PAGES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    seq, seqs = tl.program_id(0), tl.arange(0, BLOCK)
    page_ptrs = pages_ptr + tl.load(rows_ptr + seqs, seqs < num_seqs, other=0) * max_pages
    num_pages = tl.load(prefix_lengths_ptr + seqs, seqs < num_seqs, other=0) // PAGE_SIZE
    is_long = num_pages >= MIN_PAGES
    probes = tl.where(is_long, tl.load(page_ptrs + MIN_PAGES - 1, is_long), -1 - seqs)
    is_alike = probes == tl.sum(tl.where(seqs == seq, probes, 0))

    ranks = tl.cumsum(is_alike.to(tl.int32)) - 1
    own_rank = tl.sum(tl.where(seqs == seq, ranks, 0))
    is_member = is_alike & (ranks // bundle_size == own_rank // bundle_size)
    count = tl.sum(is_member.to(tl.int32))
    members_ptr += seq * bundle_size
    tl.store(members_ptr + ranks % bundle_size, seqs, is_member)
    tl.store(members_ptr + seqs, -1, (seqs >= count) & (seqs < bundle_size))

    # Bisects for the last whole page that all the members have in common.
    low = tl.where(count > 1, MIN_PAGES, 0)
    high = tl.where(count > 1, tl.min(tl.where(is_member, num_pages, max_pages)), 0)
    while low < high:
        middle = (low + high + 1) // 2
        pages = tl.load(page_ptrs + middle - 1, is_member, other=-1)
        is_shared = tl.sum((pages == tl.max(pages)).to(tl.int32)) == count
        low, high = tl.where(is_shared, middle, low), tl.where(is_shared, high, middle - 1)
    tl.store(shared_lengths_ptr + seq, low * PAGE_SIZE // ALIGNMENT * ALIGNMENT)


def find_bundles(metadata: AttentionMetadata, bundle_size: int, alignment: int) -> Bundles:
    """Shared lengths are rounded down to multiples of `alignment`."""
    rows, table, num_seqs = metadata.rows, metadata.table, len(metadata)
    bundles = Bundles(rows.new_empty(num_seqs, bundle_size), rows.new_empty(num_seqs))
    _find_bundles_kernel[(num_seqs,)](
        *bundles,
        table.pages,
        rows,
        metadata.prefix_lengths,
        table.pages.shape[1],
        num_seqs,
        bundle_size,
        table.page_size,
        triton.cdiv(_MIN_SHARED, table.page_size),
        alignment,
        MAX_SEQUENCES,
        **pdl_options(rows),
    )
    return bundles
