"""What an RL trainer does: it changes the weights, and broadcasts them on a group of its own."""

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed import distributed_c10d as c10d

from tests.support import tiny

GROUP = "slime-pp_0"
_TIMEOUT = timedelta(seconds=60)


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def perturbed(source, folder, seed=1):
    torch.manual_seed(seed)
    noisy = {name: x * (1 + 0.2 * torch.randn_like(x)) for name, x in tensors_of(source).items()}
    return tiny.edited_copy(source, folder, noisy)


class Trainer:
    """`call(route, **fields)` reaches the engine, and returns once that has answered."""

    def __init__(self, call, num_ranks):
        self._call, self._thread = call, ThreadPoolExecutor(1)
        listener = socket.create_server(("127.0.0.1", 0))
        port, size = listener.getsockname()[1], 1 + num_ranks
        place = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
        group = {"world_size": size, "group_name": GROUP, "backend": "gloo"}
        with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            joined = self._thread.submit(call, "init_weights_update_group", **place, **group)
            store = dist.TCPStore(
                "127.0.0.1", port, size, True, _TIMEOUT, master_listen_fd=listener.detach()
            )
            # RL frameworks reach into torch like this, as their default group is the trainer's.
            store = dist.PrefixStore(GROUP, store)
            self._group, _ = c10d._new_process_group_helper(
                size, 0, [], dist.Backend("gloo"), store, GROUP, timeout=_TIMEOUT
            )
            c10d._world.pg_group_ranks[self._group] = {rank: rank for rank in range(size)}
            joined.result()

    def send(self, tensors, fault=None, **fields):
        """With a `fault`, it is called in place of the last broadcast."""
        specs = {
            "names": list(tensors),
            "dtypes": [str(x.dtype).removeprefix("torch.") for x in tensors.values()],
            "shapes": [list(x.shape) for x in tensors.values()],
        }
        route = "update_weights_from_distributed"
        answer = self._thread.submit(self._call, route, **specs, group_name=GROUP, **fields)
        for tensor in list(tensors.values())[: -1 if fault else None]:
            dist.broadcast(tensor, 0, self._group)
        if fault:
            fault()
        return answer.result()

    def close(self):
        if self._group is not None:
            with contextlib.suppress(RuntimeError):
                dist.destroy_process_group(self._group)
        self._group = None  # which closes its connections


def in_buckets(tensors, count=3):
    items = list(tensors.items())
    return [dict(items[first::count]) for first in range(count)]
