"""The interface of a *mixer*: a layer through which tokens see each other, such as attention."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.kv_cache.interface import CacheLayout


class Mixer(ABC):
    cache_kind: CacheKind
    cache_layout: CacheLayout  # of this one layer
    shares_cache = False  # whether it only reads the last earlier layer of its cache group
    workspace_bytes_per_key = 0  # that a long prefill chunk needs while the layer runs

    @abstractmethod
    def __call__(self, x: Tensor, forward_batch: ForwardBatch, cache: Any) -> Tensor:
        """[num_tokens, input_size] -> [num_tokens, hidden_size], after the all-reduce.

        `cache` is this layer's part of its cache group's view.
        """
