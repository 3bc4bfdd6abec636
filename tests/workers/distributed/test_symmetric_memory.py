import os
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from outrider.workers.distributed import symmetric_memory
from outrider.workers.distributed.groups import Group
from outrider.workers.runner.cuda_graphs import GraphPool
from tests.workers.ranks import SAME_PROCESS, run_on_ranks


def check_every_fault(rank):
    """torch's kernels need two GPUs, so Gloo stands in for them. Each fault is on rank 1 alone."""
    calls = []

    def two_shot(shared, *_):
        calls.append(shared.nbytes)
        dist.all_reduce(shared)
        return shared.add_(fault == "sums" and rank == 1 and shared.nbytes > 2**20)

    def rendezvous(*_):
        if fault == "sharing" and rank == 1:
            raise RuntimeError("no peer access")
        return SimpleNamespace(multicast_ptr=0)

    ops = SimpleNamespace(
        one_shot_all_reduce_copy=lambda shared, x, *_: two_shot(shared.copy_(x)).clone(),
        two_shot_all_reduce_=two_shot,
    )
    library = SimpleNamespace(empty=torch.empty, rendezvous=rendezvous)
    for fault in (None, "sums", "sharing", "nodes"):
        with (
            patch.object(symmetric_memory, "symmetric_memory", library),
            patch.object(torch.ops, "symm_mem", ops, create=True),
            patch("socket.gethostname", return_value=str(rank * (fault == "nodes"))),
        ):
            group = Group(dist.group.WORLD).with_symmetric_memory(torch.device("cpu"))
            calls.clear()
            for size in (3, 64, 2**16, 2**20 + 8):  # the first and the last do not fit
                total = group.all_reduce(torch.full((2, size), rank + 1.0))
                assert total.equal(torch.full((2, size), 3.0))
        assert calls == ([] if fault else [2**9, 2**19])


@SAME_PROCESS
def test_a_fault_on_one_rank_sends_all_back_to_the_process_group():
    run_on_ranks(2, check_every_fault)


def check_alone(rank, folder):
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(device := torch.device("cuda", 0))
    dist.init_process_group("nccl", f"file://{folder}/rendezvous", rank=rank, world_size=1)
    all_reduce = symmetric_memory.checked_all_reduce(dist.group.WORLD, device)
    assert not isinstance(all_reduce, str), all_reduce
    x = torch.zeros(8, 512, dtype=torch.bfloat16, device=device)
    graph, total = GraphPool().capture(lambda: all_reduce(x))
    x.normal_()
    graph.replay()
    assert total.equal(x)
    dist.destroy_process_group()


@pytest.mark.gpu
def test_torchs_kernel_runs_in_a_graph(tmp_path):
    torch.multiprocessing.spawn(check_alone, (tmp_path,))
