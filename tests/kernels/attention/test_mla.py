import pytest
import torch

from outrider.kernels.attention import mla
from outrider.kernels.attention.mla import mla_attention
from tests.kernels.attention.cases import LAYOUTS, draft, prefill, verify
from tests.kernels.harness import assert_twins_agree, random_metadata, random_tree


def check(metadata, num_slots, dtype, num_heads=3, latent_dim=40, rotary_dim=8, kv_dtype=None):
    queries = torch.randn(int(metadata.cu_seqlens[-1]), num_heads, latent_dim + rotary_dim).to(
        dtype
    )
    # What the pool has never been given may be anything, NaN included.
    kv = torch.full((1, num_slots, 1, latent_dim + rotary_dim), torch.nan, dtype=dtype)
    for sequence in metadata.sequences:
        kv[:, sequence.key_slots] = torch.randn_like(kv[:, sequence.key_slots])
    kv = kv.to(kv_dtype or dtype)
    out = torch.zeros(*queries.shape[:2], latent_dim, dtype=dtype)
    assert_twins_agree(mla_attention, queries, kv, metadata, latent_dim**-0.5, out)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention(dtype, layout, monkeypatch):
    monkeypatch.setattr(mla, "_PROGRAMS_TO_FILL_GPU", 1)
    check(*layout(16), dtype)


@pytest.mark.parametrize("layout", [prefill, verify, draft])
def test_split_kv(layout, monkeypatch):
    monkeypatch.setattr(mla, "_PROGRAMS_TO_FILL_GPU", 24)
    check(*layout(5), torch.float16, num_heads=1)


def test_keys_split_by_length(monkeypatch):
    monkeypatch.setattr(mla, "_PROGRAMS_TO_FILL_GPU", 8)
    check(*random_metadata([3, 400, 0, 9], [1, 2, 7, 0], 16), torch.float16)


def test_deepseeks_own_sizes():
    metadata = random_metadata([70], [2], 1, random_tree(1, 2).ancestors.flatten())
    check(*metadata, torch.float16, num_heads=16, latent_dim=512, rotary_dim=64)


def test_an_fp8_cache(dtype):
    check(*verify(16), dtype, kv_dtype=torch.float8_e4m3fn)
