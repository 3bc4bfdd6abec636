"""The decoder's logits and aux hidden states, against transformers."""

import math

import pytest
import torch
import torch.distributed as dist

from outrider.workers.distributed.groups import Group, Groups
from tests.support import tiny
from tests.workers.models.forward import reference, run
from tests.workers.ranks import SAME_PROCESS, run_on_ranks

STRETCH = {"rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
MODELS = {
    "llama": ("Llama", {}),
    "tied and sharded": ("Llama", {"tie_word_embeddings": True, "shard_size": "40KB"}),
    "biases": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "llama3 rope": (
        "Llama",
        {
            "rope_parameters": STRETCH
            | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        },
    ),
    "linear rope": (
        "Llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "mistral": ("Mistral", {"sliding_window": None}),
    "mistral window": ("Mistral", {"sliding_window": 20}),
    "qwen2": ("Qwen2", {}),
    "qwen2 window": (
        "Qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2},
    ),
    "qwen3": ("Qwen3", {}),
    "qwen3 yarn": ("Qwen3", {"rope_parameters": STRETCH | {"rope_type": "yarn"}}),
    **{family: (family, {}) for family in tiny.FAMILIES},
    "qwen3 moe, every other layer": (
        "Qwen3Moe",
        {"decoder_sparse_step": 2, "mlp_only_layers": [], "norm_topk_prob": False},
    ),
    "glm air, with yarn": (
        "Glm4Moe",
        {
            "use_qk_norm": False,
            "n_group": 1,
            "topk_group": 1,
            "rope_parameters": STRETCH | {"rope_type": "yarn"},
        },
    ),
    "deepseek lite": ("DeepseekV2", {"q_lora_rank": None, "topk_method": "greedy"}),
    "deepseek, rope by halves": ("DeepseekV3", {"rope_interleave": False, "rms_norm_eps": 0.1}),
    "gemma, tied and stretched": (
        "Gemma3",
        {
            "tie_word_embeddings": True,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
            },
        },
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_aux_hidden_states_equal_transformers(name, tmp_path):
    family, overrides = MODELS[name]
    tiny.save_target(tmp_path, family, tokenizer=False, **overrides)
    expected = reference(tmp_path)
    logits, *aux_hidden_states = run(tmp_path, Groups(), aux_layers=(0, 2, 3))
    torch.testing.assert_close(logits, expected.logits[0], atol=1e-4, rtol=1e-5)
    for states, layer in zip(aux_hidden_states, (0, 2, 3), strict=True):
        torch.testing.assert_close(states, expected.hidden_states[layer][0], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("fields", "attention_factor"),
    [
        ({"attn_factor": 0.7}, 0.7 * (1 + 0.1 * math.log(8))),
        ({"attn_factor": 0.7, "attention_factor": 0.9}, 0.9),
    ],
)
def test_attn_factor_multiplies_yarns_own(target, tmp_path, fields, attention_factor):
    yarn = STRETCH | {"rope_type": "yarn"}
    ours = tiny.edited_copy(target, tmp_path / "ours", rope_parameters=yarn | fields)
    spelled_out = yarn | {"attention_factor": attention_factor}
    theirs = tiny.edited_copy(target, tmp_path / "theirs", rope_parameters=spelled_out)
    (logits,) = run(ours, Groups())
    torch.testing.assert_close(logits, reference(theirs).logits[0], atol=1e-4, rtol=1e-5)


def test_a_stored_lm_head_outranks_a_config_that_says_tied(target, tmp_path):
    (logits,) = run(tiny.edited_copy(target, tmp_path, tie_word_embeddings=True), Groups())
    torch.testing.assert_close(logits, reference(target).logits[0], atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 3e-3), (torch.bfloat16, 2e-2)])
def test_half_precision_is_close(target, dtype, tolerance):
    expected = reference(target).logits[0]
    assert (run(target, Groups(), dtype)[0] - expected).norm() / expected.norm() < tolerance


def check_logits(rank, folder, expected):
    world = Group(dist.group.WORLD)
    (logits,) = run(folder, Groups(world, world, world), device=torch.device("cpu"))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-5)


@SAME_PROCESS
def test_three_ranks_split_two_kv_heads(tmp_path):
    tiny.save_target(tmp_path, tokenizer=False, attention_bias=True, mlp_bias=True)
    run_on_ranks(3, check_logits, tmp_path, reference(tmp_path).logits[0])
