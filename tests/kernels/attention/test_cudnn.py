"""On a CPU, torch's own attention stands for cuDNN's, so all but that one call is tested."""

from dataclasses import replace

import pytest
import torch

from outrider.kernels.attention import cudnn
from outrider.kernels.attention.contiguous import contiguous_attention
from outrider.kernels.attention.metadata import HostLengths
from outrider.kernels.attention.options import AttentionOptions
from tests.kernels.attention.cases import check_attention
from tests.kernels.harness import DEVICE, TOLERANCE, random_metadata


@pytest.fixture
def calls(monkeypatch):
    """What cuDNN would plan for, call by call."""
    seen, attend = [], cudnn._attend

    def record(q, k, v, is_causal, scale):
        seen.append((is_causal, *((x.shape, x.stride()) for x in (q, k, v))))
        return attend(q, k, v, is_causal, scale)

    monkeypatch.setattr(cudnn, "_attend", record)
    return seen


@pytest.fixture
def small_pieces(monkeypatch):
    sizes = {"_QUERY_UNIT": 16, "_MAX_QUERIES": 64, "_BLOCKS": (128, 64, 32)}
    for name, size in sizes.items():
        monkeypatch.setattr(cudnn, name, size)


def check(num_queries, prefix_length):
    queries = torch.randn(num_queries, 4, 64).half()
    keys, values = torch.randn(2, prefix_length + num_queries, 2, 64).half()
    expected = torch.empty_like(queries)
    contiguous_attention.twin(queries, keys, values, None, AttentionOptions(0.2), expected)
    given = [x.to(DEVICE) for x in (queries, keys, values)]
    cudnn.cudnn_attention(*given, 0.2, out := torch.full_like(given[0], torch.nan))
    tolerance = TOLERANCE[torch.float16]
    torch.testing.assert_close(out.cpu(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize(("num_queries", "prefix_length"), [(64, 0), (21, 31), (150, 357)])
def test_the_pieces_add_up(num_queries, prefix_length):
    check(num_queries, prefix_length)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("max_queries", [40, 100])
def test_no_chunk_needs_a_new_plan(calls, max_queries):
    cudnn.plan_cudnn_attention(torch.empty(0, 4, 64).half().to(DEVICE), 2, max_queries, 400)
    planned = set(calls)
    for num_queries in (1, 16, 17, max_queries):
        for prefix_length in (0, 31, 32, 255, 400 - num_queries):
            check(num_queries, prefix_length)
    assert set(calls) == planned


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(8, 2, 128), (4, 1, 256)])
def test_long_chunks_of_a_paged_batch(calls, heads):
    metadata, num_slots = random_metadata([5, 3500, 0], [3, 1100, 600], 16)
    host = HostLengths(metadata.cu_seqlens.tolist(), metadata.prefix_lengths.tolist())
    layout = replace(metadata, host=host), num_slots
    check_attention(*layout, torch.bfloat16, heads, may_use_cudnn=True)
    assert [is_causal for is_causal, *_ in calls] == [True, False, False]
