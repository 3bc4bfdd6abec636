"""What the trainer needs of a drafter that it trains, and the parts that those drafters share."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import ModelConfig
from outrider.workers.training.target import FrozenTarget, TrainBatch
from outrider.workers.weights.source import Weights

# Not cuDNN's, which builds a new plan for every length.
ATTENTION_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Guesses(NamedTuple):
    """Drafts from every `stride`-th position of a batch's windows, from `first` on.

    A draft from position i has the token at i + 1 for its root. Its step j predicts what the target
    does at position i + j + 1, and is left out where that is past the window.
    """

    logits: list[Tensor]  # by step: [batch, positions, draft_vocab_size]
    first: int = 0
    stride: int = 1

    def predicted(self, step: int) -> slice:
        return slice(self.first + step + 1, None, self.stride)


class TrainableDrafter(nn.Module, ABC):
    # The channels of the aux hidden states differ in size by orders of magnitude.
    feature_scale: Tensor
    fc: nn.Linear  # which takes them, times that scale
    num_steps: int

    @abstractmethod
    def start_from(self, frozen: FrozenTarget) -> None:
        """Takes its first weights from the target, where that helps."""

    @abstractmethod
    def guess(self, batch: TrainBatch, choice: int | None) -> Guesses:
        """In training, it may draft from only some positions, which `choice` then picks."""

    @abstractmethod
    def hidden_matrices(self) -> list[nn.Parameter]:
        """The parameters that Muon trains."""

    def token_tables(self) -> list[nn.Parameter]:
        """The parameters that have a new row to learn for every token, and so learn faster."""
        return []

    @abstractmethod
    def tensors(self) -> dict[str, Tensor]:
        """The weights under a checkpoint's names, with `feature_scale` folded into `fc`."""

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        self.feature_scale.fill_(1)
        for name, own in (self.tensors() | {"fc.weight": self.fc.weight}).items():
            own.copy_(weights.read(name, tuple(own.shape), dtype=own.dtype))

    def require_unquantized(self, weights: Weights) -> None:
        """`load` would read quantized values without their scales."""
        for name in self.tensors():
            if weights.storage_of(name.removesuffix(".weight")) != "plain":
                raise ConfigError(
                    f"the drafter's {name} is quantized, so it cannot be trained: "
                    "use its unquantized checkpoint"
                )

    @abstractmethod
    def checkpoint(self, vocabulary: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Its config.json and its tensors. `vocabulary` is the target's id for each draft token."""


def layer_fields(layer: ModelConfig) -> dict[str, Any]:
    """Those layers as a config.json describes them."""
    return {
        "torch_dtype": "bfloat16",
        "num_hidden_layers": layer.num_layers,
        "hidden_size": layer.hidden_size,
        "intermediate_size": layer.intermediate_size,
        "hidden_act": "silu",
        "num_attention_heads": layer.num_heads,
        "num_key_value_heads": layer.num_kv_heads,
        "head_dim": layer.head_dim,
        "rms_norm_eps": layer.rms_norm_eps,
        "rope_theta": layer.rope["rope_theta"],
        "max_position_embeddings": layer.max_position_embeddings,
        "vocab_size": layer.vocab_size,
        "tie_word_embeddings": False,
    }


def attention_projections(layer: ModelConfig, input_size: int) -> nn.ModuleDict:
    q_size, kv_size = (n * layer.head_dim for n in (layer.num_heads, layer.num_kv_heads))
    return _linears(
        q_proj=(input_size, q_size),
        k_proj=(input_size, kv_size),
        v_proj=(input_size, kv_size),
        o_proj=(q_size, layer.hidden_size),
    )


class TrainableMLP(nn.ModuleDict):
    def __init__(self, layer: ModelConfig) -> None:
        sizes = (layer.hidden_size, layer.intermediate_size)
        super().__init__(dict(_linears(gate_proj=sizes, up_proj=sizes, down_proj=sizes[::-1])))

    def forward(self, x: Tensor) -> Tensor:
        return self["down_proj"](nn.functional.silu(self["gate_proj"](x)) * self["up_proj"](x))


def _linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes.items()})


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Applies RoPE. `x` is [..., heads, head_dim], and `angles` [..., 2, head_dim / 2]."""
    (cos, sin), (low, high) = angles.to(x.dtype).chunk(2, dim=-2), x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


def repeat_kv(x: Tensor, layer: ModelConfig) -> Tensor:
    """[batch, length, kv_heads, head_dim] -> [batch, heads, length, head_dim]"""
    group = layer.num_heads // layer.num_kv_heads
    return x.transpose(1, 2)[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """[batch, queries, keys] bool -> [batch, 1, queries, keys]"""
    return torch.full_like(visible, -torch.inf, dtype=dtype).masked_fill_(visible, 0)[:, None]
