import pytest
import torch

from outrider.kernels.attention.rope import HeadNorms, rope_and_store
from tests.kernels.harness import assert_twins_agree


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "rotary_dim", "has_norms"),
    [(9, 3, 64, 64, False), (16, 4, 80, 80, True), (4, 2, 128, 64, True), (4, 2, 24, 6, False)],
)
def test_rope_and_store(dtype, num_heads, num_kv_heads, head_dim, rotary_dim, has_norms):
    qkv = torch.randn(5, num_heads + 2 * num_kv_heads, head_dim).to(dtype)
    angles = torch.randn(50, rotary_dim // 2) * 9
    cos_sin = torch.stack([angles.cos(), angles.sin()], dim=1)
    kv = torch.randn(2, 20, num_kv_heads, head_dim).to(dtype)
    norms = HeadNorms(*torch.rand(2, head_dim).to(dtype), 1e-6) if has_norms else None
    positions, slots = torch.randint(50, (5,)).int(), torch.randperm(20)[:5]
    assert_twins_agree(rope_and_store, qkv, positions, slots, cos_sin, kv, norms)


@pytest.mark.parametrize("has_kv", [True, False], ids=["normed values", "queries alone"])
def test_gemma_4s_layers(dtype, has_kv):
    qkv, kv = torch.randn(5, 6, 32).to(dtype), torch.randn(2, 20, 1, 32).to(dtype)
    norms = HeadNorms(*torch.rand(2, 32).to(dtype), 1e-6, norms_values=True)
    places = (torch.randint(50, (5,)).int(), torch.randperm(20)[:5], torch.rand(50, 2, 16))
    queries = assert_twins_agree(rope_and_store, qkv, *places, kv if has_kv else None, norms)
    assert queries.shape == (5, 4 if has_kv else 6, 32)
