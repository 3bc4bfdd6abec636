"""A model's parameters by their names in its checkpoint, so that new values can load in place.

A rank keeps a checkpoint's tensor sharded, joined with others and perhaps quantized. For each name
this holds the functions that do all that again, into the same memory, so CUDA graphs stay valid.
"""

from collections import defaultdict
from collections.abc import Callable

from torch import Tensor

from outrider.configs.errors import ConfigError
from outrider.kernels.gemm.linear import prepack
from outrider.kernels.gemm.matrix import Matrix, dequantize
from outrider.workers.weights.source import Weights


class Parameters:
    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the whole tensors
        self._loaders: dict[str, list[Callable[[Weights], object]]] = defaultdict(list)
        self._refreshers: list[Callable[[], object]] = []

    def add(self, name: str, shape: tuple[int, ...], load: Callable[[Weights], object]) -> None:
        """`load` reads some of the tensor `name`, and writes it where a layer has it."""
        self.shapes[name] = shape
        self._loaders[name].append(load)

    def on_refresh(self, refresh: Callable[[], object]) -> None:
        self._refreshers.append(refresh)

    def derive(self, compute: Callable[[], Tensor]) -> Tensor:
        """A tensor that is computed from parameters now, and again in each `refresh`."""
        derived = compute()
        self.on_refresh(lambda: derived.copy_(compute()))
        return derived

    def load(self, weights: Weights) -> None:
        """Overwrites the parameters that `weights` has. Call `refresh` before the next step."""
        for name, loaders in self._loaders.items():
            for load in loaders if name in weights else ():
                load(weights)

    def refresh(self) -> None:
        """Recomputes what is derived. It may run collectives, so all ranks must call it."""
        for refresh in self._refreshers:
            refresh()


class MatrixParameter:
    """The weights of one or more linear layers, joined by rows."""

    def __init__(self, value: Matrix) -> None:
        self.value = value

    def prepack(self) -> None:
        """On a CPU this replaces `value`, by a tensor that only `linear` can read."""
        if isinstance(self.value, Tensor) and not self.value.is_mkldnn:
            self.value = prepack(self.value)

    def write(self, name: str, rows: slice, matrix: Matrix) -> None:
        if isinstance(self.value, Tensor):
            self.value = self.value.to_dense()  # itself, unless it is prepacked
            self.value[rows] = dequantize(matrix, self.value.dtype)
        elif isinstance(matrix, Tensor) or matrix.format != self.value.format:
            raise ConfigError(f"{name} is not quantized as it was when the model was loaded")
        else:
            for own, new in zip(self.value.tensors.values(), matrix.tensors.values(), strict=True):
                own[rows] = new
