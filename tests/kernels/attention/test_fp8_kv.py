import pytest
import torch

from outrider.kernels.attention.batch_invariant import batch_invariant_attention
from outrider.kernels.attention.mla_rope import mla_rope_and_store
from outrider.kernels.attention.paged import paged_attention
from outrider.kernels.attention.rope import rope_and_store
from outrider.kernels.gemm.fp8_weights import E4M3
from tests.kernels.attention.cases import check_attention, verify
from tests.kernels.harness import DEVICE, copy_to, random_metadata


def check_rounding(store, device, dtype, shape, scales):
    """`store(slots, kv)` must give an FP8 pool a plain pool's values, scaled and rounded."""
    slots, before = torch.randperm(9)[:5], torch.randn(shape).to(E4M3)
    plain, rounded = before.to(device, dtype), before.to(device, copy=True)
    for kv in (plain, rounded):
        store(slots.to(device), kv)
    expected = before.float()
    for plane, values, scale in zip(expected, plain.cpu().float(), scales, strict=True):
        assert (values[slots] / scale).abs().max() > 448
        plane[slots] = (values[slots] / scale).clamp(-448, 448).to(E4M3).float()
    assert torch.equal(rounded.cpu().float(), expected)


def angles(count):
    return torch.stack([(x := torch.randn(50, count) * 9).cos(), x.sin()], dim=1)


@pytest.mark.parametrize(("way", "device"), [("twin", "cpu"), ("kernel", DEVICE)])
def test_storing_rounds_and_saturates(dtype, way, device):
    qkv = (torch.randn(5, 8, 24) * torch.logspace(-3, 3.5, 24)).to(dtype)
    qkv, positions, cos_sin = copy_to((qkv, torch.randint(50, (5,)).int(), angles(12)), device)

    def store(slots, kv):
        getattr(rope_and_store, way)(qkv, positions, slots, cos_sin, kv, None, (0.5, 4.0))

    check_rounding(store, device, dtype, (2, 9, 3, 24), (0.5, 4.0))


@pytest.mark.parametrize(("way", "device"), [("twin", "cpu"), ("kernel", DEVICE)])
def test_storing_latents_rounds_and_saturates(dtype, way, device):
    raw = (torch.randn(5, 2, 12), torch.randn(5, 52) * 300, torch.logspace(-3, 3, 40))
    queries, raw_kv, norm = (x.to(device, dtype) for x in raw)
    positions, cos_sin = copy_to((torch.randint(50, (5,)).int(), angles(6)), device)

    def store(slots, kv):
        arguments = (queries, raw_kv, positions, slots, cos_sin, True, norm, 1e-6, kv)
        getattr(mla_rope_and_store, way)(*arguments, queries.new_empty(5, 2, 52))

    check_rounding(store, device, dtype, (1, 9, 1, 52), (1.0,))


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
