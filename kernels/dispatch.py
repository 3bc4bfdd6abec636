"""Every operation has a Triton kernel for the GPU and a torch twin for the CPU.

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


@cache
def has_large_shared_memory(device: torch.device) -> bool:
    """As much as an H100's, which the deepest pipelines need. The interpreter has no limit."""
    if device.type != "cuda":
        return True
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.shared_memory_per_block_optin >= 227 * 1024
