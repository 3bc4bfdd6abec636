"""The EAGLE-3 draft head as a differentiable module, with SpecForge's names for its tensors."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from outrider.configs.speculative.draft_config import Eagle3Config
from outrider.workers.layers.rotary import rotary_table
from outrider.workers.training import drafter
from outrider.workers.training.data import TextBatch, pick
from outrider.workers.training.drafter import Guesses, TrainableDrafter, repeat_kv, rotate
from outrider.workers.training.target import FrozenTarget, TrainBatch

NUM_DRAFT_STEPS = 5


class TrainableHead(TrainableDrafter):
    def __init__(self, config: Eagle3Config) -> None:
        super().__init__()
        self.config = layer = config.model
        hidden_size, self._aux_layers = layer.hidden_size, config.aux_layers
        self.num_steps = NUM_DRAFT_STEPS
        self.attention = drafter.attention_projections(layer, 2 * hidden_size)
        self.mlp = drafter.TrainableMLP(layer)
        names = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        self.norms = nn.ModuleDict({n: nn.RMSNorm(hidden_size, layer.rms_norm_eps) for n in names})
        self.fc = nn.Linear(len(config.aux_layers) * hidden_size, hidden_size, bias=False)
        self.norm = nn.RMSNorm(hidden_size, layer.rms_norm_eps)
        self.lm_head = nn.Linear(hidden_size, config.draft_vocab_size, bias=False)
        self.feature_scale = nn.Buffer(torch.ones(self.fc.in_features))

    def start_from(self, frozen: FrozenTarget) -> None:
        # The target's LM head already knows which tokens are alike.
        self.lm_head.weight.copy_(frozen.unsharded.lm_head.rows(frozen.vocabulary))
        self.norm.weight.copy_(frozen.target.norm.weight)

    def guess(self, batch: TrainBatch, choice: int | None) -> Guesses:
        return Guesses(list(self(batch.features, batch.embeddings, batch.text, self.num_steps)))

    def forward(
        self,
        features: Tensor,  # [num_tokens, num_aux_layers * hidden_size]
        embeddings: Tensor,  # [num_tokens, hidden_size]
        text: TextBatch,
        num_steps: int,
    ) -> Iterator[Tensor]:
        """Yields each draft step's logits, drafting from every position of the windows at once.

        Position i of step j holds the token at i + j + 1, and gives logits for the one after it:
        [batch, window - j - 1, draft_vocab_size]. It sees step 0 up to i, and its own position in
        the steps since, as it will when serving. A prompt gives only step 0's keys and values.
        """
        cos_sin = rotary_table(self.config, text.contexts.shape[1] + num_steps, features.device)
        embeddings = self.norms["input_layernorm"](embeddings.float())
        hidden = self.fc(features * self.feature_scale).float()
        x = torch.cat([embeddings.roll(-1, 0), self.norms["hidden_norm"](hidden)], dim=-1)
        first = self._keys_and_values(x, pick(cos_sin, text.positions))
        kv = [[repeat_kv(pick(part, text.contexts), self.config)] for part in first]
        mask = _mask(text, num_steps, first[0].dtype)
        x, hidden, embeddings = (pick(each, text.windows) for each in (x, hidden, embeddings))

        for step in range(num_steps):
            angles = pick(cos_sin, text.window_positions + step)
            if step:
                x = torch.cat(
                    [embeddings.roll(-step - 1, 1), self.norms["hidden_norm"](hidden)], -1
                )
                for parts, part in zip(kv, self._keys_and_values(x, angles), strict=True):
                    parts.append(repeat_kv(part, self.config))
            queries = self._split_heads(self.attention["q_proj"](x))
            queries = rotate(queries, angles).transpose(1, 2)
            keys, values = (torch.cat(parts, dim=2) for parts in kv)
            with sdpa_kernel(drafter.ATTENTION_BACKENDS):
                attended = F.scaled_dot_product_attention(
                    queries, keys, values, mask[..., : keys.shape[2]]
                )
            hidden = hidden + self.attention["o_proj"](attended.transpose(1, 2).flatten(2))
            hidden = hidden + self.mlp(self.norms["post_attention_layernorm"](hidden))
            yield self.lm_head(self.norm(hidden[:, : -step - 1]))

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [*self.attention.parameters(), *self.mlp.parameters(), *self.fc.parameters()]

    def checkpoint(self, vocabulary: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {name: x.to("cpu", torch.bfloat16) for name, x in self.tensors().items()}
        tensors |= vocabulary_maps(vocabulary, self.config.vocab_size)
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            **drafter.layer_fields(self.config),
            "draft_vocab_size": len(vocabulary),
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [n - 1 for n in self._aux_layers]},
        }
        return config, tensors

    def tensors(self) -> dict[str, Tensor]:
        return {
            "fc.weight": self.fc.weight.detach() * self.feature_scale,
            **self.attention.state_dict(prefix="midlayer.self_attn."),
            **self.mlp.state_dict(prefix="midlayer.mlp."),
            **self.norms.state_dict(prefix="midlayer."),
            **self.norm.state_dict(prefix="norm."),
            **self.lm_head.state_dict(prefix="lm_head."),
        }

    def _keys_and_values(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (self._split_heads(self.attention[name](x)) for name in ("k_proj", "v_proj"))
        return rotate(keys, angles), values

    def _split_heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.config.head_dim))


def vocabulary_maps(vocabulary: Tensor, target_size: int) -> dict[str, Tensor]:
    """How a checkpoint stores `vocabulary`, the target's id for each draft token."""
    offsets = vocabulary - torch.arange(len(vocabulary))
    return {"d2t": offsets, "t2d": torch.isin(torch.arange(target_size), vocabulary)}


def _mask(text: TextBatch, num_steps: int, dtype: torch.dtype) -> Tensor:
    """The additive attention mask: [batch, 1, window, length + (num_steps - 1) * window]."""
    (size, window), device = text.windows.shape, text.windows.device
    causal = torch.arange(text.contexts.shape[1], device=device) <= text.window_positions[..., None]
    own = torch.eye(window, dtype=torch.bool, device=device).expand(size, -1, -1)
    return drafter.additive_mask(torch.cat([causal, *[own] * (num_steps - 1)], dim=2), dtype)
