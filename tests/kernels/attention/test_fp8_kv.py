import pytest
import torch

from outrider.kernels.attention.batch_invariant import batch_invariant_attention
from outrider.kernels.attention.fp8_kv import store_fp8
from outrider.kernels.attention.paged import paged_attention
from outrider.kernels.gemm.fp8_weights import E4M3
from tests.kernels.attention.cases import check_attention, verify
from tests.kernels.harness import assert_twins_agree, random_metadata


@pytest.mark.parametrize("shape", [(2, 3, 24), (1, 1, 1100)])
def test_storing_rounds_and_saturates(dtype, shape):
    num_planes, *slot = shape
    fresh = torch.randn(num_planes, 5, *slot) * torch.logspace(-3, 3, slot[1])
    kv, slots = torch.randn(num_planes, 9, *slot).to(E4M3), torch.randperm(9)[:5]
    assert_twins_agree(store_fp8, fresh.to(dtype), slots, (0.5, 4.0), kv)
    store_fp8(fresh, slots, (0.5, 4.0), kv)
    expected = (fresh[0] / 0.5).clamp(-448, 448)
    torch.testing.assert_close(kv[0].float()[slots], expected, rtol=2**-4, atol=2**-10)


@pytest.mark.parametrize(
    "op", [paged_attention, batch_invariant_attention], ids=["paged", "invariant"]
)
def test_trees_read_it(dtype, op):
    check_attention(*verify(16), dtype, heads=(2, 1, 64), op=op, kv_dtype=E4M3)


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [128, 256])
@pytest.mark.parametrize("num_queries", [1, 8, 260])
def test_the_tilings_for_large_heads(num_queries, head_dim):
    layout = random_metadata([700], [num_queries], 16)
    check_attention(*layout, torch.bfloat16, heads=(8, 1, head_dim), kv_dtype=E4M3)
