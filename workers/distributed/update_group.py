"""The process group over which a trainer broadcasts weights. The trainer is its rank 0."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from outrider.configs.errors import RequestError
from outrider.workers.control import JoinGroup, TensorSpec


class UpdateGroup:
    def __init__(self, call: JoinGroup, rank: int, device: torch.device, seconds: float) -> None:
        """Returns once the trainer's store has been reached, and for Gloo every other member."""
        is_nccl = call.backend == "nccl"
        if is_nccl and device.type != "cuda":
            raise RequestError("the backend nccl needs GPUs: use gloo")
        self._device, timeout = device if is_nccl else torch.device("cpu"), timedelta(0, seconds)
        try:
            store: dist.Store = dist.TCPStore(
                call.address, call.port, call.world_size, False, timeout
            )
            # The keys under which trainers' copies of `init_process_group` meet: their own prefix,
            # and then torch's two.
            for prefix in (call.name, f"{call.name}/", f"{self._device.type}/"):
                store = dist.PrefixStore(prefix, store)
            backend: Any = dist.ProcessGroupNCCL if is_nccl else dist.ProcessGroupGloo
            self._backend = backend(store, call.rank_offset + rank, call.world_size, timeout)
        except RuntimeError as error:
            raise RequestError(f"cannot join the group {call.name}: {_cause(error)}") from None

    def receive(self, specs: list[TensorSpec]) -> dict[str, Tensor]:
        """One broadcast for each tensor, in order."""
        try:
            tensors = [
                torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=self._device)
                for spec in specs
            ]
            for work in [self._backend.broadcast(tensor, 0) for tensor in tensors]:
                work.wait()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
        except RuntimeError as error:
            raise RequestError(f"the broadcast broke off: {_cause(error)}") from None
        return {spec.name: tensor for spec, tensor in zip(specs, tensors, strict=True)}

    def close(self) -> None:
        self._backend.abort()


def _cause(error: RuntimeError) -> str:
    return str(error).partition("\n")[0]
