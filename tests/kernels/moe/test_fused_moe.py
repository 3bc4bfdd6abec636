from itertools import product

import pytest
import torch

from outrider.kernels.gemm.fp8_weights import Fp8Matrix
from outrider.kernels.moe.clamped_swiglu import ClampedSwiGLU
from outrider.kernels.moe.fused_moe import Experts, fused_moe
from outrider.kernels.moe.select_experts import Routes
from tests.kernels.harness import DEVICE, ENCODINGS, assert_twins_agree, copy_to, random_codes
from tests.kernels.pairwise import DTYPES, pairwise


def inputs(
    num_tokens, dtype, local=range(6), has_shared=False, store=None, routes=None, activation="silu"
):
    hidden_size, size = 80, 48
    num_rows = len(local) * (1 + (activation != "relu2")) * size
    gate_up = (torch.randn(num_rows, hidden_size) / hidden_size**0.5).to(dtype)
    down = (torch.randn(len(local) * hidden_size, size) / size**0.5).to(dtype)
    experts = Experts(*(store(m) if store else m for m in (gate_up, down)), local.start, activation)
    if activation == "clamped":
        ups, downs = (torch.randn(len(local), n).to(dtype) / 2 for n in (2 * size, hidden_size))
        experts = experts._replace(activation=ClampedSwiGLU(ups, 1.7, 1.0), down_biases=downs)
    weights, chosen = torch.rand(num_tokens, 6).topk(2)
    routes = Routes((chosen if routes is None else routes).int(), weights / 2)
    x, shared = torch.randn(2, num_tokens, hidden_size).to(dtype)
    return x, routes, experts, shared if has_shared else None


def check(*arguments, **options):
    assert_twins_agree(fused_moe, *inputs(*arguments, **options))


@pytest.mark.parametrize("num_tokens", [1, 50, 300])
def test_experts(dtype, num_tokens):
    check(num_tokens, dtype, has_shared=num_tokens == 50)


@pytest.mark.parametrize("num_tokens", [1, 17, 33])
def test_every_token_takes_the_same_experts(num_tokens):
    check(num_tokens, torch.float16, routes=torch.tensor([5, 2]).repeat(num_tokens, 1))


@pytest.mark.parametrize("num_tokens", [1, 20])
@pytest.mark.parametrize("activation", ["relu2", "gelu", "clamped"])
def test_other_activations(num_tokens, activation):
    check(num_tokens, torch.float32, range(1, 5), activation=activation)


@pairwise(("dtype", "encoding", "num_tokens"), product(DTYPES, ENCODINGS, [1, 20, 300]))
def test_4_bit_experts(dtype, encoding, num_tokens):
    def store(matrix):
        return random_codes(*matrix.shape, encoding, group=16).pack(slice(None))

    activation = "clamped" if encoding == "mxfp4" else "silu"
    check(num_tokens, dtype, range(2, 5), store=store, activation=activation)


@pytest.mark.parametrize(
    ("dtype", "encoding"),
    [(torch.float16, None), pytest.param(torch.bfloat16, "mxfp4", marks=pytest.mark.gpu)],
)
def test_last_tiles_of_every_size(dtype, encoding):
    def store(matrix):
        return random_codes(*matrix.shape, encoding, group=16).pack(slice(None))

    counts = torch.tensor([128 + 32, 33, 64, 65])
    firsts = torch.arange(4).repeat_interleave(counts)
    routes = torch.stack([firsts, torch.full_like(firsts, 5)], dim=1)
    check(len(routes), dtype, range(4), store=encoding and store, routes=routes)


def test_a_rank_holds_some_of_the_experts():
    check(20, torch.float16, range(2, 5), has_shared=True)
    check(2, torch.float16, range(2, 5), routes=torch.tensor([[0, 5], [1, 0]]))
    check(1, torch.float16, range(2, 5), routes=torch.tensor([[5, 3]]))
    check(1, torch.float16, range(2, 5), routes=torch.tensor([[4, 1]]))


@pairwise(("dtype", "block", "num_tokens"), product(DTYPES, [None, 32], [1, 20]))
def test_fp8_experts(dtype, block, num_tokens):
    check(num_tokens, dtype, store=lambda matrix: Fp8Matrix.round(matrix, block))


@pytest.mark.slow
@pytest.mark.parametrize("block", [None, 32])
def test_many_tokens_lose_only_the_rounding_of_w8a8(block):
    given = inputs(300, torch.float16, store=lambda matrix: Fp8Matrix.round(matrix, block))
    expected, actual = fused_moe.twin(*given), fused_moe.kernel(*copy_to(given, DEVICE)).cpu()
    errors = (actual - expected).float().norm(dim=1) / expected.float().norm(dim=1)
    # Rounding to e4m3 errs by 2.7% on average, in the gate, the up and the down projection.
    assert errors.mean() < 0.055
    assert errors.max() < 0.12
