"""Bailing-MoE V2. transformers lacks it, so the reference here is in plain torch."""

import json
import re

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from outrider.workers.distributed.groups import Group, Groups
from tests.support import mtp, tiny
from tests.support.engines import GREEDY, SEEDED, make_engine, output_ids, verify_steps
from tests.workers.models.forward import TOKENS, run
from tests.workers.ranks import SAME_PROCESS, run_on_ranks

CONFIG = {
    "architectures": ["BailingMoeV2ForCausalLM"],
    "model_type": "bailing_moe",
    "vocab_size": 260,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "use_qkv_bias": True,
    "rope_theta": 10000,
    "partial_rotary_factor": 0.5,
    "max_position_embeddings": 512,
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "num_shared_experts": 1,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "score_function": "sigmoid",
    "rms_norm_eps": 1e-5,
    "eos_token_id": tiny.EOS,
}
RENAMES = {
    "model.embed_tokens": "model.word_embeddings",
    "self_attn.o_proj": "attention.dense",
    "self_attn.q_norm": "attention.query_layernorm",
    "self_attn.k_norm": "attention.key_layernorm",
    "e_score_correction_bias": "expert_bias",
    "shared_head.norm": "final_layernorm",
}


def save_as_bailing(glm, folder, **fields):
    source, tensors = load_file(glm / "model.safetensors"), {}
    for name, tensor in source.items():
        if ".q_proj." in name:
            tensor = torch.cat([source[name.replace(".q_", f".{part}_")] for part in "qkv"])
            name = name.replace("self_attn.q_proj", "attention.query_key_value")
        if not re.search(r"\.[kv]_proj\.|shared_head\.head|\d\.embed_tokens", name):
            tensors[re.sub("|".join(RENAMES), lambda found: RENAMES[found[0]], name)] = tensor
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG | fields))
    return folder


def reference_logits(folder):
    tensors = load_file(folder / "model.safetensors")
    angles = torch.arange(len(TOKENS))[:, None] * 10000 ** -(torch.arange(4) / 4)

    def linear(x, name):
        return F.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], 1e-5)

    def mlp(x, name):
        inner = F.silu(linear(x, f"{name}.gate_proj")) * linear(x, f"{name}.up_proj")
        return linear(inner, f"{name}.down_proj")

    def rotate(heads):
        turned = torch.complex(heads[..., :4], heads[..., 4:8]) * (1j * angles).exp()
        return torch.cat([turned.real, turned.imag, heads[..., 8:]], dim=2)

    def attention(x, name):
        heads = linear(x, f"{name}.query_key_value").view(len(x), 10, 16).transpose(0, 1)
        q, k, v = heads.split([6, 2, 2])
        q, k = rotate(norm(q, f"{name}.query_layernorm")), rotate(norm(k, f"{name}.key_layernorm"))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return linear(out.transpose(0, 1).flatten(1), f"{name}.dense")

    def moe(x, name):
        scores = linear(x, f"{name}.gate").sigmoid()
        groups = (scores + tensors[f"{name}.gate.expert_bias"]).view(len(x), 4, 3)
        ranks = groups.topk(2).values.sum(2).argsort(descending=True).argsort()
        chosen = groups.masked_fill(ranks[..., None] >= 2, -torch.inf).flatten(1).topk(3).indices
        weights = 2.5 * F.normalize(scores * F.one_hot(chosen, 12).sum(1), p=1)
        routed = (weights[:, n, None] * mlp(x, f"{name}.experts.{n}") for n in range(12))
        return sum(routed, mlp(x, f"{name}.shared_experts"))

    x = tensors["model.word_embeddings.weight"][TOKENS]
    for index, name in enumerate(f"model.layers.{index}" for index in range(4)):
        x = x + attention(norm(x, f"{name}.input_layernorm"), f"{name}.attention")
        x = x + (moe if index else mlp)(norm(x, f"{name}.post_attention_layernorm"), f"{name}.mlp")
    return linear(norm(x, "model.norm"), "lm_head")


def check_logits(rank, folder, expected):
    world = Group(dist.group.WORLD)
    for groups in (Groups(), Groups(world, world, world)):
        (logits,) = run(folder, groups, device=torch.device("cpu"))
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-5)


@SAME_PROCESS
def test_logits_equal_the_reference_whole_and_sharded(families, tmp_path):
    folder = save_as_bailing(families["Glm4Moe"], tmp_path)
    run_on_ranks(2, check_logits, folder, reference_logits(folder))


@pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "sampled"])
def test_its_mtp_layer_drafts_as_glms_does(families, tmp_path, params):
    glm = mtp.save_with_layer(tmp_path / "glm", families["Glm4Moe"])
    folder = save_as_bailing(glm, tmp_path, num_nextn_predict_layers=1)
    ours, glms, plain = (
        make_engine(model, speculative_algorithm=algorithm).generate(
            input_ids=tiny.prompts(5, 70), sampling_params=params
        )
        for model, algorithm in ((folder, "NEXTN"), (glm, "NEXTN"), (folder, "NONE"))
    )
    assert output_ids(ours) == output_ids(plain)
    assert verify_steps(ours) == verify_steps(glms) < verify_steps(plain)
