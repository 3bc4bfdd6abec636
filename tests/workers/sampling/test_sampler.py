"""Sampling from an LM head that is sharded over three ranks."""

import torch
import torch.distributed as dist

from outrider.configs.models.model_config import read_model_config
from outrider.kernels.sampling.sample import best_tokens
from outrider.kernels.sampling.topk_topp import find_cutoffs
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.layers.embedding import load_lm_head
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.sampling.sampler import sample
from outrider.workers.weights.checkpoint import Checkpoint
from tests.kernels.harness import int32, sampling_table
from tests.workers.ranks import SAME_PROCESS, run_on_ranks


def check_sampling(rank, target):
    group, sizes, gather = Group(dist.group.WORLD), [], Group.all_gather
    Group.all_gather = lambda self, x: sizes.append(x.numel()) or gather(self, x)
    weights = Checkpoint(target, torch.device("cpu"), torch.float32)
    context = LoadContext(read_model_config(target), weights, Groups(attention=group))
    lm_head = load_lm_head(context, 260)
    torch.manual_seed(0)
    table = sampling_table((0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (0.8, 20, 0.9, 0.0))
    rows, logits = int32([0, 1, 2]), torch.randn(3, 260).round()  # with ties across the shards

    for count, filters, num_sent in ((1, False, 9), (5, False, 45), (1, True, 3 * 87)):
        cutoffs = find_cutoffs(logits, rows, table) if filters else None
        actual = sample(lm_head, logits[:, lm_head.shard], rows, rows, table, count, filters)
        torch.testing.assert_close(actual, best_tokens(logits, rows, rows, table, count, cutoffs))
        assert sizes.pop() == num_sent

    # By its own logits rank 2 would choose token 259, and the others token 0.
    logits[:, 0], logits[:, 259] = 50, 50 + (1e-5 if rank == 2 else -1e-5)
    for filters in (False, True):
        assert (
            sample(lm_head, logits[:, lm_head.shard], rows, rows, table, 1, filters).tokens[0]
            == 259
        )


@SAME_PROCESS
def test_ranks_exchange_candidates_and_follow_one_decision(target):
    run_on_ranks(3, check_sampling, target)
