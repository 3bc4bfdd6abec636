from itertools import product

import pytest
import torch

from outrider.kernels.gemm.four_bit_decode import unpack
from outrider.kernels.gemm.matrix import concat_rows, dequantize
from outrider.kernels.gemm.scaled_mm import scaled_mm
from tests.kernels.harness import ENCODINGS, assert_twins_agree, random_codes
from tests.kernels.pairwise import DTYPES, pairwise

ALL = slice(None)


@pytest.mark.parametrize(("start", "group"), [(0, 128), (192, 64), (16, 16), (8, None)])
def test_a_column_shard_keeps_its_scales_and_zeros(start, group):
    codes = random_codes(5, 512, "int4", group=256)
    packed = codes.pack(slice(start, 384))
    assert (packed and packed.for_kernels.block) == group
    assert not packed or packed.dequantize().equal(codes.dequantize()[:, start:384])


def test_only_like_matrices_are_joined_in_4_bits():
    kinds = [("int4", 32), ("int4", 32), ("int4", 64), ("nvfp4", 32)]
    first, *others = (random_codes(3, 64, *kind).pack(ALL) for kind in kinds)
    for other, stays_packed in zip(others, [True, False, False], strict=True):
        joined = concat_rows([first, other], torch.float32)
        assert torch.is_tensor(joined) != stays_packed
        assert dequantize(joined, torch.float32)[3:].equal(other.dequantize())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_code_and_scale_is_read_exactly(encoding):
    codes = random_codes(127, 528, encoding, group=16)
    if encoding != "int4":  # e4m3's subnormals too
        codes.scales[:, 0] = torch.arange(127) + (encoding == "mxfp4") * 64
    out, expected = torch.zeros(127, 528), codes.dequantize()
    if torch.cuda.is_available():
        out, codes = out.cuda(), codes._make(x.cuda() if torch.is_tensor(x) else x for x in codes)
    unpack.kernel(out, codes.pack(ALL))
    torch.testing.assert_close(out.cpu(), expected, atol=0, rtol=1e-6)
    torch.testing.assert_close(codes.pack(ALL).dequantize().cpu(), expected, atol=0, rtol=1e-6)


@pairwise(
    ("dtype", "num_tokens", "encoding", "is_gated"),
    product(DTYPES, [1, 7, 70, 260], ENCODINGS, [False, True]),
)
def test_scaled_mm(dtype, num_tokens, encoding, is_gated):
    weight = random_codes(72, 320, encoding, group={"nvfp4": 16}.get(encoding, 32)).pack(ALL)
    assert_twins_agree(scaled_mm, torch.randn(num_tokens, 320).to(dtype), weight, is_gated)


@pytest.mark.parametrize(("encoding", "group"), [("int4", 128), ("mxfp4", 32), ("nvfp4", 16)])
@pytest.mark.parametrize("num_inputs", [2048, 2176])
def test_rows_of_several_tiles(dtype, encoding, group, num_inputs):
    weight = random_codes(20, num_inputs, encoding, group).pack(ALL)
    assert_twins_agree(scaled_mm, torch.randn(3, num_inputs).to(dtype), weight)


@pairwise(("dtype", "num_inputs", "is_gated"), product(DTYPES, [128, 1280, 4736], [False, True]))
def test_one_token_with_int4_in_groups_of_128(dtype, num_inputs, is_gated):
    weight = random_codes(22, num_inputs, "int4", group=128).pack(ALL)
    assert_twins_agree(scaled_mm, torch.randn(1, num_inputs).to(dtype), weight, is_gated)


@pytest.mark.gpu
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("num_tokens", [1, 8, 16, 32, 40])
@pytest.mark.parametrize("num_outputs", [4096, 6144, 28672])
def test_matrices_of_real_sizes(encoding, num_tokens, num_outputs):
    weight = random_codes(num_outputs, 2176, encoding, group=32).pack(ALL)
    x = torch.randn(num_tokens, 2176).bfloat16()
    assert_twins_agree(scaled_mm, x, weight, num_outputs > 8192)
