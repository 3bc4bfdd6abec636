"""Dispatch by device: each operation has a Triton kernel and a *twin*, its plain torch version.

CPUs serve with the twins, and the tests hold each kernel to its twin.

This folder has no __init__.py on purpose: with one, it would hide Hugging Face's `kernels`
package from any process started in the repository root, and transformers would fail to import.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, Generic, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


class Op(Generic[P, R]):
    """Picks an implementation by the device of the first argument, which is always a tensor."""

    def __init__(self, kernel: Callable[P, R], twin: Callable[P, R]) -> None:
        self.kernel = kernel
        self.twin = twin

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        first: Any = args[0]
        return (self.kernel if first.is_cuda else self.twin)(*args, **kwargs)


_HOPPER_SHARED_BYTES = 227 * 1024


def is_nvidia(device: torch.device) -> bool:
    """torch calls AMD's GPUs "cuda" too."""
    return device.type == "cuda" and not torch.version.hip


@cache
def shared_memory_bytes(device: torch.device) -> int:
    """The most that one program can have. The interpreter stands for an H100."""
    if device.type != "cuda":
        return _HOPPER_SHARED_BYTES
    properties: Any = torch.cuda.get_device_properties(device)
    if is_nvidia(device):
        return properties.shared_memory_per_block_optin
    return properties.shared_memory_per_block


def has_large_shared_memory(device: torch.device) -> bool:
    """True with an H100's 227 KiB, which the deepest pipelines need."""
    return shared_memory_bytes(device) >= _HOPPER_SHARED_BYTES


def supports_fp8(device: torch.device) -> bool:
    """True on Ada, Hopper and later GPUs. AMD's MI300 has an FP8 format of its own."""
    return is_nvidia(device) and torch.cuda.get_device_capability(device) >= (8, 9)
