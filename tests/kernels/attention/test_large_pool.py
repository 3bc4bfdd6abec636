from dataclasses import replace

import pytest
import torch

from outrider.kernels.attention.metadata import PageTable
from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.attention.paged import paged_attention
from outrider.kernels.attention.rope import rope_and_store
from outrider.kernels.speculative.accept import Accepted
from outrider.kernels.speculative.compact_kv import compact
from outrider.workers.batch.forward_batch import ForwardBatch
from tests.kernels.harness import copy_to, int32, random_metadata, random_tree


@pytest.mark.gpu
def test_a_request_in_the_top_pages_of_a_pool_past_2_to_the_31():
    metadata, num_slots = random_metadata([100], [8], 16, random_tree(1, 8).ancestors.flatten())
    small = torch.randn(1, 2, num_slots, 8, 128).half()
    qkv, cos_sin = torch.randn(8, 32, 128).half(), torch.rand(200, 2, 64)
    accepted = Accepted(int32([[0, 2, 3, 7]]), int32([[0] * 4]), int32([4]))

    def run(kv, metadata, device):
        metadata, x, table, path = copy_to((metadata, qkv, cos_sin, accepted), device)
        batch = ForwardBatch.locate(8, metadata)
        x = x.clone()  # stands for the projection, which the positions must be older than
        queries = rope_and_store(x, batch.positions, batch.slots, table, kv[0], None)
        out = queries.new_empty(queries.shape)
        paged_attention(queries, kv[0], metadata, AttentionOptions(128**-0.5), out)
        compact(kv, batch.slots[None], path)
        return out.cpu(), kv[:, :, -num_slots:].cpu()

    num_below = 2**31 // (8 * 128) + 16  # so that the keys alone pass 2^31 elements
    large = torch.empty(1, 2, num_below + num_slots, 8, 128, dtype=torch.half, device="cuda")
    large[:, :, num_below:] = small
    raised = replace(metadata, table=PageTable(metadata.table.pages + num_below // 16, 16))
    actual, expected = run(large, raised, "cuda"), run(small, metadata, "cpu")
    torch.testing.assert_close(actual, expected, atol=4e-3, rtol=4e-3)
