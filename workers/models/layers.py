"""The layers that targets and drafts share. Each reads its own shard when it is built."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...configs.model import ModelConfig
from ...kernels.attention import attend
from ...kernels.linear import arrange, linear
from ...kernels.norm import add_rms_norm
from ...kernels.paging import Segments
from ...kernels.rope import HeadNorms, rope_and_store
from ..batch import Batch
from ..group import Group, Groups
from ..weights import ALL, Weights


@dataclass(frozen=True)
class Source:
    """What every layer of one model is built from."""

    config: ModelConfig
    weights: Weights
    groups: Groups


class RMSNorm:
    def __init__(self, source: Source, name: str, width: int | None = None) -> None:
        self.weight = source.weights.read(f"{name}.weight", (width or source.config.hidden_size,))
        self.eps = source.config.norm_eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of x + residual, and that sum."""
        return add_rms_norm(x, residual, self.weight, self.eps)


class ColumnLinear:
    """Projections of one input, fused. A rank computes its own slice of each one's output."""

    def __init__(
        self, source: Source, outputs: Sequence[tuple[str, int, slice]], width: int, bias: bool
    ) -> None:
        read = source.weights.read
        parts = [read(f"{n}.weight", (size, width), s) for n, size, s in outputs]
        self.weight = arrange(torch.cat(parts))
        self.bias = None
        if bias:
            self.bias = torch.cat([read(f"{n}.bias", (size,), s) for n, size, s in outputs])

    def __call__(self, x: Tensor, is_gated: bool = False) -> Tensor:
        return linear(x, self.weight, self.bias, is_gated)


class RowLinear:
    """A projection back to the residual stream, from a rank's own slice of the input."""

    def __init__(
        self, source: Source, group: Group, name: str, width: int, shard: slice, bias: bool
    ) -> None:
        hidden_size, self.group = source.config.hidden_size, group
        self.weight = arrange(
            source.weights.read(f"{name}.weight", (hidden_size, width), ALL, shard)
        )
        self.bias = source.weights.read(f"{name}.bias", (hidden_size,)) if bias else None
        if self.group.rank > 0:
            self.bias = None  # the sum over ranks must hold it once

    def __call__(self, x: Tensor) -> Tensor:
        return self.group.all_reduce(linear(x, self.weight, self.bias))


class Attention:
    def __init__(
        self, source: Source, name: str, width: int, cos_sin: Tensor, window: int | None
    ) -> None:
        config, group = source.config, source.groups.attention
        self.head_dim, self.cos_sin, self.window = config.head_dim, cos_sin, window
        heads, kv_heads = group.shard_heads(config.num_heads, config.num_kv_heads)
        self.num_kv_heads = kv_heads.stop - kv_heads.start
        queries = (config.num_heads * self.head_dim, self._columns(heads))
        keys = (config.num_kv_heads * self.head_dim, self._columns(kv_heads))
        outputs = [
            (f"{name}.q_proj", *queries),
            (f"{name}.k_proj", *keys),
            (f"{name}.v_proj", *keys),
        ]
        self.qkv = ColumnLinear(source, outputs, width, config.qkv_bias)
        self.output = RowLinear(source, group, f"{name}.o_proj", *queries, config.output_bias)
        self.head_norms = None
        if config.qk_norm:
            query, key = (
                source.weights.read(f"{name}.{norm}.weight", (self.head_dim,))
                for norm in ("q_norm", "k_norm")
            )
            self.head_norms = HeadNorms(query, key, config.norm_eps)

    def _columns(self, heads: slice) -> slice:
        return slice(heads.start * self.head_dim, heads.stop * self.head_dim)

    def __call__(
        self,
        x: Tensor,  # [num_tokens, width]
        batch: Batch,
        kv: Tensor,  # [2, num_slots, num_kv_heads, head_dim]
    ) -> Tensor:
        return self.attend(self.store(x, batch, kv), batch.parts, kv)

    def store(self, x: Tensor, batch: Batch, kv: Tensor) -> Tensor:
        """Writes keys and values. Returns the queries: [num_tokens, num_heads, head_dim]."""
        qkv = self.qkv(x).view(len(x), -1, self.head_dim)
        return rope_and_store(qkv, batch.positions, batch.slots, self.cos_sin, kv, self.head_norms)

    def attend(self, queries: Tensor, parts: Sequence[Segments], kv: Tensor) -> Tensor:
        attended = queries.new_empty(queries.shape)
        for segments in parts:
            attend(queries, kv, segments, self.window, attended)
        return self.output(attended.flatten(1))


class GatedMLP:
    """It spans all attention groups, each of which must bring the same number of tokens."""

    def __init__(self, source: Source, name: str) -> None:
        config, group, self.peers = source.config, source.groups.mlp, source.groups.peers
        inner = (config.intermediate_size, group.shard(config.intermediate_size))
        outputs = [(f"{name}.gate_proj", *inner), (f"{name}.up_proj", *inner)]
        self.gate_up = ColumnLinear(source, outputs, config.hidden_size, config.mlp_bias)
        self.down = RowLinear(source, group, f"{name}.down_proj", *inner, config.mlp_bias)

    def __call__(self, x: Tensor) -> Tensor:
        out = self.down(self.gate_up(self.peers.all_gather(x), is_gated=True))
        return out[self.peers.shard(len(out))]
