"""Shows a tensor that stacks all of a layer's experts as one tensor for each expert."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_STACKED = re.compile(r"(.*\.experts)\.(gate_up|up|down)_proj(_[a-z_]+)?")
# From a stacked tensor's suffix to its name within one expert's layer.
_PARTS = {
    None: "weight",
    "_scale": "weight_scale",
    "_scale_inv": "weight_scale_inv",
    # gpt-oss has these, the last two in MXFP4.
    "_bias": "bias",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
}


def shape_of(tensor: Any) -> tuple[int, ...]:
    """`tensor` is a torch tensor, or a slice of a safetensors file."""
    return tuple(tensor.shape if isinstance(tensor, Tensor) else tensor.get_shape())


@dataclass(frozen=True)
class _ExpertRows:
    """Reads as a slice of a safetensors file does."""

    stacked: Any  # [num_experts, rows, ...], or if transposed [num_experts, columns, rows]
    expert: int
    rows: range
    is_transposed: bool

    def get_shape(self) -> tuple[int, ...]:
        _, first, *rest = shape_of(self.stacked)
        if len(rest) == 2:  # a row in blocks
            return len(self.rows), rest[0] * rest[1]
        return (len(self.rows), first) if self.is_transposed else (len(self.rows), *rest)

    def __getitem__(self, part: Any) -> Tensor:
        rows, *columns = (slice(None),) if part is ... else part
        own = self.rows[rows]
        if self.is_transposed:
            span = self.stacked[self.expert, :, own.start : own[-1] + 1].T
        else:
            span = self.stacked[self.expert, own.start : own[-1] + 1]
        return (span.flatten(1) if span.ndim > 2 else span)[:: own.step, *columns]


def unstack_experts(name: str, tensor: Any, is_gpt_oss: bool) -> dict[str, Any]:
    """The tensors that `name` stands for. Any other tensor stands for itself.

    gpt-oss alternates the gate's and the up projection's rows, and transposes 16-bit weights.
    """
    match = _STACKED.fullmatch(name)
    if not (match and (part := _PARTS.get(match[3]))):
        return {name: tensor}
    shape = shape_of(tensor)
    if len(shape) != {"bias": 2, "weight_packed": 4}.get(part, 3):
        return {name: tensor}
    layers, is_transposed = match[2].split("_"), is_gpt_oss and part == "weight"
    count = len(layers)
    size = shape[1 + is_transposed] // count
    return {
        f"{match[1]}.{expert}.{layer}_proj.{part}": _ExpertRows(
            tensor,
            expert,
            range(n, count * size, count) if is_gpt_oss else range(n * size, (n + 1) * size),
            is_transposed,
        )
        for expert in range(shape[0])
        for n, layer in enumerate(layers)
    }
