"""Tiny block drafters in each trainer's format, and a plain torch reference for them."""

import json
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

HIDDEN, VOCAB, BLOCK, MASK, RANK, WINDOW = 48, 260, 5, 259, 8, 12
TAPS = (3, 1)  # the layers whose inputs are read, in the order of `fc`'s columns
LAYERS = {
    "model_type": "qwen3",
    "hidden_size": HIDDEN,
    "intermediate_size": 40,
    "vocab_size": VOCAB,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-6,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": WINDOW,
    "use_sliding_window": True,
    "rope_theta": 500.0,
}
DFLASH_2 = {
    "conv_kernel_size": 3,
    "conv_group_size": 16,
    "selector_rank": RANK,
    "selector_top_k": 6,
}
_OWN = {"mask_token_id": MASK, "target_layer_ids": [tap - 1 for tap in TAPS]}


def z_lab(name, **own):
    fields = {"architectures": [name], "block_size": BLOCK, "num_target_layers": 4}
    return LAYERS | fields | {"dflash_config": _OWN | own}


def deepspec(**own):
    """DeepSpec has only full layers."""
    fields = {"architectures": ["Qwen3DSparkModel"], "block_size": BLOCK, "num_anchors": 8}
    fields |= {"layer_types": ["full_attention"] * 2, "enable_confidence_head": False}
    return LAYERS | _OWN | fields | own


def speculators(kind, **own):
    fields = {"speculators_model_type": kind, "transformer_layer_config": LAYERS}
    fields |= {"aux_hidden_state_layer_ids": list(TAPS), "mask_token_id": MASK}
    return fields | {"block_size": BLOCK, "draft_vocab_size": VOCAB} | own


@dataclass
class Drafter:
    """A config, and what it should mean."""

    config: dict
    is_shifted: bool = False
    is_causal: tuple = (True, False)
    has_fixed_window: bool = False
    markov: str | None = None
    is_dflash_2: bool = False
    scales: tuple = (1, 1, None)  # of the embeddings and of the logits, and the logits' cap
    tensors: dict = field(default_factory=dict)

    def save(self, folder):
        torch.manual_seed(1)
        size = self.config.get("draft_vocab_size", VOCAB)
        shapes = {
            "fc.weight": (HIDDEN, 2 * HIDDEN),
            "hidden_norm.weight": HIDDEN,
            "norm.weight": HIDDEN,
        }
        layer = {f"{name}_layernorm.weight": HIDDEN for name in ("input", "post_attention")}
        layer |= {f"self_attn.{n}_proj.weight": (32, HIDDEN) for n in "kv"}
        layer |= {"self_attn.q_proj.weight": (64, HIDDEN), "self_attn.o_proj.weight": (HIDDEN, 64)}
        layer |= {f"self_attn.{n}_norm.weight": 16 for n in "qk"}
        layer |= {f"mlp.{n}_proj.weight": (40, HIDDEN) for n in ("gate", "up")}
        layer["mlp.down_proj.weight"] = (HIDDEN, 40)
        if self.is_dflash_2:
            for name in ("attention_conv", "mlp_conv"):
                layer[f"{name}.base_kernel"] = (2, 3, HIDDEN)
                layer[f"{name}.kernel_projection.weight"] = (2 * 3 * 3, HIDDEN)
            shapes["candidate_selector.hidden_projection.weight"] = (RANK, HIDDEN)
            for role in ("predecessor", "successor"):
                shapes[f"candidate_selector.{role}_codebook"] = (VOCAB, RANK)
        shapes |= {f"layers.{n}.{name}": shape for name, shape in layer.items() for n in range(2)}
        if self.markov:
            shapes["markov_head.markov_w1.weight"] = (VOCAB, RANK)
            shapes["markov_head.markov_w2.weight"] = (size, RANK)
            shapes["confidence_head.proj.weight"] = (1, HIDDEN + RANK)
        mixers = {
            "gated": ("gate", RANK, HIDDEN + RANK),
            "rnn": ("joint", 3 * RANK, HIDDEN + 2 * RANK),
        }
        if self.markov in mixers:
            name, *shape = mixers[self.markov]
            shapes |= {
                f"markov_head.{name}_proj.weight": shape,
                f"markov_head.{name}_proj.bias": shape[0],
            }
        for name, shape in shapes.items():
            scale = 0.7 if "markov_w" in name or "codebook" in name else 0.15
            self.tensors[name] = torch.randn(shape) * scale + ("norm" in name)
        if size < VOCAB:
            tokens = torch.randperm(VOCAB)[:size].sort().values
            self.tensors["d2t"] = tokens - torch.arange(size)
            self.tensors["lm_head.weight"] = torch.randn(size, HIDDEN) * 0.3
        save_file(self.tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    @property
    def tokens(self):
        """The target's id for each of the draft's."""
        offsets = self.tensors.get("d2t", torch.zeros(VOCAB, dtype=torch.int64))
        return offsets + torch.arange(len(offsets))

    def hidden(self, target, text):
        """Of the slots that predict, in the block whose root ends `text`."""
        context = self._norm(self._linear(features(target, text), "fc"), "hidden_norm")
        x = target.model.embed_tokens.weight[[text[-1], *[MASK] * (BLOCK - 1)]] * self.scales[0]
        for name in ("layers.0", "layers.1"):
            normed = self._norm(x, f"{name}.input_layernorm")
            attended = self._attend(
                name, context, self._convolve(normed, normed, f"{name}.attention", 0)
            )
            x = x + self._convolve(attended, normed, f"{name}.attention", 1)
            normed = self._norm(x, f"{name}.post_attention_layernorm")
            inner = self._convolve(normed, normed, f"{name}.mlp", 0)
            gates, ups = (self._linear(inner, f"{name}.mlp.{n}_proj") for n in ("gate", "up"))
            out = self._linear(F.silu(gates) * ups, f"{name}.mlp.down_proj")
            x = x + self._convolve(out, normed, f"{name}.mlp", 1)
        return self._norm(x, "norm")[not self.is_shifted :]

    def logits(self, target, hidden):
        logits = (
            hidden @ self.tensors.get("lm_head.weight", target.lm_head.weight).T * self.scales[1]
        )
        return (logits / cap).tanh() * cap if (cap := self.scales[2]) else logits

    def correction(self, hidden, path):
        """What is added to the logits of the token after `path`, which starts with the root."""
        if self.is_dflash_2:
            parent = self.tensors["candidate_selector.predecessor_codebook"][path[-1]]
            slot = self._linear(hidden[len(path) - 1], "candidate_selector.hidden_projection")
            return self.tensors["candidate_selector.successor_codebook"] @ (parent * slot)
        if not self.markov:
            return 0
        state = torch.zeros(RANK)
        for slot, x in zip(
            hidden, self.tensors["markov_head.markov_w1.weight"][path], strict=False
        ):
            if self.markov == "gated":
                x = x * self._linear(torch.cat([slot, x]), "markov_head.gate_proj").sigmoid()
            if self.markov == "rnn":
                keep, new, x = self._linear(
                    torch.cat([state, x, slot]), "markov_head.joint_proj"
                ).chunk(3)
                state, x = keep.sigmoid() * state + (1 - keep.sigmoid()) * new.tanh(), x.tanh()
        return self._linear(x, "markov_head.markov_w2")

    def _attend(self, name, context, x):
        def heads(x, part):
            return (
                self._linear(x, f"{name}.self_attn.{part}_proj")
                .unflatten(1, (-1, 16))
                .transpose(0, 1)
            )

        def rotated(x, part, positions):
            normed = self._norm(heads(x, part), f"{name}.self_attn.{part}_norm")
            angles = positions[:, None] * 500 ** -(torch.arange(8) / 8)
            turned = torch.complex(*normed.chunk(2, dim=2)) * (1j * angles).exp()
            return torch.cat([turned.real, turned.imag], dim=2)

        both, keys = torch.cat([context, x]), torch.arange(len(context) + BLOCK)
        own = keys[-BLOCK:, None]
        visible = (keys <= own) | (not self.is_causal[int(name[-1])])
        layers = self.config.get("transformer_layer_config", self.config)
        if layers["layer_types"][int(name[-1])] == "sliding_attention":
            visible &= keys >= (
                len(context) - WINDOW if self.has_fixed_window else own - WINDOW + 1
            )
        inputs = rotated(x, "q", keys[-BLOCK:]), rotated(both, "k", keys), heads(both, "v")
        out = F.scaled_dot_product_attention(*inputs, visible, enable_gqa=True)
        return self._linear(out.transpose(0, 1).flatten(1), f"{name}.self_attn.o_proj")

    def _convolve(self, x, source, name, side):
        if not self.is_dflash_2:
            return x
        dynamic = self._linear(source, f"{name}_conv.kernel_projection").view(BLOCK, 2, 3, 3)[
            :, side
        ]
        taps = self.tensors[f"{name}_conv.base_kernel"][side] + dynamic.repeat_interleave(16, dim=2)
        return sum(taps[:, age] * F.pad(x, (0, 0, age, 0))[:BLOCK] for age in range(3))

    def _linear(self, x, name):
        return F.linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, x, name):
        return F.rms_norm(x, x.shape[-1:], self.tensors[f"{name}.weight"], 1e-6)


def features(target, text):
    """Of each token before the root."""
    states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    return torch.cat([states[tap][0] for tap in TAPS], dim=1)


_SCALES = {"input_embedding_scale": 1.5, "output_multiplier": 0.8, "final_logit_softcapping": 6.0}
_FIXED = {"has_fixed_window": True}
FORMATS = {
    "z-lab": Drafter(z_lab("DFlashDraftModel", **_SCALES), scales=(1.5, 0.8, 6)),
    "z-lab, not causal": Drafter(
        z_lab("DFlashDraftModel") | {"is_causal": False}, is_causal=(False,) * 2
    ),
    "z-lab 2": Drafter(z_lab("DFlash2DraftModel", **DFLASH_2), is_dflash_2=True),
    "SpecForge's DSpark": Drafter(
        z_lab("DSparkDraftModel", projector_type="dspark", markov_rank=RANK), True, markov="vanilla"
    ),
    "DeepSpec's DFlash": Drafter(deepspec(markov_rank=0), True, (False,) * 2),
    "DeepSpec's RNN": Drafter(
        deepspec(markov_rank=RANK, markov_head_type="rnn"), True, (False,) * 2, markov="rnn"
    ),
    "speculators' DFlash": Drafter(speculators("dflash", draft_vocab_size=200), **_FIXED),
    "speculators' DFlash 2": Drafter(
        speculators("dflash2", **DFLASH_2), is_causal=(False,) * 2, is_dflash_2=True, **_FIXED
    ),
    "speculators' DSpark": Drafter(
        speculators("dspark", draft_vocab_size=200, markov_rank=RANK, markov_head_type="gated"),
        is_shifted=True,
        markov="gated",
        **_FIXED,
    ),
    "speculators' vanilla DSpark": Drafter(
        speculators("dspark", markov_rank=RANK), True, markov="vanilla", **_FIXED
    ),
    "speculators' RNN": Drafter(
        speculators("dspark", draft_vocab_size=200, markov_rank=RANK, markov_head_type="rnn"),
        is_shifted=True,
        markov="rnn",
        **_FIXED,
    ),
}
