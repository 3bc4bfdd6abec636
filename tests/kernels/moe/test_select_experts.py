import pytest
import torch

from outrider.configs.models.moe_mla import MoEConfig
from outrider.kernels.moe.select_experts import select_experts
from tests.kernels.harness import DEVICE, assert_twins_agree, copy_to

BIASED = {"is_biased_sigmoid": True, "renormalize": True, "routed_scaling_factor": 2.5}
ROUTERS = {
    "qwen3": {"num_experts": 128, "top_k": 8, "renormalize": True},
    "gpt-oss": {"num_experts": 32, "top_k": 4, "renormalize": True},
    "deepseek-v2": {
        "num_experts": 160,
        "top_k": 6,
        "num_groups": 8,
        "topk_groups": 3,
        "routed_scaling_factor": 16.0,
    },
    "deepseek-v3": {"num_experts": 256, "top_k": 8, "num_groups": 8, "topk_groups": 4} | BIASED,
    "glm-4.5": {"num_experts": 160, "top_k": 8} | BIASED,
    "odd groups": {"num_experts": 9, "top_k": 3, "num_groups": 3, "topk_groups": 1} | BIASED,
}


def router(name):
    config = MoEConfig(layers=(0,), intermediate_size=1, **ROUTERS[name])
    # Some biased scores are negative, and must still beat the experts of the groups that lost.
    has_bias = config.is_biased_sigmoid or name == "gpt-oss"
    return torch.randn(config.num_experts) - 1 if has_bias else None, config


@pytest.mark.parametrize("name", ROUTERS)
def test_select_experts(name):
    bias, config = router(name)
    logits = torch.randn(6, config.num_experts) * 2
    logits[0] = 0  # ties go to the lower number
    assert_twins_agree(select_experts, logits, bias, config)


def test_a_gated_shared_expert_is_the_last_route():
    config = MoEConfig(layers=(0,), intermediate_size=1, has_shared_gate=True, **ROUTERS["qwen3"])
    logits = torch.randn(3, 129)
    routes = assert_twins_agree(select_experts, logits, None, config)
    assert routes.experts[:, -1].tolist() == [128] * 3
    torch.testing.assert_close(routes.weights.sum(1), 1 + logits[:, -1].sigmoid())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ROUTERS)
def test_garbage_is_still_routed_to_distinct_experts(name):
    bias, config = router(name)
    logits = torch.tensor([torch.nan, torch.inf, -torch.inf]).expand(config.num_experts, 3).T
    for experts in select_experts.kernel(
        *copy_to((logits.contiguous(), bias, config), DEVICE)
    ).experts:
        assert len(set(experts.tolist()) & set(range(config.num_experts))) == config.top_k
