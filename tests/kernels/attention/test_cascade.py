import pytest
import torch

from outrider.kernels.attention import bundles, cascade, paged_tiling
from outrider.kernels.gemm.fp8_weights import E4M3
from tests.kernels.attention.cases import check_attention
from tests.kernels.harness import DEVICE, copy_to, random_metadata, random_tree

# Each sequence's length, the sequence whose pages it begins with, and how many of them.
FORKS = [
    (200, 0, 0),
    (150, 1, 0),
    (190, 0, 11),
    (30, 0, 1),
    (160, 1, 9),
    (140, 0, 8),
    (0, 6, 0),
    (180, 0, 11),
]


@pytest.fixture(autouse=True)
def _short_prefixes(monkeypatch):
    monkeypatch.setattr(bundles, "_MIN_SHARED", 64)


def forked(tree_size, forks=FORKS):
    ancestors = random_tree(len(forks), tree_size).ancestors.flatten()
    lengths = [length for length, _, _ in forks]
    metadata, num_slots = random_metadata(lengths, [tree_size] * len(forks), 16, ancestors)
    pages, rows = metadata.table.pages, metadata.rows
    for row, (_, parent, count) in zip(rows, forks, strict=True):
        pages[row, :count] = pages[rows[parent], :count]
    return metadata, num_slots


def test_bundles_have_their_longest_common_prefix():
    metadata, _ = forked(1)
    metadata.table.pages[metadata.rows[3]] = metadata.table.pages[metadata.rows[0]]  # stale entries
    members, lengths = bundles.find_bundles(copy_to(metadata, DEVICE), 3, 16)
    assert members[[0, 1, 3, 5, 7]].tolist() == [
        [0, 2, 5],
        [1, 4, -1],
        [3, -1, -1],
        [0, 2, 5],
        [7, -1, -1],
    ]
    assert lengths.tolist() == [128, 144, 128, 0, 144, 128, 0, 0]


@pytest.mark.parametrize(("tree_size", "num_programs"), [(1, 3), (20, 2)])
def test_shared_and_own_keys_merge(monkeypatch, tree_size, num_programs):
    monkeypatch.setattr(cascade, "_NUM_PROGRAMS", num_programs)
    monkeypatch.setattr(paged_tiling, "_PROGRAMS_TO_FILL_GPU", 16)
    check_attention(*forked(tree_size), torch.float16, heads=(3, 1, 128), has_sinks=tree_size == 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tree_size", "heads", "kv_dtype"),
    [
        (1, (32, 8, 128), None),
        (8, (32, 8, 128), E4M3),
        (4, (24, 4, 128), None),
        (1, (16, 2, 128), E4M3),
    ],
)
def test_real_sizes(tree_size, heads, kv_dtype):
    forks = [(1500 + n, n % 3, 0 if n < 3 or n % 7 == 0 else 90 - n % 4) for n in range(70)]
    check_attention(*forked(tree_size, forks), torch.bfloat16, heads, kv_dtype=kv_dtype)
