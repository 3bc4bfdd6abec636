import random
from collections import Counter

import pytest
import torch

from outrider.kernels.attention import paged, paged_tiling
from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.attention.split_plan import TileSizes, plan_splits
from tests.kernels.attention.cases import check_attention
from tests.kernels.harness import DEVICE, copy_to, random_metadata, random_tree

LLAMA = TileSizes(num_kv_heads=8, group=4, pairs=16, num_programs=256)


def items_of(prefix_lengths, counts, sizes=LLAMA):
    """The items that have work, each with its number: (number, sequence, tile, split, splits)."""
    metadata = copy_to(random_metadata(prefix_lengths, counts, 1024)[0], DEVICE)
    plan = plan_splits(metadata, sizes, sum(counts), None).tolist()
    return [
        (number, seq, tile, *rest)
        for number, (seq, tile, *rest) in enumerate(plan)
        if tile * sizes.pairs < counts[seq] * sizes.group
    ]


def splits_of(*arguments):
    return {seq: count for _, seq, _, _, count in items_of(*arguments)}


def test_a_long_context_among_short_ones_gets_most_of_the_programs():
    splits = splits_of([1000] * 31 + [100_000], [1] * 32)
    assert splits.pop(31) == 25
    assert set(splits.values()) == {1}


def test_a_short_turn_in_a_padded_batch_fills_the_gpu():
    assert splits_of([16_000, 0, 0, 0], [8, 0, 0, 0]) == {0: 16}


def test_lengths_that_are_nearly_equal_are_split_alike():
    assert set(splits_of([8000 + 20 * n for n in range(16)], [1] * 16).values()) == {2}


@pytest.mark.parametrize("seed", range(6))
def test_every_split_of_every_tile_is_planned_once(seed):
    rng, sizes = random.Random(seed), LLAMA._replace(num_programs=64)
    counts = [rng.choice([0, 1, 4, 5]) for _ in range(rng.randint(3, 6))] + [1]
    items = items_of([int(10 ** rng.uniform(0, 5)) for _ in counts], counts, sizes)
    splits = {seq: count for _, seq, _, _, count in items}
    assert Counter(item[1:4] for item in items) == Counter(
        (seq, tile, split)
        for seq, count in enumerate(counts)
        for tile in range(-(-count // 4))
        for split in range(splits[seq])
    )
    # The merge finds a tile's partial results by these numbers.
    firsts = {(seq, tile): number for number, seq, tile, split, _ in items if not split}
    for number, seq, tile, split, count in items:
        assert number == firsts[seq, tile] + split
        assert count == 1 or number < sizes.max_split_items


@pytest.mark.parametrize("is_tree", [True, False])
def test_attention_with_some_sequences_split(monkeypatch, is_tree):
    monkeypatch.setattr(paged_tiling, "_PROGRAMS_TO_FILL_GPU", 16)
    counts = [3] * 4 if is_tree else [2, 40, 0, 1]
    ancestors = random_tree(4, 3).ancestors.flatten() if is_tree else None
    layout = random_metadata([7, 500, 0, 330], counts, 16, ancestors, offset=0 if is_tree else 2)
    check_attention(*layout, torch.float16, (4, 2, 128), has_sinks=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, torch.float8_e4m3fn])
@pytest.mark.parametrize("num_seqs", [2, 5, 20, 36])
def test_uneven_batches_at_every_tiling_of_a_real_model(num_seqs, kv_dtype):
    lengths = [3000, *torch.randint(300, (num_seqs - 1,)).tolist()]
    layout = random_metadata(
        lengths, [2] * num_seqs, 16, random_tree(num_seqs, 2).ancestors.flatten()
    )
    check_attention(*layout, torch.bfloat16, (32, 8, 128), kv_dtype=kv_dtype)


def test_later_layers_reuse_the_plan(monkeypatch):
    monkeypatch.setattr(paged_tiling, "_PROGRAMS_TO_FILL_GPU", 4)
    metadata, num_slots = random_metadata([400, 1, 2, 3], [1] * 4, 16)
    given = torch.randn(4, 2, 128).half(), torch.randn(2, num_slots, 1, 128).half(), metadata
    queries, kv, metadata = copy_to(given, DEVICE)
    first, second = torch.zeros_like(queries), torch.ones_like(queries)
    for out in (first, second):
        paged.paged_attention.kernel(queries, kv, metadata, AttentionOptions(0.1), out)
    (plan,) = metadata.split_plans.values()
    assert plan[0, 3] == 4
    assert first.equal(second)
