"""Recurrent layers: Gated DeltaNet and Mamba2. Each is sharded for TP by its key heads.

Both project, convolve, run a recurrence, apply a gated norm and project again. They differ in their
checkpoints' layouts and in details of the recurrence, which kernels/recurrent/recurrence.py gives.
"""

from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.kernels.recurrent.conv import ConvWeights, causal_conv
from outrider.kernels.recurrent.decode import recurrent_decode
from outrider.kernels.recurrent.gated_norm import gated_rms_norm
from outrider.kernels.recurrent.prefill import recurrent_prefill
from outrider.kernels.recurrent.recurrence import RecurrentInputs
from outrider.kernels.recurrent.tree import recurrent_verify
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.kv_cache.state_pool import LayerStates, StateLayout
from outrider.workers.layers.attention import head_columns
from outrider.workers.layers.linear import ColumnParallelLinear, RowParallelLinear, Shard
from outrider.workers.layers.load_context import LoadContext, TensorPart
from outrider.workers.layers.mixer import Mixer


class RecurrentMixer(Mixer):
    cache_kind = CacheKind.RECURRENT
    # A subclass loads these. The projections' outputs, end to end, are q, k and v, the output
    # gates, and the recurrence's gates.
    in_projs: list[ColumnParallelLinear]
    conv: ConvWeights
    norm_weight: Tensor  # [num_groups, group_size]

    def __init__(self, context: LoadContext, name: str) -> None:
        assert context.config.recurrent
        self.config = config = context.config.recurrent
        self.group, self.eps = context.groups.attention, context.config.rms_norm_eps
        key_heads = self.group.shard(config.num_key_heads)
        self.heads = head_columns(key_heads, config.num_heads // config.num_key_heads)
        self.keys = head_columns(key_heads, config.key_dim)
        self.values = head_columns(self.heads, config.value_dim)
        self.num_key_heads, self.num_heads = _length(key_heads), _length(self.heads)
        self.num_channels = 2 * _length(self.keys) + _length(self.values)

        self.time_step_bias, log_rates = (
            context.read(f"{name}.{n}", (config.num_heads,), self.heads, torch.float32)
            for n in ("dt_bias", "A_log")
        )
        self.decay_rates = context.parameters.derive(lambda: -log_rates.exp())
        out_proj = (f"{name}.out_proj", config.values_size, self.values)
        self.out_proj = RowParallelLinear(context, self.group, *out_proj, bias=False)
        conv_shape = (config.conv_width - 1, self.num_channels)
        state_shape = (self.num_heads, config.value_dim, config.key_dim)
        self.cache_layout = StateLayout(1, conv_shape, state_shape, context.weights.dtype)

    def __call__(self, x: Tensor, forward_batch: ForwardBatch, cache: LayerStates) -> Tensor:
        # The gates' small projection runs first, while the large one prefetches its weights.
        *others, projected = (in_proj(x) for in_proj in reversed(self.in_projs))
        ends = [self.num_channels, self.num_channels + _length(self.values)]
        conv_inputs, output_gates, gates = projected.tensor_split(ends, dim=1)
        qkv = x.new_empty(conv_inputs.shape)
        inputs = RecurrentInputs(
            qkv, others[0] if others else gates, self.time_step_bias, self.decay_rates
        )
        out = x.new_empty(len(x), self.num_heads, self.config.value_dim)
        for part in forward_batch.parts:
            if part.ancestors is not None and cache.records:
                causal_conv(
                    conv_inputs, self.conv, cache.conv, part, cache.records.conv_inputs, qkv
                )
                recurrent_verify(cache.states, inputs, part, cache.records.updates, out)
            else:  # these tokens are final, so they go straight into the state
                causal_conv(conv_inputs, self.conv, cache.conv, part, None, qkv)
                advance = recurrent_prefill if part.ancestors is None else recurrent_decode
                advance(cache.states, inputs, part, out)
        return self.group.all_reduce(self.out_proj(self.normalize(out, qkv, output_gates)))

    @abstractmethod
    def normalize(self, out: Tensor, qkv: Tensor, gates: Tensor) -> Tensor:
        """[num_tokens, num_heads, value_dim] -> [num_tokens, num_heads * value_dim]"""

    def _read_conv(self, context: LoadContext, name: str, qkv: Sequence[slice]) -> ConvWeights:
        """`qkv` has the checkpoint's channels for this rank's queries, keys and values."""
        config = self.config
        shape = (config.num_channels, 1, config.conv_width)
        stored = context.read_joined([TensorPart(f"{name}.weight", shape, part) for part in qkv])
        taps = context.parameters.derive(lambda: stored[:, 0].T.contiguous())
        biases = [TensorPart(f"{name}.bias", shape[:1], part) for part in qkv]
        bias = context.read_joined(biases) if config.conv_bias else None
        num_unit_heads = self.num_key_heads if config.is_delta_rule else 0
        return ConvWeights(taps, bias, config.key_dim, num_unit_heads)


class GatedDeltaNet(RecurrentMixer):
    """Qwen's linear attention (Yang et al., 2024)."""

    def __init__(self, context: LoadContext, name: str, is_interleaved: bool) -> None:
        super().__init__(context, name)
        config, keys_size = self.config, self.config.num_key_heads * self.config.key_dim
        qkv = [self.keys, _shifted(self.keys, keys_size), _shifted(self.values, 2 * keys_size)]
        self.conv = self._read_conv(context, f"{name}.conv1d", qkv)
        weight = context.read(f"{name}.norm.weight", (config.value_dim,))
        self.norm_weight = context.parameters.derive(lambda: weight.repeat(self.num_heads, 1))
        if is_interleaved:
            qkvz, gates = self._interleaved_shards(name)
        else:
            qkvz = [(f"{name}.in_proj_qkv", config.num_channels, part) for part in qkv]
            qkvz.append((f"{name}.in_proj_z", config.values_size, self.values))
            gates = [(f"{name}.in_proj_{gate}", config.num_heads, self.heads) for gate in "ab"]
        # Quantized checkpoints keep the gates' small projection in 16 bits, so it cannot be joined.
        merged = [qkvz, gates] if context.config.fp8 or context.config.four_bit else [qkvz + gates]
        hidden_size = context.config.hidden_size
        self.in_projs = [ColumnParallelLinear(context, shards, hidden_size) for shards in merged]

    def normalize(self, out: Tensor, qkv: Tensor, gates: Tensor) -> Tensor:
        return gated_rms_norm(out.flatten(1), gates, self.norm_weight, self.eps, False)

    def _interleaved_shards(self, name: str) -> tuple[list[Shard], list[Shard]]:
        """Qwen3-Next stores one key head's rows of every projection together."""
        config, own = self.config, self.group.shard(self.config.num_key_heads)
        group = config.num_heads // config.num_key_heads

        def shards(layer: str, sizes: list[int], order: Sequence[int]) -> list[Shard]:
            total = sum(sizes)
            return [
                (layer, config.num_key_heads * total, _shifted(slice(0, sizes[part]), start))
                for part in order
                for start in range(own.start * total + sum(sizes[:part]), own.stop * total, total)
            ]

        sizes = [config.key_dim] * 2 + [group * config.value_dim] * 2
        qkvz = shards(f"{name}.in_proj_qkvz", sizes, range(4))
        return qkvz, shards(f"{name}.in_proj_ba", [group, group], (1, 0))


class Mamba2(RecurrentMixer):
    """A selective state-space layer (Dao and Gu, 2024)."""

    def __init__(self, context: LoadContext, name: str) -> None:
        super().__init__(context, name)
        config, read = self.config, context.read
        values_size, keys_size = config.values_size, config.num_key_heads * config.key_dim
        # The checkpoint's order is the output gates, x, B, C and the time steps.
        keys = _shifted(self.keys, values_size)
        qkv = [_shifted(keys, keys_size), keys, self.values]
        self.conv = self._read_conv(context, f"{name}.conv1d", qkv)
        time_steps = _shifted(self.heads, values_size + config.num_channels)
        rows = [*(_shifted(part, values_size) for part in qkv), self.values, time_steps]
        size = values_size + config.num_channels + config.num_heads
        shards = [(f"{name}.in_proj", size, part) for part in rows]
        self.in_projs = [ColumnParallelLinear(context, shards, context.config.hidden_size)]
        self.skip = read(f"{name}.D", (config.num_heads,), self.heads)[:, None]
        weight = read(f"{name}.norm.weight", (values_size,), self.values)
        self.norm_weight = weight.view(self.num_key_heads, -1)

    def normalize(self, out: Tensor, qkv: Tensor, gates: Tensor) -> Tensor:
        out.addcmul_(qkv[:, -_length(self.values) :].view_as(out), self.skip)
        return gated_rms_norm(out.flatten(1), gates, self.norm_weight, self.eps, True)


def _length(part: slice) -> int:
    return part.stop - part.start


def _shifted(part: slice, offset: int) -> slice:
    return slice(part.start + offset, part.stop + offset)
