import pytest
import torch

from outrider.kernels.moe.grouped_gemm import group_pairs
from tests.kernels.harness import DEVICE


@pytest.mark.parametrize(("num_tokens", "top_k"), [(2, 1), (200, 9), (1100, 8)])
def test_each_local_expert_lists_its_pairs_in_order(num_tokens, top_k):
    experts, local = torch.rand(num_tokens, 12).topk(top_k).indices.int(), range(3, 7)
    *_, lists, counts = group_pairs(experts.to(DEVICE), local)
    for expert, own, count in zip(local, lists.tolist(), counts.tolist(), strict=True):
        assert own[:count] == (experts.flatten() == expert).nonzero().flatten().tolist()
