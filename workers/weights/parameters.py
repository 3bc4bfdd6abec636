"""A model's parameters by their names in its checkpoint, so that new values can load in place.

A rank keeps a checkpoint's tensor sharded, joined with others and perhaps quantized. For each name
this holds the functions that do all that again, into the same memory, so CUDA graphs stay valid.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

from torch import Tensor

from outrider.configs.errors import ConfigError
from outrider.kernels.gemm.cpu_weights import CpuWeights, prepack
from outrider.kernels.gemm.matrix import Matrix, QuantizedMatrix, dequantize
from outrider.workers.weights.source import Weights

# Reads a rank's part of a tensor, and returns the function that writes it where a layer has it.
Loader = Callable[[Weights], Callable[[], object]]


class Parameters:
    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}  # of the whole tensors
        self.ignored_prefixes: tuple[str, ...] = ()  # of a checkpoint's tensors that are not here
        self._loaders: dict[str, list[Loader]] = defaultdict(list)
        self._refreshers: list[Callable[[], object]] = []

    def add(self, name: str, shape: tuple[int, ...], load: Loader) -> None:
        self.shapes[name] = shape
        self._loaders[name].append(load)

    def on_refresh(self, refresh: Callable[[], object]) -> None:
        self._refreshers.append(refresh)

    def derive(self, compute: Callable[[], Tensor]) -> Tensor:
        """A tensor that is computed from parameters now, and again in each `refresh`."""
        derived = compute()
        self.on_refresh(lambda: derived.copy_(compute()))
        return derived

    def check(self, weights: Weights) -> None:
        """Raises whatever `load` would, and changes nothing."""
        for _ in self._read(weights):
            pass

    def load(self, weights: Weights) -> None:
        """Overwrites the parameters that `weights` has. Call `refresh` before the next step."""
        for write in self._read(weights):
            write()

    def refresh(self) -> None:
        """Recomputes what is derived. It may run collectives, so all ranks must call it."""
        for refresh in self._refreshers:
            refresh()

    def _read(self, weights: Weights) -> Iterator[Callable[[], object]]:
        for name, loaders in self._loaders.items():
            if name in weights:
                yield from (load(weights) for load in loaders)


class MatrixParameter:
    """The weights of one or more linear layers, joined by rows."""

    def __init__(self, value: Matrix) -> None:
        self.stored: Matrix | CpuWeights = value

    @property
    def value(self) -> Matrix:
        """Reading it undoes `prepack`."""
        if isinstance(self.stored, CpuWeights):
            self.stored = self.stored.unpack()
        return self.stored

    def prepack(self) -> None:
        if isinstance(self.stored, Tensor):
            self.stored = prepack(self.stored)

    def check_format(self, name: str, matrix: Matrix) -> None:
        if isinstance(self.stored, QuantizedMatrix) and (
            isinstance(matrix, Tensor) or matrix.format != self.stored.format
        ):
            raise ConfigError(f"{name} is not quantized as it was when the model was loaded")

    def write(self, rows: slice, matrix: Matrix) -> None:
        if isinstance(self.value, Tensor):
            self.value[rows] = dequantize(matrix, self.value.dtype)
        else:
            assert not isinstance(matrix, Tensor)
            for own, new in zip(self.value.tensors.values(), matrix.tensors.values(), strict=True):
                own[rows] = new
