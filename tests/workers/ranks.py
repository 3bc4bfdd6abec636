"""Runs a function on several CPU ranks, which have a gloo process group on loopback."""

import multiprocessing
import os
import tempfile

import pytest
import torch
import torch.distributed as dist

SAME_PROCESS = pytest.mark.xdist_group("ranks")  # so that these tests share one fork server


def run_on_ranks(world_size, function, *arguments):
    """Calls `function(rank, *arguments)` on each rank. Raises if any of them does."""
    # The ranks are forked from one server, so that torch and transformers are imported only once.
    multiprocessing.set_forkserver_preload(["tests.workers.models.forward"])
    with tempfile.TemporaryDirectory() as folder:
        given = (world_size, folder, function, arguments)
        torch.multiprocessing.start_processes(_rank, given, world_size, start_method="forkserver")


def _rank(rank, world_size, folder, function, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=world_size)
    function(rank, *arguments)
    dist.destroy_process_group()
