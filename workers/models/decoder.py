"""The decoder-only model: an embedding, its family's layers, a final norm and the LM head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.configs.speculative.draft_config import FINAL_HIDDEN
from outrider.workers.kv_cache.interface import CacheLayout, CacheViews
from outrider.workers.layers.attention import PagedAttention
from outrider.workers.layers.embedding import VocabLayers
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.mixer import Mixer
from outrider.workers.layers.norm import RMSNorm
from outrider.workers.models.layer import MixerLayer, MLPLayer
from outrider.workers.models.registry import builders_of


class Decoder:
    def __init__(self, context: LoadContext, num_positions: int) -> None:
        config, weights = context.config, context.weights
        self.vocab_layers, self._embedding_scale = VocabLayers(context), config.embedding_scale
        self.embed_tokens, self.lm_head = self.vocab_layers.embed_tokens, self.vocab_layers.lm_head
        builders, self.parameters = builders_of(config.family), context.parameters
        self.routed_experts = context.routed_experts
        self.layers = builders.layers(context, num_positions)
        self._epilogues = builders.epilogues and builders.epilogues(context)
        self.norm = RMSNorm(context, "norm")
        weights.skip("mtp.")
        for index in range(config.num_mtp_layers):
            weights.skip(f"layers.{config.num_layers + index}.")
        weights.check_all_read()

        self.cache_layouts: dict[CacheKind, CacheLayout] = {}
        self._cache_indices: dict[int, int] = {}  # each layer's place in its cache group
        for index, layer in enumerate(self.layers):
            if isinstance(layer, MixerLayer):
                kind, layout = layer.mixer.cache_kind, layer.mixer.cache_layout
                count = self.cache_layouts[kind].num_layers if kind in self.cache_layouts else 0
                count += not layer.mixer.shares_cache
                self.cache_layouts[kind] = layout.with_layers(count)
                self._cache_indices[index] = count - 1

    def __call__(
        self,
        tokens: Tensor,  # [num_tokens]
        caches: CacheViews,
        aux_layers: Sequence[int] = (),
        outputs: Tensor | None = None,  # [num_outputs]: token indices; see `needs_every_output`
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the final hidden states and each aux layer's input: [num_tokens, hidden_size].

        With `outputs`, only those tokens go through the last MLP and have final hidden states.
        """
        aux_hidden_states, x, residual = {}, self.embed(tokens), None
        epilogue = self._epilogues and self._epilogues(tokens, x)
        for index, layer in enumerate(self.layers):
            x, residual = layer.input_norm(x, residual)
            if index in aux_layers:
                aux_hidden_states[index] = residual
            if isinstance(layer, MixerLayer):
                view = caches[layer.mixer.cache_kind]
                x = layer.mixer(x, view.forward_batch, view.layer(self._cache_indices[index]))
            if outputs is not None and layer is self.layers[-1]:
                x, residual = x.index_select(0, outputs), residual.index_select(0, outputs)
            if isinstance(layer, MLPLayer):
                x = layer.mlp(x)
            else:
                x, residual = layer.post_mixer(x, residual)
            if epilogue:
                x, residual = epilogue(index, x + residual), None
        hidden, aux_hidden_states[len(self.layers)] = self.norm(x, residual)
        aux_hidden_states[FINAL_HIDDEN] = hidden
        return hidden, [aux_hidden_states[index] for index in aux_layers]

    def needs_every_output(self, aux_layers: Sequence[int]) -> bool:
        """Whether the last layer must run whole, so that a call cannot name its `outputs`."""
        is_read = FINAL_HIDDEN in aux_layers or len(self.layers) in aux_layers
        return bool(is_read or self._epilogues or self.routed_experts)

    @property
    def _mixers(self) -> list[Mixer]:
        return [layer.mixer for layer in self.layers if isinstance(layer, MixerLayer)]

    @property
    def workspace_bytes_per_key(self) -> int:
        return max(mixer.workspace_bytes_per_key for mixer in self._mixers)

    def plan_long_prefills(self, dtype: torch.dtype, max_queries: int, max_keys: int) -> None:
        """Spares the first long prompts the time that cuDNN takes to plan."""
        paged = (mixer for mixer in self._mixers if isinstance(mixer, PagedAttention))
        kinds = {(mixer.cache_layout, mixer.options.window): mixer for mixer in paged}
        for attention in kinds.values():
            attention.plan_long_prefills(dtype, max_queries, max_keys)

    def embed(self, tokens: Tensor) -> Tensor:
        x = self.embed_tokens(tokens)
        return x * self._embedding_scale if self._embedding_scale else x
