"""The dimensions that only Gemma 4 has."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Gemma4Config:
    # Its full-attention layers have heads of their own. `ModelConfig` has the other layers'.
    full_head_dim: int
    full_num_kv_heads: int
    full_values_are_keys: bool  # they have no v_proj, and norm the keys' projection a second way
    # The last so many layers have only queries. Each reads the last KV of its own kind of layer.
    num_kv_shared_layers: int
    kv_shared_intermediate_size: int  # of those layers' MLPs
    # The small models look up a second embedding for each layer, of this size, or else 0.
    per_layer_embedding_size: int
    per_layer_vocab_size: int
