"""The dense decoder. Llama, Mistral, Qwen2 and Qwen3 are settings of its `ModelConfig`."""

from collections.abc import Sequence

from torch import Tensor

from ..batch import Batch
from ..pool import KVLayout
from .layers import Attention, GatedMLP, RMSNorm, Source
from .rotary import rotary_table
from .vocabulary import Vocabularies


class DecoderLayer:
    def __init__(self, source: Source, index: int, cos_sin: Tensor) -> None:
        name, config = f"layers.{index}", source.config
        self.attention_norm = RMSNorm(source, f"{name}.input_layernorm")
        self.attention = Attention(
            source, f"{name}.self_attn", config.hidden_size, cos_sin, config.windows[index]
        )
        self.mlp_norm = RMSNorm(source, f"{name}.post_attention_layernorm")
        self.mlp = GatedMLP(source, f"{name}.mlp")


class Decoder:
    def __init__(self, source: Source, num_positions: int) -> None:
        config, weights = source.config, source.weights
        cos_sin = rotary_table(config, num_positions, weights.device)
        self.vocabularies = Vocabularies(source)
        self.embedding, self.head = self.vocabularies.embedding, self.vocabularies.head
        self.layers = [DecoderLayer(source, index, cos_sin) for index in range(config.num_layers)]
        self.norm = RMSNorm(source, "norm")
        weights.check_all_read()
        self.kv_layout = KVLayout(
            config.num_layers, self.layers[0].attention.num_kv_heads, config.head_dim, weights.dtype
        )

    def __call__(
        self,
        tokens: Tensor,  # [num_tokens]
        batch: Batch,
        kv: Tensor,  # [num_layers, 2, num_slots, num_kv_heads, head_dim]
        taps: Sequence[int] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """The final hidden states, and each tapped residual stream: [num_tokens, hidden_size]."""
        streams = {}
        # A block's output is added to the stream by the norm that follows it.
        x, stream = self.embedding.embed(tokens), None
        for index, layer in enumerate(self.layers):
            x, stream = layer.attention_norm(x, stream)
            if index in taps:
                streams[index] = stream
            x, stream = layer.mlp_norm(layer.attention(x, batch, kv[index]), stream)
            x = layer.mlp(x)
        hidden, streams[len(self.layers)] = self.norm(x, stream)
        return hidden, [streams[tap] for tap in taps]
