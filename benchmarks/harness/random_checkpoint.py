"""Writes random weights in the published layout of Qwen3-MoE, or of gpt-oss in MXFP4.

Each engine fills dummy weights in its own way, which decides how many experts a step reads. With
these, the embedding dominates the residual stream, so each token picks its experts at random.
"""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

INDEX = "model.safetensors.index.json"  # written last, so it shows that the rest is whole
_OUTPUT_GAIN = 0.02  # of the projections into the residual stream
_FP4_RMS = 2.93  # of its 16 values
_NUM_WRITERS = 8

Tensors = dict[str, Tensor]


def save_random_checkpoint(folder: Path) -> None:
    """For the folder's config.json. All layers have the same weights, but for their routers."""
    config = json.loads((folder / "config.json").read_text())
    hidden, vocab = config["hidden_size"], config["vocab_size"]
    if config["model_type"] == "gpt_oss":
        layer, router, num_experts = _gpt_oss_layer(config), "router", config["num_local_experts"]
    else:
        layer, router, num_experts = _qwen3_layer(config), "gate", config["num_experts"]
    ends = {
        "model.embed_tokens.weight": _matrix(vocab, hidden, gain=hidden**0.5),
        "model.norm.weight": _filled(1, hidden),
        "lm_head.weight": _matrix(vocab, hidden),
    }
    shards = [ends]
    for number in range(config["num_hidden_layers"]):
        own = layer | {f"mlp.{router}.weight": _matrix(num_experts, hidden)}
        shards.append({f"model.layers.{number}.{name}": each for name, each in own.items()})
    files = {f"model-{n:05}-of-{len(shards):05}.safetensors": s for n, s in enumerate(shards, 1)}
    with ThreadPoolExecutor(_NUM_WRITERS) as pool:
        list(pool.map(lambda f: save_file(files[f], folder / f, {"format": "pt"}), files))
    weight_map = {name: file for file, shard in files.items() for name in shard}
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _qwen3_layer(config: dict[str, Any]) -> Tensors:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    layer = _attention_and_norms(config)
    layer |= {f"self_attn.{x}_norm.weight": _filled(1, config["head_dim"]) for x in "qk"}
    for expert in range(config["num_experts"]):
        layer |= {
            f"mlp.experts.{expert}.gate_proj.weight": _matrix(width, hidden),
            f"mlp.experts.{expert}.up_proj.weight": _matrix(width, hidden),
            f"mlp.experts.{expert}.down_proj.weight": _matrix(hidden, width, _OUTPUT_GAIN),
        }
    return layer


def _gpt_oss_layer(config: dict[str, Any]) -> Tensors:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    layer, num_experts = _attention_and_norms(config), config["num_local_experts"]
    for name in (f"self_attn.{x}_proj" for x in "qkvo"):
        layer[f"{name}.bias"] = _filled(0, len(layer[f"{name}.weight"]))
    layer["self_attn.sinks"] = _filled(0, config["num_attention_heads"])
    layer["mlp.router.bias"] = _filled(0, num_experts)
    projections = {"gate_up": (2 * width, hidden, 1.0), "down": (hidden, width, _OUTPUT_GAIN)}
    for name, (outputs, inputs, gain) in projections.items():
        groups, prefix = (num_experts, outputs, inputs // 32), f"mlp.experts.{name}_proj"
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, device=_device())
        exponent = round(math.log2(gain / inputs**0.5 / _FP4_RMS))
        layer[f"{prefix}_blocks"] = blocks.cpu()
        layer[f"{prefix}_scales"] = torch.full(groups, 127 + exponent, dtype=torch.uint8)
        layer[f"{prefix}_bias"] = _filled(0, num_experts, outputs)
    return layer


def _attention_and_norms(config: dict[str, Any]) -> Tensors:
    hidden, head = config["hidden_size"], config["head_dim"]
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    return {
        "input_layernorm.weight": _filled(1, hidden),
        "post_attention_layernorm.weight": _filled(1, hidden),
        "self_attn.q_proj.weight": _matrix(queries, hidden),
        "self_attn.k_proj.weight": _matrix(keys, hidden),
        "self_attn.v_proj.weight": _matrix(keys, hidden),
        "self_attn.o_proj.weight": _matrix(hidden, queries, _OUTPUT_GAIN),
    }


def _matrix(outputs: int, inputs: int, gain: float = 1.0) -> Tensor:
    """It multiplies its input's RMS by `gain`."""
    empty = torch.empty(outputs, inputs, dtype=torch.bfloat16, device=_device())
    return empty.normal_(std=gain / inputs**0.5).cpu()


def _filled(value: float, *size: int) -> Tensor:
    return torch.full(size, value, dtype=torch.bfloat16)


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"
