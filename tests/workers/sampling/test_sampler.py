"""Sampling from an LM head that is sharded over three ranks."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from outrider.kernels.sampling.sample import best_tokens
from outrider.kernels.sampling.topk_topp import find_cutoffs
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.layers.embedding import ParallelLMHead
from outrider.workers.messages import Filters, SamplerParams
from outrider.workers.sampling.sampler import sample
from tests.kernels.harness import int32, sampling_table
from tests.workers.models.forward import kept_quantized
from tests.workers.ranks import SAME_PROCESS, run_on_ranks

VOCAB_SIZE = 1001


def check_sampling(rank, target):
    group, sizes, gather = Group(dist.group.WORLD), [], Group.all_gather
    Group.all_gather = lambda self, x: sizes.append(x.numel()) or gather(self, x)
    context = kept_quantized(target, Groups(attention=group), device=torch.device("cpu"))
    lm_head = ParallelLMHead(torch.empty(0), VOCAB_SIZE, context)
    torch.manual_seed(0)
    table = sampling_table((0.0, 0, 1.0, 0.0), (1.0, 0, 1.0, 0.0), (0.8, 64, 0.9, 0.01))
    rows = int32([0, 1, 2, 2])
    logits = torch.randn(4, VOCAB_SIZE).round(decimals=1)  # with ties across the shards
    logits[3, :100] += 9  # so that the filters leave two shards no token

    def num_sent(lm_head, count, filters):
        cutoffs = find_cutoffs(logits, rows, table) if filters else None
        sizes.clear()
        actual = sample(lm_head, logits[:, lm_head.shard], rows, rows, table, count, filters)
        torch.testing.assert_close(actual, best_tokens(logits, rows, rows, table, count, cutoffs))
        return sum(sizes) // len(rows)

    assert [num_sent(lm_head, 1, filters) for filters in Filters] == [3, 128 + 3, 334]
    assert num_sent(lm_head, 5, Filters.NONE) == 15
    invariant = replace(lm_head, context=replace(context, batch_invariant=True))
    assert num_sent(invariant, 1, Filters.SMALL_TOP_K) == 334

    # By its own logits rank 2 would choose the last token, and the others token 0.
    logits[:, 0], logits[:, -1] = 50, 50 + (1e-5 if rank == 2 else -1e-5)
    for filters in Filters:
        best = sample(lm_head, logits[:, lm_head.shard], rows, rows, table, 1, filters)
        assert best.tokens[0] == VOCAB_SIZE - 1


@SAME_PROCESS
def test_ranks_exchange_candidates_and_follow_one_decision(target):
    run_on_ranks(3, check_sampling, target)


@pytest.mark.parametrize(
    ("params", "filters"),
    [
        ({"temperature": 1}, Filters.NONE),
        ({"temperature": 0, "top_p": 0.9}, Filters.NONE),
        ({"temperature": 1, "top_k": 64, "top_p": 0.9}, Filters.SMALL_TOP_K),
        ({"temperature": 1, "top_k": 65}, Filters.ANY),
        ({"temperature": 1, "top_p": 0.9}, Filters.ANY),
        ({"temperature": 1, "min_p": 0.1}, Filters.ANY),
    ],
)
def test_the_filters_that_a_request_needs(params, filters):
    assert SamplerParams(0, **params).filters == filters
