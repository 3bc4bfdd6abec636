from itertools import product

import pytest
import torch

from outrider.kernels.attention import paged_tiling
from tests.kernels.attention.cases import LAYOUTS, check_attention, prefill, verify
from tests.kernels.harness import random_metadata
from tests.kernels.pairwise import DTYPES, pairwise


def set_splitting(monkeypatch, splitting):
    monkeypatch.setattr(paged_tiling, "_PROGRAMS_TO_FILL_GPU", {"whole": 4, "split": 96}[splitting])


@pairwise(("dtype", "splitting", "layout"), product(DTYPES, ["whole", "split"], LAYOUTS))
def test_attention(monkeypatch, dtype, splitting, layout):
    set_splitting(monkeypatch, splitting)
    check_attention(*layout(16), dtype)


@pytest.mark.parametrize("num_queries", [8, 260], ids=["deep pipeline", "long prefill"])
def test_the_tilings_for_large_heads(num_queries):
    check_attention(*random_metadata([300], [num_queries], 16), torch.float16, heads=(8, 1, 128))


@pytest.mark.parametrize("counts", [[8], [2] * 4], ids=["one tree", "several"])
def test_the_tilings_beside_skinny_gemms(counts):
    metadata = random_metadata([300] * len(counts), counts, 16)
    check_attention(*metadata, torch.float16, heads=(8, 2, 128), max_skinny_tokens=8)


@pytest.mark.parametrize("page_size", [1, 5])
def test_any_page_size_and_head_size(monkeypatch, page_size):
    monkeypatch.setattr(paged_tiling, "_PROGRAMS_TO_FILL_GPU", 16)  # four splits
    check_attention(*verify(page_size), torch.float16, heads=(2, 2, 24))


@pytest.mark.parametrize("splitting", ["whole", "split"])
@pytest.mark.parametrize("layout", [prefill, verify])
def test_sliding_window(monkeypatch, splitting, layout):
    set_splitting(monkeypatch, splitting)
    check_attention(*layout(16), torch.float16, heads=(3, 1, 64), window=20)


def test_gemmas_heads_and_scale():
    check_attention(*verify(16), torch.float16, heads=(2, 1, 256), window=20, scale=168**-0.5)


@pytest.mark.parametrize(("splitting", "window"), [("whole", None), ("split", 20)])
def test_sinks(monkeypatch, splitting, window):
    set_splitting(monkeypatch, splitting)
    check_attention(*verify(16), torch.float16, heads=(4, 2, 64), window=window, has_sinks=True)


def test_heads_of_512():
    check_attention(*random_metadata([40], [3], 16), torch.float16, heads=(8, 1, 512))


@pytest.mark.parametrize(
    ("window", "is_causal", "has_fixed_window"),
    [(None, False, True), (20, False, False), (20, False, True), (20, True, True)],
)
def test_a_block_drafters_masks(monkeypatch, window, is_causal, has_fixed_window):
    """A block's queries take two tiles."""
    set_splitting(monkeypatch, "whole")
    options = {"is_causal": is_causal, "has_fixed_window": has_fixed_window}
    layout = random_metadata([0, 125], [16, 16], 16)
    check_attention(*layout, torch.float16, (5, 1, 16), window, **options)
