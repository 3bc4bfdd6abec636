from dataclasses import replace

import pytest
import torch

from outrider.kernels.attention import metadata as metadata_module
from outrider.kernels.attention.contiguous import RotaryParts, contiguous_attention
from outrider.kernels.attention.metadata import HostLengths
from outrider.kernels.attention.options import AttentionOptions
from tests.kernels.attention.cases import check_attention
from tests.kernels.harness import DEVICE, TOLERANCE, random_metadata


@pytest.mark.parametrize(("head_dim", "window"), [(128, None), (128, 70), (256, 9)])
def test_long_chunks_among_short_ones(monkeypatch, head_dim, window):
    monkeypatch.setattr(metadata_module, "_LONG_CHUNK", 40)
    metadata, num_slots = random_metadata([9, 201, 0, 30, 3], [2, 140, 40, 39, 1], 16, offset=3)
    host = HostLengths(metadata.cu_seqlens.tolist(), metadata.prefix_lengths.tolist())
    metadata = replace(metadata, host=host)
    long_chunks, runs = metadata.by_length
    assert [chunk.tokens for chunk in long_chunks] == [slice(5, 145), slice(145, 185)]
    assert [(len(run), run.max_queries) for run in runs] == [(1, 2), (2, 39)]
    check_attention(
        metadata, num_slots, torch.float16, (4, 2, head_dim), window, has_sinks=window == 70
    )


@pytest.mark.parametrize(
    "dims", [(32, 16, 16), pytest.param((128, 64, 128), marks=pytest.mark.gpu)]
)
def test_mlas_views_and_shared_rotary_key(dims):
    nope_dim, rotary_dim, value_dim = dims
    queries, rotary_keys = torch.randn(300, 3, nope_dim + rotary_dim), torch.randn(370, 1, 96)
    formed = torch.randn(370, 2, nope_dim + value_dim)

    def attend(function, device):
        q, kv, rope = (x.to(device, torch.float16) for x in (queries, formed, rotary_keys))
        out = q.new_zeros(301, 3, value_dim)  # the last token and the first head are not its own
        rotary = RotaryParts(q[:, 1:, nope_dim:], rope[..., -rotary_dim:])
        keys, values = kv.tensor_split([nope_dim], dim=2)
        function(q[:, 1:, :nope_dim], keys, values, rotary, AttentionOptions(0.1), out[:-1, 1:])
        return out.cpu()

    actual, expected = (
        attend(contiguous_attention.kernel, DEVICE),
        attend(contiguous_attention.twin, "cpu"),
    )
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[torch.float16], rtol=0)
