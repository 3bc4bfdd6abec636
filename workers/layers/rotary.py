"""RoPE's table of cosines and sines. Scaling for longer contexts comes from transformers."""

import torch
from torch import Tensor

from outrider.configs.models.model_config import ModelConfig


def rotary_table(config: ModelConfig, num_positions: int, device: torch.device) -> Tensor:
    """Cosines and sines: [num_positions, 2, rotary_dim / 2] float32."""
    frequencies, attention_factor = _frequencies(config)
    positions = torch.arange(num_positions, device=device)
    angles = positions[:, None] * frequencies.to(device, non_blocking=True)
    return torch.stack([angles.cos(), angles.sin()], dim=1) * attention_factor


def no_rotation_table(num_positions: int, device: torch.device) -> Tensor:
    """For attention without RoPE: one pair of dimensions, turned by an angle of 0."""
    return torch.tensor([[1.0], [0.0]], device=device).repeat(num_positions, 1, 1)


def _frequencies(config: ModelConfig) -> tuple[Tensor, float]:
    rope, size = config.rope, config.rotary_dim
    if rope["rope_type"] == "default":
        return 1 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size), 1.0
    if rope["rope_type"] == "proportional":  # the slowest pairs do not turn at all
        num_turning = int(rope.get("partial_rotary_factor", 1) * size // 2)
        frequencies = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size)
        return frequencies * (torch.arange(size // 2) < num_turning) / rope.get("factor", 1), 1.0
    # Imported late: it adds a second to a rank's start, and only scaled RoPE needs it.
    from transformers import ROPE_INIT_FUNCTIONS, PreTrainedConfig

    # A config of one attention head, all of which is rotated.
    stand_in = PreTrainedConfig()
    stand_in.update({"head_dim": size, "hidden_size": size, "num_attention_heads": 1})
    stand_in.max_position_embeddings = config.max_position_embeddings
    stand_in.rope_parameters = rope | {"partial_rotary_factor": 1.0}
    frequencies, attention_factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](stand_in)
    # transformers ignores `attn_factor`. As in SGLang and vLLM, it multiplies YaRN's own factor.
    if rope["rope_type"] == "yarn" and rope.get("attention_factor") is None:
        attention_factor *= rope.get("attn_factor") or 1
    return frequencies, attention_factor
