"""The EAGLE-3 head as a differentiable module, with SpecForge's names for its tensors."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...configs.draft import Eagle3Config
from ..models.rotary import rotary_table

# Not cuDNN's, which builds a new plan for every length.
_ATTENTION_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def shift(x: Tensor, count: int) -> Tensor:
    """Position t takes what was at t + count. The end is filled with zeros."""
    return torch.cat([x[:, count:], torch.zeros_like(x[:, :count])], dim=1)


class TrainableHead(nn.Module):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config = layer = config.layer
        width, inner = layer.hidden_size, layer.intermediate_size
        query_width, key_width = (n * layer.head_dim for n in (layer.num_heads, layer.num_kv_heads))

        def linears(**sizes: tuple[int, int]) -> nn.ModuleDict:
            return nn.ModuleDict(
                {name: nn.Linear(*size, bias=False) for name, size in sizes.items()}
            )

        self.attention = linears(
            q_proj=(2 * width, query_width),
            k_proj=(2 * width, key_width),
            v_proj=(2 * width, key_width),
            o_proj=(query_width, width),
        )
        self.mlp = linears(
            gate_proj=(width, inner), up_proj=(width, inner), down_proj=(inner, width)
        )
        names = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        self.norms = nn.ModuleDict({name: nn.RMSNorm(width, layer.norm_eps) for name in names})
        self.fc = nn.Linear(len(config.taps) * width, width, bias=False)
        self.norm = nn.RMSNorm(width, layer.norm_eps)
        self.lm_head = nn.Linear(width, config.draft_vocab_size, bias=False)
        # The channels of a residual stream differ in size by orders of magnitude.
        self.feature_scale = nn.Buffer(torch.ones(self.fc.in_features))

    def forward(self, features: Tensor, embeddings: Tensor, num_steps: int) -> Iterator[Tensor]:
        """Drafts `num_steps` tokens from every position at once, as it will when serving.

        Position t of step j holds the token at t + j + 1, and gives logits for the one after it.
        It sees step 0 up to t, and its own position in the steps since.
        """
        length, device = features.shape[1], features.device
        cos_sin = rotary_table(self.config, length + num_steps, device)
        diagonal = torch.eye(length, dtype=torch.bool, device=device)
        causal = torch.ones_like(diagonal).tril()
        embeddings = self.norms["input_layernorm"](embeddings.float())
        hidden = self.fc(features * self.feature_scale).float()
        keys: list[Tensor] = []
        values: list[Tensor] = []
        for step in range(num_steps):
            x = torch.cat([shift(embeddings, step + 1), self.norms["hidden_norm"](hidden)], dim=-1)
            query, key, value = (self._heads(self.attention[f"{n}_proj"](x)) for n in "qkv")
            keys.append(self._spread(_rotate(key, cos_sin[step : step + length])))
            values.append(self._spread(value))
            with sdpa_kernel(_ATTENTION_BACKENDS):
                attended = F.scaled_dot_product_attention(
                    _rotate(query, cos_sin[step : step + length]),
                    torch.cat(keys, dim=2),
                    torch.cat(values, dim=2),
                    attn_mask=torch.cat([causal, *[diagonal] * step], dim=1),
                )
            hidden = hidden + self.attention["o_proj"](attended.transpose(1, 2).flatten(2))
            x = self.norms["post_attention_layernorm"](hidden)
            gated = F.silu(self.mlp["gate_proj"](x)) * self.mlp["up_proj"](x)
            hidden = hidden + self.mlp["down_proj"](gated)
            yield self.lm_head(self.norm(hidden))

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [*self.attention.parameters(), *self.mlp.parameters(), *self.fc.parameters()]

    def tensors(self) -> dict[str, Tensor]:
        """As a checkpoint holds them."""
        return {
            "fc.weight": self.fc.weight.detach() * self.feature_scale,
            **self.attention.state_dict(prefix="midlayer.self_attn."),
            **self.mlp.state_dict(prefix="midlayer.mlp."),
            **self.norms.state_dict(prefix="midlayer."),
            **self.norm.state_dict(prefix="norm."),
            **self.lm_head.state_dict(prefix="lm_head."),
        }

    def _heads(self, x: Tensor) -> Tensor:
        """[batch, length, heads * head_dim] -> [batch, heads, length, head_dim]"""
        return x.unflatten(-1, (-1, self.config.head_dim)).transpose(1, 2)

    def _spread(self, x: Tensor) -> Tensor:
        """A copy of each KV head for every query head that reads it."""
        group = self.config.num_heads // self.config.num_kv_heads
        return x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def _rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    (cos, sin), (low, high) = cos_sin.to(x.dtype).unbind(1), x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)
