"""DFlash and DSpark as differentiable modules, with SpecForge's names for their tensors.

They borrow the target's embedding and LM head, which stay frozen. One pass runs a block from many
positions of each text. A block sees the context before its root, and itself.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from outrider.configs.models.model_config import ModelConfig
from outrider.configs.speculative.block_config import BlockConfig, MarkovConfig
from outrider.configs.speculative.trainable import plain_layers
from outrider.configs.training import TrainingSettings
from outrider.kernels.gemm.matrix import dequantize
from outrider.workers.layers.rotary import rotary_table
from outrider.workers.training import drafter
from outrider.workers.training.data import pick
from outrider.workers.training.drafter import Guesses, TrainableDrafter, repeat_kv, rotate
from outrider.workers.training.target import FrozenTarget, TrainBatch

_STRIDE = 4  # between the roots in training. Neighbouring blocks predict nearly the same tokens
_NUM_AUX_LAYERS = 5
_MARKOV_STD = 0.5
_KEY_ALIGNMENT = 16  # of a mask's rows, for the memory-efficient attention kernel


def block_aux_layers(num_layers: int) -> tuple[int, ...]:
    """Evenly from the second layer's output to the third last's, as the published drafters read."""
    first, last = min(2, num_layers), max(num_layers - 2, 0)
    steps = range(_NUM_AUX_LAYERS)
    spread = {round(first + n * (last - first) / (_NUM_AUX_LAYERS - 1)) for n in steps}
    return tuple(sorted(max(layer, 1) for layer in spread))


def block_config(
    target: ModelConfig, settings: TrainingSettings, frozen: FrozenTarget
) -> BlockConfig:
    """A new block drafter's config."""
    # The last token is rare or unused. But an unused one may be all zeros, and ask nothing.
    norms = frozen.unsharded.embed_tokens.weight.float().norm(dim=1)
    is_dspark = settings.algorithm == "DSPARK"
    return BlockConfig(
        model=plain_layers(target, settings.draft_layers),
        aux_layers=frozen.aux_layers,
        block_size=settings.block_length,
        mask_token_id=int((norms >= norms.median() / 4).nonzero()[-1]),
        draft_vocab_size=target.vocab_size,
        is_shifted=is_dspark,
        is_causal=(False,) * settings.draft_layers,
        markov=MarkovConfig(settings.markov_width, "vanilla") if is_dspark else None,
    )


def _principal_components(rows: Tensor, count: int) -> Tensor:
    """[num_rows, size] -> [num_rows, at most `count`], each with a variance of 1."""
    centered = rows.float() - rows.mean(0, dtype=torch.float32)
    axes = torch.linalg.eigh(centered.T @ centered).eigenvectors[:, -count:]
    components = centered @ axes.where(axes.sum(0) > 0, -axes)  # the same signs on every rank
    return components / components.std(0).clamp(min=1e-8)


class _Layer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, size, eps = config, config.hidden_size, config.rms_norm_eps
        self.self_attn = drafter.attention_projections(config, size)
        self.self_attn.update({f"{n}_norm": nn.RMSNorm(config.head_dim, eps) for n in "qk"})
        self.mlp = drafter.TrainableMLP(config)
        self.input_layernorm = nn.RMSNorm(size, eps)
        self.post_attention_layernorm = nn.RMSNorm(size, eps)

    def forward(
        self,
        x: Tensor,  # [batch, num_slots, hidden_size]
        context: Tensor,  # [batch, length, hidden_size]
        angles: Tensor,  # of the context, and then of the slots
        mask: Tensor,
    ) -> Tensor:
        own, normed = self.self_attn, self.input_layernorm(x)
        both = torch.cat([context, normed], dim=1)
        queries, keys, values = (
            own[f"{name}_proj"](inputs).unflatten(-1, (-1, self.config.head_dim))
            for name, inputs in zip("qkv", (normed, both, both), strict=True)
        )
        queries = rotate(own["q_norm"](queries.float()), angles[:, -x.shape[1] :]).transpose(1, 2)
        keys = rotate(own["k_norm"](keys.float()), angles)
        with sdpa_kernel(drafter.ATTENTION_BACKENDS):
            kv = (repeat_kv(keys, self.config), repeat_kv(values, self.config))
            attended = F.scaled_dot_product_attention(queries, *kv, mask)
        x = x + own["o_proj"](attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.post_attention_layernorm(x))


class TrainableBlockDrafter(TrainableDrafter):
    def __init__(self, block: BlockConfig, frozen: FrozenTarget) -> None:
        super().__init__()
        self.config = config = block.model
        self._aux_layers, self._num_target_layers = block.aux_layers, len(frozen.target.layers)
        self._is_dspark, self._block_size = bool(block.markov), block.block_size
        self.num_steps, self._mask_token = block.num_guesses, block.mask_token_id
        size, eps = config.hidden_size, config.rms_norm_eps
        self.fc = nn.Linear(len(self._aux_layers) * size, size, bias=False)
        self.hidden_norm, self.norm = nn.RMSNorm(size, eps), nn.RMSNorm(size, eps)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.num_layers))
        self.feature_scale = nn.Buffer(torch.ones(self.fc.in_features))
        if block.markov:
            to_bias = nn.Linear(block.markov.rank, config.vocab_size, bias=False)
            table = nn.Embedding(config.vocab_size, block.markov.rank)
            self.markov_head = nn.ModuleDict({"markov_w1": table, "markov_w2": to_bias})
            nn.init.zeros_(to_bias.weight)

        embed_tokens, lm_head = frozen.unsharded
        self._mask_embedding = embed_tokens.weight[self._mask_token]
        # A server's weights are inference tensors, and autograd takes only an alias of those.
        self._lm_head = torch.from_dlpack(dequantize(lm_head.weight, lm_head.dtype))

    def start_from(self, frozen: FrozenTarget) -> None:
        self.norm.weight.copy_(frozen.target.norm.weight)
        if self._is_dspark:  # so that a rare token starts out like the tokens that it resembles
            table = self.markov_head["markov_w1"].get_parameter("weight")
            components = _principal_components(frozen.unsharded.embed_tokens.weight, table.shape[1])
            table[:, : components.shape[1]] = _MARKOV_STD * components

    def guess(self, batch: TrainBatch, choice: int | None) -> Guesses:
        if choice is not None:
            return self._guess_from(batch, choice % _STRIDE)
        # In turns, which keeps the mask as small as in training.
        turns = [self._guess_from(batch, first).logits for first in range(_STRIDE)]
        window, logits = batch.text.windows.shape[1], []
        for step, parts in enumerate(zip(*turns, strict=True)):
            size = (len(parts[0]), max(window - step - 1, 0), parts[0].shape[2])
            logits.append(parts[0].new_empty(size))
            for first, part in enumerate(parts):
                logits[-1][:, first::_STRIDE] = part
        return Guesses(logits)

    def hidden_matrices(self) -> list[nn.Parameter]:
        return [p for p in (*self.layers.parameters(), *self.fc.parameters()) if p.ndim == 2]

    def token_tables(self) -> list[nn.Parameter]:
        return [*self.markov_head.parameters()] if self._is_dspark else []

    def tensors(self) -> dict[str, Tensor]:
        tensors = dict(self.state_dict())
        tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("feature_scale")
        return tensors

    def checkpoint(self, vocabulary: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = self.tensors()
        own: dict[str, Any] = {
            "mask_token_id": self._mask_token,
            "target_layer_ids": [layer - 1 for layer in self._aux_layers],
        }
        if self._is_dspark:
            own |= {"projector_type": "dspark", "markov_head_type": "vanilla"}
            own |= {"markov_rank": tensors["markov_head.markov_w1.weight"].shape[1]}
            own |= {"enable_confidence_head": False}
        config = {
            "architectures": ["DSparkDraftModel" if self._is_dspark else "DFlashDraftModel"],
            "model_type": "qwen3",
            **drafter.layer_fields(self.config),
            "block_size": self._block_size,
            "num_target_layers": self._num_target_layers,
            "dflash_config": own,
        }
        return config, {name: x.to("cpu", torch.bfloat16) for name, x in tensors.items()}

    def _guess_from(self, batch: TrainBatch, first: int) -> Guesses:
        text, size = batch.text, self._block_size
        hidden = self._run_blocks(batch, first).unflatten(1, (-1, size))[:, :, -self.num_steps :]
        guesses = Guesses([], first, _STRIDE)
        for step, slots in enumerate(hidden.unbind(2)):
            # The Markov head is given the true token before the one to predict.
            before = pick(text.tokens, text.windows[:, guesses.predicted(step)])
            logits = F.linear(slots[:, : before.shape[1]], self._lm_head)
            if self._is_dspark:
                logits = logits + self.markov_head["markov_w2"](
                    self.markov_head["markov_w1"](before)
                )
            guesses.logits.append(logits)
        return guesses

    def _run_blocks(self, batch: TrainBatch, first: int) -> Tensor:
        """[batch, num_blocks * block_size, hidden_size]"""
        text, size, device = batch.text, self._block_size, batch.features.device
        lasts = text.window_positions[:, first::_STRIDE]  # of each block's context
        roots = pick(batch.embeddings.roll(-1, 0), text.windows[:, first::_STRIDE])[:, :, None]
        masks = self._mask_embedding.expand(*lasts.shape, size - 1, -1)
        x = torch.cat([roots, masks], dim=2).flatten(1, 2).float()
        context = self.hidden_norm(self.fc(batch.features * self.feature_scale).float())
        # Padded with keys that no query sees.
        length = text.contexts.shape[1] + -x.shape[1] % _KEY_ALIGNMENT
        context = pick(context, F.pad(text.contexts, (0, length - text.contexts.shape[1])))

        earlier, slots = (
            torch.arange(length, device=device),
            torch.arange(x.shape[1], device=device),
        )
        ends = lasts.repeat_interleave(size, dim=1)
        positions = torch.cat([earlier.expand(len(x), -1), ends + 1 + slots % size], dim=1)
        angles = pick(rotary_table(self.config, length + size + 1, device), positions)
        same_block = (slots[:, None] // size == slots // size).expand(len(x), -1, -1)
        visible = torch.cat([earlier <= ends[..., None], same_block], dim=2)
        is_half = torch.is_autocast_enabled(device.type)
        mask = drafter.additive_mask(visible, torch.bfloat16 if is_half else torch.float32)
        for layer in self.layers:
            x = layer(x, context, angles, mask)
        return self.norm(x)
