"""Tiny random checkpoints."""

import json
import shutil
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from outrider.cluster import Engine
from outrider.configs.models.model_config import read_model_config
from outrider.configs.speculative.trainable import head_config
from outrider.configs.training import TrainingSettings
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.messages import TrainingSample
from outrider.workers.training.eagle3 import TrainableHead
from outrider.workers.training.export import drafter_files
from outrider.workers.training.trainer import Trainer
from tests.support.engines import config_of

EOS = 256
THINK, END_THINK = 257, 258  # after `with_thinking_tags`
CHAT_TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0}
_SHARED_EXPERTS = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
    "n_group": 4,
    "topk_group": 2,
}
_LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "head_dim": 8,
    "rope_parameters": _YARN
    | {"original_max_position_embeddings": 64, "mscale": 1.0, "mscale_all_dim": 0.7},
}
_GEMMA_4 = {
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "global_head_dim": 32,
    "final_logit_softcapping": 9.0,
    "tie_word_embeddings": False,
    "pad_token_id": None,
}
# What each family's config needs besides the sizes, with all its features in use.
FAMILIES = {
    "Qwen3Moe": {
        "num_experts": 7,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "norm_topk_prob": True,
        "mlp_only_layers": [1],
    },
    "Glm4Moe": _SHARED_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    "DeepseekV2": _SHARED_EXPERTS | _LATENT | {"topk_method": "group_limited_greedy"},
    "DeepseekV3": _SHARED_EXPERTS | _LATENT,
    "Glm4MoeLite": _SHARED_EXPERTS
    | _LATENT
    | {"mlp_layer_types": ["dense", "sparse", "dense", "sparse"], "pad_token_id": None},
    "MiniMaxM2": {
        "num_local_experts": 7,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        "partial_rotary_factor": 0.5,
    },
    "Apertus": {"attention_bias": True},
    "Gemma3": {
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "query_pre_attn_scalar": 24,
        "tie_word_embeddings": False,
    },
    "Gemma4": _GEMMA_4
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *_GEMMA_4["layer_types"]],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": 260,
    },
    "Gemma4Moe": _GEMMA_4
    | {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 7,
        "top_k_experts": 2,
        "moe_intermediate_size": 32,
    },
    "GptOss": {
        "sliding_window": 8,
        "num_local_experts": 7,
        "num_experts_per_tok": 2,
        "intermediate_size": 32,
        # Low, so that it matters. Older versions of transformers have 7 as a constant.
        "swiglu_limit": 2.0 if hasattr(transformers.GptOssConfig(), "swiglu_alpha") else 7.0,
        "rope_parameters": _YARN | {"original_max_position_embeddings": 64, "truncate": False},
    },
}
_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
_GATED_SHARED_EXPERT = {
    "num_experts": 7,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
# Likewise for the families with recurrent layers, which cannot draft for themselves.
HYBRIDS = {
    "Qwen3_5": _DELTA_NET,
    "Qwen3_5Moe": _DELTA_NET | _GATED_SHARED_EXPERT | {"shared_expert_intermediate_size": 32},
    "Qwen3Next": _DELTA_NET | _GATED_SHARED_EXPERT | {"mlp_only_layers": [2]},
    "NemotronH": {
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "ME*M-",
        "mamba_num_heads": 6,
        "mamba_head_dim": 16,
        "n_groups": 2,
        "ssm_state_size": 24,
        "n_routed_experts": 7,
        "moe_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 48,
        "moe_latent_size": 32,
        "routed_scaling_factor": 2.5,
        "chunk_size": 16,
    },
}


def save_tokenizer(folder):
    """One token a byte, so that random output is full of split and broken characters."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)


def save_target(folder, family="Llama", tokenizer=True, shard_size="1GB", **overrides):
    sizes = {
        "vocab_size": 260,
        "hidden_size": 48,
        "intermediate_size": 80,
        "num_hidden_layers": 4,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "bos_token_id": None,
        "eos_token_id": EOS if tokenizer else None,
    }
    torch.manual_seed(0)
    model_class = getattr(transformers, f"{family}ForCausalLM".replace("Gemma4Moe", "Gemma4"))
    own = (FAMILIES | HYBRIDS).get(family, {})
    model = model_class(model_class.config_class(**sizes | own | overrides))
    randomize(model)
    model.save_pretrained(folder, max_shard_size=shard_size)
    if tokenizer:
        save_tokenizer(folder)
    return folder


def randomize(model):
    # The last token decides most of the next and the context the rest, so that a head learns
    # quickly to be often right, yet a fault in attention changes the output.
    for name, parameter in model.named_parameters():
        is_output = any(word in name for word in ("o_proj", "out_proj", "down_proj"))
        scale = 1 if "embed" in name else 0.03 if is_output else 0.2
        is_zero_centered = hasattr(model.config, "linear_key_head_dim") and not parameter.any()
        parameter.data.normal_(1 if "norm" in name and not is_zero_centered else 0, scale)
        if name.endswith("A_log"):  # from heads that forget at once to ones that outlast a test
            parameter.data += torch.linspace(-5, 1, len(parameter))
        if name.endswith("sinks"):  # as large as the scores that they compete with
            parameter.data *= 10
        if "lm_head" in name:
            parameter.data *= 2
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.2)
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.7, 1.3)


def save_trained_head(folder, target):
    """About 2 tokens a step at (4,3,10). Every test process pays for it, so it trains briefly."""
    engine = Engine(model_path=str(target), device="cpu", dtype="float32")
    starts = prompts(*[3] * 192)
    params = [
        {"max_new_tokens": 29, "temperature": n % 2, "sampling_seed": n, "ignore_eos": True}
        for n in range(len(starts))
    ]
    answers = engine.generate(input_ids=starts, sampling_params=params)
    conversations = [
        TrainingSample(s + a["output_ids"], 3) for s, a in zip(starts, answers, strict=True)
    ]
    uses = torch.tensor([c.tokens for c in conversations]).flatten().bincount(minlength=260)
    vocabulary = sorted(uses.argsort(descending=True, stable=True)[:240].tolist())
    settings = TrainingSettings(output=str(folder))
    with mock.patch("outrider.workers.training.eagle3.NUM_DRAFT_STEPS", 3):
        trainer = Trainer.of_new_drafter(config_of(engine), Groups(), Group(), settings, vocabulary)
    batches = [conversations[n::12] for n in range(12)] * 5
    trainer.initialize(batches[0])
    trainer.train_steps([(x, 2e-2 * (1 - n / len(batches))) for n, x in enumerate(batches)])
    return save_files(folder, trainer.export())


def save_files(folder, files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def edited_copy(source, folder, tensors=None, **fields):
    """A checkpoint with other config fields or tensors. A tensor given as None is left out."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | fields))
    edited = load_file(source / "model.safetensors") | (tensors or {})
    save_file(
        {name: x for name, x in edited.items() if x is not None}, folder / "model.safetensors"
    )
    return folder


def with_thinking_tags(source, folder):
    edited_copy(source, folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    return folder


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(EOS, (length,), generator=generator).tolist() for length in lengths]


def save_random_head(folder, target):
    config = head_config(read_model_config(target), draft_vocab_size=None)
    torch.manual_seed(0)
    vocabulary = torch.arange(config.draft_vocab_size)
    return save_files(folder, drafter_files(TrainableHead(config), vocabulary))


def tensor_names(folder, prefix):
    return [name for name in load_file(folder / "model.safetensors") if name.startswith(prefix)]
