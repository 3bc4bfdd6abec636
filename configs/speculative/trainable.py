"""The drafters that Outrider can train: a new one's config, and which loaded ones qualify."""

import math

from outrider.configs.models.model_config import ModelConfig
from outrider.configs.speculative.block_config import BlockConfig
from outrider.configs.speculative.draft_config import DraftConfig, Eagle3Config, default_aux_layers
from outrider.configs.speculative.tree_shape import MAX_TOPK

_MAX_KV_HEADS = 8


def plain_layers(target: ModelConfig, num_layers: int) -> ModelConfig:
    """Llama layers of the target's size, whatever its family."""
    num_heads, num_kv_heads, head_dim = target.num_heads, target.num_kv_heads, target.head_dim
    if target.mla:  # MLA's many attention heads share one latent, as a plain layer's cannot
        head_dim = target.mla.v_head_dim
        num_heads = max(min(num_heads, target.hidden_size // head_dim), 1)
        num_kv_heads = math.gcd(num_heads, _MAX_KV_HEADS)
    return ModelConfig(
        family="llama",
        vocab_size=target.vocab_size,
        hidden_size=target.hidden_size,
        intermediate_size=target.intermediate_size,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        windows=(None,) * num_layers,
        rms_norm_eps=target.rms_norm_eps,
        rope={"rope_type": "default", "rope_theta": target.rope["rope_theta"]},
        max_position_embeddings=target.max_position_embeddings,
    )


def head_config(target: ModelConfig, draft_vocab_size: int | None) -> Eagle3Config:
    """A new draft head's config."""
    layer = plain_layers(target, 1)
    size = min(draft_vocab_size or max(target.vocab_size // 4, MAX_TOPK), target.vocab_size)
    return Eagle3Config(
        model=layer, aux_layers=default_aux_layers(target.num_layers), draft_vocab_size=size
    )


def why_untrainable(config: DraftConfig) -> str | None:
    """What a drafter has that the trainable modules lack, if anything."""
    if isinstance(config, Eagle3Config):
        norms = (config.norm_before_residual, config.norm_before_fc, config.fc_norm)
        options = {"an option for its norms": any(norms) or config.norm_output is not None}
    elif isinstance(config, BlockConfig):
        scales = (config.embedding_scale, config.logit_scale, config.logit_softcap)
        options = {
            "DFlash 2's selector": bool(config.dflash_2),
            "a gated or recurrent Markov head": bool(
                config.markov and config.markov.kind != "vanilla"
            ),
            "a reduced vocabulary": config.draft_vocab_size != config.model.vocab_size,
            "causal layers": any(config.is_causal),
            "scaled embeddings or logits": scales != (1, 1, None),
        }
    else:
        return "only EAGLE-3, DFlash and DSpark drafters can be trained"
    options = {
        "sliding windows": any(config.model.windows),
        "an activation other than SiLU": config.model.activation != "silu",
    } | options
    return next((f"it has {name}" for name, has in options.items() if has), None)
