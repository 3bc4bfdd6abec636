"""What a layer's constructor is given, so that it can read its own shard of the weights.

Whatever is read through it joins `parameters`, and can later be loaded again by name.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from outrider.configs.models.model_config import ModelConfig
from outrider.kernels.dispatch import has_large_shared_memory
from outrider.kernels.gemm.fp8_weights import E4M3, Fp8Matrix
from outrider.kernels.gemm.matrix import Matrix, concat_rows, dequantize
from outrider.workers.distributed.groups import Groups, even_shard
from outrider.workers.layers.routed_experts import RoutedExperts
from outrider.workers.weights.parameters import MatrixParameter, Parameters
from outrider.workers.weights.source import ALL, Weights

_FOUR_BIT_ALIGNMENT = 32


class TensorPart(NamedTuple):
    name: str
    shape: tuple[int, ...]  # of the whole tensor
    rows: slice = ALL


class MatrixPart(NamedTuple):
    layer: str
    shape: tuple[int, int]  # of the whole weight
    rows: slice = ALL
    columns: slice = ALL


@dataclass(frozen=True)
class LoadContext:
    config: ModelConfig
    weights: Weights
    groups: Groups
    ep_size: int = 1  # expert-parallel size, among the MLP's ranks
    batch_invariant: bool = False  # a token's bits must not depend on the rest of its batch
    has_window_pool: bool = False  # if not, sliding-window layers keep all of their KV
    has_fp8_kv: bool = False
    max_window: int | None = None  # a draft's attention may be limited, which changes no output
    uses_cudnn: bool = False  # for the attention of long prefill chunks
    parameters: Parameters = field(default_factory=Parameters)
    routed_experts: RoutedExperts | None = None  # if requests may ask for them

    @property
    def kv_dtype(self) -> torch.dtype:
        return E4M3 if self.has_fp8_kv else self.weights.dtype

    @property
    def max_skinny_tokens(self) -> int:
        """The most tokens in a step that uses the skinny GEMM, or 0 if it would not pay.

        Its programs share x through the L1 cache. So x must be small, and no other kernel of the
        step may turn that cache into shared memory, as those of most other kinds of layer do.
        """
        config, device = self.config, self.weights.device
        has_other_layers = config.moe or config.mla or config.recurrent or config.head_dim > 128
        is_quantized = config.fp8 or config.four_bit or self.has_fp8_kv
        is_tuned_for = device.type != "cpu" and has_large_shared_memory(device)
        if has_other_layers or is_quantized or config.hidden_size > 4096 or not is_tuned_for:
            return 0
        return 32 if config.hidden_size <= 2048 and config.head_dim <= 64 else 8

    def mlp_shard(self, size: int, rank: int, num_ranks: int) -> slice:
        """A rank's part of an MLP's width. It is uneven if that lets 4-bit weights stay packed."""
        unit = _FOUR_BIT_ALIGNMENT
        if not self.config.four_bit or size % unit or size < unit * num_ranks:
            return even_shard(size, rank, num_ranks)
        units = even_shard(size // unit, rank, num_ranks)
        return slice(units.start * unit, units.stop * unit)

    def read(
        self, name: str, shape: tuple[int, ...], rows: slice = ALL, dtype: torch.dtype | None = None
    ) -> Tensor:
        return self.read_joined([TensorPart(name, shape, rows)], dtype)

    def read_joined(self, parts: Sequence[TensorPart], dtype: torch.dtype | None = None) -> Tensor:
        """Concatenates the parts along their first dimension."""

        def read(part: TensorPart, weights: Weights) -> Tensor:
            rows = (part.rows,) if part.shape else ()  # a scalar has none
            return weights.read(part.name, part.shape, *rows, dtype=dtype)

        def load(part: TensorPart, place: Tensor, weights: Weights) -> Callable[[], object]:
            return partial(place.copy_, read(part, weights))

        joined, *others = tensors = [read(part, self.weights) for part in parts]
        if others:
            joined = torch.cat(tensors)
            tensors = list(joined.split([len(tensor) for tensor in tensors]))
        for part, place in zip(parts, tensors, strict=True):
            self.parameters.add(part.name, part.shape, partial(load, part, place))
        return joined

    def read_matrices(
        self, parts: Sequence[MatrixPart], convert: Callable[[Matrix], Matrix] = lambda x: x
    ) -> MatrixParameter:
        """Joins shards of linear layers by rows. Each has the format that it has on disk."""
        fp8, four_bit = self.config.fp8, self.config.four_bit

        def load(part: MatrixPart, rows: slice, weights: Weights) -> Callable[[], object]:
            # New weights may come unquantized, as a trainer has them.
            rounds = isinstance(joined.stored, Fp8Matrix) and not weights.scale_name(part.layer)
            own = replace(fp8, quantize_on_load=True) if fp8 and rounds else fp8
            joined.check_format(part.layer, matrix := weights.read_matrix(*part, own, four_bit))
            return partial(joined.write, rows, matrix)

        matrices = [convert(self.weights.read_matrix(*part, fp8, four_bit)) for part in parts]
        joined = MatrixParameter(concat_rows(matrices, self.weights.dtype))
        ends = pairwise(accumulate((matrix.shape[0] for matrix in matrices), initial=0))
        for part, rows in zip(parts, ends, strict=True):
            self.parameters.add(
                f"{part.layer}.weight", part.shape, partial(load, part, slice(*rows))
            )
        return joined

    def read_dequantized(self, part: MatrixPart) -> Tensor:
        """A linear layer's weights in the model's dtype, however they are stored."""
        weight = self.read_matrices([part], partial(dequantize, dtype=self.weights.dtype)).value
        assert isinstance(weight, Tensor)
        return weight
