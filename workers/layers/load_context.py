"""What a layer's constructor is given, so that it can read its own shard of the weights."""

from dataclasses import dataclass

import torch

from outrider.configs.models.model_config import ModelConfig
from outrider.kernels.gemm.fp8_weights import E4M3, Matrix
from outrider.workers.distributed.groups import Groups
from outrider.workers.weights.source import ALL, Weights


@dataclass(frozen=True)
class LoadContext:
    config: ModelConfig
    weights: Weights
    groups: Groups
    ep_size: int = 1  # expert-parallel size, among the MLP's ranks
    batch_invariant: bool = False  # a token's bits must not depend on the rest of its batch
    has_window_pool: bool = False  # if not, sliding-window layers keep all of their KV
    has_fp8_kv: bool = False

    @property
    def kv_dtype(self) -> torch.dtype:
        return E4M3 if self.has_fp8_kv else self.weights.dtype

    def read_matrix(
        self, layer: str, shape: tuple[int, int], rows: slice = ALL, columns: slice = ALL
    ) -> Matrix:
        return self.weights.read_matrix(layer, shape, rows, columns, self.config.fp8)
