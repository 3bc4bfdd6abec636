"""Shows a tensor that stacks all of a layer's experts as one tensor for each expert."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj(_scale_inv|_scale)?")


def shape_of(tensor: Any) -> tuple[int, ...]:
    """`tensor` is a torch tensor, or a slice of a safetensors file."""
    return tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())


@dataclass(frozen=True)
class _ExpertRows:
    """Reads as a slice of a safetensors file does."""

    stacked: Any  # [num_experts, rows, columns]
    expert: int
    rows: range

    def get_shape(self) -> tuple[int, ...]:
        return len(self.rows), shape_of(self.stacked)[2]

    def __getitem__(self, part: Any) -> Tensor:
        rows, *columns = (slice(None),) if part is ... else part
        own = self.rows[rows]
        return self.stacked[self.expert, own.start : own.stop, *columns]


def unstack_experts(name: str, tensor: Any) -> dict[str, Any]:
    """The tensors that `name` stands for. Any other tensor stands for itself."""
    if not (match := _STACKED.fullmatch(name)) or len(shape := shape_of(tensor)) != 3:
        return {name: tensor}
    experts, layers, suffix = match[1], match[2].split("_"), match[3] or ""
    size = shape[1] // len(layers)
    return {
        f"{experts}.{expert}.{layer}_proj.weight{suffix}": _ExpertRows(
            tensor, expert, range(place * size, (place + 1) * size)
        )
        for expert in range(shape[0])
        for place, layer in enumerate(layers)
    }
