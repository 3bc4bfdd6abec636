"""The dense decoder. Llama, Mistral, Qwen2 and Qwen3 are settings of its `ModelConfig`."""

from collections.abc import Sequence

from torch import Tensor

from ...configs.dialects import FINAL_HIDDEN
from ..batch import Batch
from ..pool import KVLayout
from .layers import Attention, GatedMLP, RMSNorm, Source
from .rotary import rotary_table
from .vocabulary import Vocabularies


class DecoderLayer:
    def __init__(
        self,
        source: Source,
        name: str,
        cos_sin: Tensor,
        window: int | None = None,
        input_width: int | None = None,
        has_input_norm: bool = True,
    ) -> None:
        if has_input_norm:
            self.attention_norm = RMSNorm(source, f"{name}.input_layernorm")
        width = input_width or source.config.hidden_size
        self.attention = Attention(source, f"{name}.self_attn", width, cos_sin, window)
        self.mlp_norm = RMSNorm(source, f"{name}.post_attention_layernorm")
        self.mlp = GatedMLP(source, f"{name}.mlp")

    def __call__(
        self, x: Tensor, stream: Tensor, batch: Batch, kv: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From what `attention_norm` gave, to what the next norm adds up."""
        x, stream = self.mlp_norm(self.attention(x, batch, kv), stream)
        return self.mlp(x), stream


class Decoder:
    def __init__(self, source: Source, num_positions: int) -> None:
        config, weights = source.config, source.weights
        cos_sin = rotary_table(config, num_positions, weights.device)
        self.vocabularies = Vocabularies(source)
        self.embedding, self.head = self.vocabularies.embedding, self.vocabularies.head
        self.layers = [
            DecoderLayer(source, f"layers.{index}", cos_sin, window)
            for index, window in enumerate(config.windows)
        ]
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
        """The final hidden states, and each tapped state: [num_tokens, hidden_size]."""
        streams = {}
        # A block's output is added to the stream by the norm that follows it.
        x, stream = self.embedding.embed(tokens), None
        for index, layer in enumerate(self.layers):
            x, stream = layer.attention_norm(x, stream)
            if index in taps:
                streams[index] = stream
            x, stream = layer(x, stream, batch, kv[index])
        hidden, streams[len(self.layers)] = self.norm(x, stream)
        streams[FINAL_HIDDEN] = hidden
        return hidden, [streams[tap] for tap in taps]
