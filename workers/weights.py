"""Where a layer gets its tensors: a checkpoint, read slice by slice, or a random generator."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ..configs.errors import ConfigError
from ..configs.tensor_names import weight_files

ALL = slice(None)


class Weights(ABC):
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.num_bytes = 0
        self.names = frozenset[str]()

    def read(
        self, name: str, shape: tuple[int, ...], *part: slice, dtype: torch.dtype | None = None
    ) -> Tensor:
        """`part` of the tensor `name`, whose whole must have `shape`."""
        tensor = self._fetch(name, shape, part or (ALL,))
        if dtype is None and not (tensor.is_floating_point() and tensor.itemsize > 1):
            raise ConfigError(f"the tensor {name} is {tensor.dtype}: quantization is not supported")
        # Always a copy: a view of the file would change, or fault, when the file does.
        tensor = tensor.to(self.device, dtype or self.dtype, copy=True).contiguous()
        self.num_bytes += tensor.nbytes
        return tensor

    def __contains__(self, name: str) -> bool:
        """Whether a tensor that may be absent is there."""
        return name in self.names

    def has_prefix(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.names)

    @abstractmethod
    def check_all_read(self, *ignored: str) -> None:
        """Fails if a tensor was never read, unless its name ends with one of `ignored`."""

    @abstractmethod
    def _fetch(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor: ...


class RandomWeights(Weights):
    """For `--load-format dummy`. They cost what real weights cost, and mean nothing."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._generator = torch.Generator(device).manual_seed(0)

    def check_all_read(self, *ignored: str) -> None:
        return

    def _fetch(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        size = torch.empty(shape, device="meta")[part].shape
        tensor = torch.empty(size, device=self.device, dtype=self.dtype)
        if name.endswith("norm.weight"):
            return tensor.fill_(1)
        return tensor.uniform_(-0.02, 0.02, generator=self._generator)


class Checkpoint(Weights):
    """The tensors in a folder, by their names without any `model.` prefix."""

    def __init__(self, folder: Path, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._folder = folder
        if not (paths := weight_files(folder)):
            raise ConfigError(
                f"{folder} has no model.safetensors and no model.safetensors.index.json"
            )
        self._tensors = {
            name.removeprefix("model."): tensor
            for path in paths
            for name, tensor in _open(path).items()
        }
        self.names = frozenset(self._tensors)
        self._unread = set(self._tensors)

    def check_all_read(self, *ignored: str) -> None:
        ignored += ("rotary_emb.inv_freq",)  # older checkpoints store this computed table
        if unused := sorted(name for name in self._unread if not name.endswith(ignored)):
            raise ConfigError(
                f"{self._folder} holds tensors that its config.json has no use for: "
                + ", ".join(unused[:4])
            )

    def _fetch(self, name: str, shape: tuple[int, ...], part: tuple[slice, ...]) -> Tensor:
        if name not in self._tensors:
            raise ConfigError(f"{self._folder} lacks the tensor {name}")
        tensor = self._tensors[name]
        found = tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())
        if found != shape:
            raise ConfigError(
                f"the tensor {name} in {self._folder} has shape {list(found)}, "
                f"and should have {list(shape)}"
            )
        self._unread.discard(name)
        return tensor[part]


def _open(path: Path) -> dict[str, Any]:
    """Sliceable handles, so that only the parts asked for are read from the disk."""
    if not path.exists():
        raise ConfigError(f"the checkpoint file {path} is missing")
    try:
        if path.suffix == ".bin":
            return dict(torch.load(path, map_location="cpu", weights_only=True).items())
        file = safe_open(path, framework="pt")
    except Exception as error:  # each reader has several types of its own
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"{path} is cut off or damaged ({cause})") from None
    return {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
