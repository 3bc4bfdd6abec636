"""The tuner against a simulated device and draft, with no clock."""

import random
from collections import deque

import pytest

from outrider.cluster.scheduler.speculation.tuner import Load, TreeShapeTuner
from outrider.configs.speculative.tree_shape import (
    NO_SPECULATION,
    TUNING_SHAPES,
    TreeShape,
    TreeShapeSet,
)
from outrider.workers.messages import StepCost

TREE_SHAPES = TreeShapeSet({shape: min(2048 // shape.size, 256) for shape in TUNING_SHAPES})


def seconds(shape, num_rows):
    """An 8B model on an H100, roughly: 200 nodes are free, and every further one is paid for."""
    return (max(5.7, 0.024 * num_rows * shape.size) + 0.02 * num_rows + 0.35 * shape.depth) / 1000


COSTS = [
    StepCost(s, n, seconds(s, n))
    for s, most in TREE_SHAPES.max_rows.items()
    for n in range(1, most + 1)
]


def draw_accept_length(shape, hit_rate, rng):
    """Not the tuner's own model: a depth has its share of the nodes, each with the same odds."""
    width, run = (shape.size - 1) / max(shape.depth, 1), 1
    while run <= shape.depth and rng.random() < 1 - (1 - hit_rate) ** width**0.3:
        run += 1
    return run


def speed(tuner, num_rows, hit_rate, num_steps=1500):
    rng, in_flight = random.Random(0), deque()
    drafted, num_tokens, elapsed = NO_SPECULATION, 0, 0
    for _ in range(num_steps):
        shape = tuner.choose(Load(num_rows))
        verified, drafted = min(shape, drafted, key=lambda s: s.size), shape
        count = sum(draw_accept_length(verified, hit_rate, rng) for _ in range(num_rows))
        num_tokens, elapsed = num_tokens + count, elapsed + seconds(shape, num_rows)
        in_flight.append((shape, num_rows, count))
        if len(in_flight) == 2:
            tuner.observe(*in_flight.popleft())
    return num_tokens / elapsed


def fixed(shape):
    return TreeShapeTuner(TreeShapeSet({shape: 256}), [])


@pytest.mark.parametrize("num_rows", [1, 8, 64, 256])
@pytest.mark.parametrize("hit_rate", [0.0, 0.4, 0.75])
def test_it_is_near_the_best_fixed_shape_and_never_much_under_plain(num_rows, hit_rate):
    tuned = speed(TreeShapeTuner(TREE_SHAPES, COSTS), num_rows, hit_rate)
    others = [speed(fixed(shape), num_rows, hit_rate, 600) for shape in TUNING_SHAPES]
    assert tuned > 0.9 * max(others)
    assert tuned > 0.97 * others[0]


def test_it_backs_off_and_comes_back():
    tuner = TreeShapeTuner(TREE_SHAPES, COSTS)
    for num_rows, hit_rate, speculates in [
        (1, 0.7, True),
        (1, 0.0, False),  # the text gets hard
        (1, 0.7, True),
        (256, 0.5, False),  # load rises
        (2, 0.5, True),
    ]:
        speed(tuner, num_rows, hit_rate)
        assert (tuner.shape.depth > 0) == speculates


@pytest.mark.parametrize(("num_rows", "num_steps"), [(1, 35), (8, 10), (64, 3)])
def test_a_useless_draft_is_dropped_soon_after_the_start(num_rows, num_steps):
    tuner = TreeShapeTuner(TREE_SHAPES, COSTS)
    assert tuner.choose(Load(num_rows)).depth
    speed(tuner, num_rows, 0.0, num_steps)
    assert tuner.choose(Load(num_rows)) == NO_SPECULATION


@pytest.mark.parametrize("is_ngram", [False, True])
def test_an_ngram_drafter_is_given_time_for_the_text_to_repeat(is_ngram):
    steep = [StepCost(c.shape, c.num_rows, 1 + 0.15 * c.shape.size) for c in COSTS]
    tuner = TreeShapeTuner(TREE_SHAPES, steep, is_ngram=is_ngram)
    speed(tuner, 1, 0.0, 30)
    assert (tuner.choose(Load(1)).depth > 0) == is_ngram


def test_one_bad_step_of_a_burst_counts_for_little():
    tuner = TreeShapeTuner(TREE_SHAPES, COSTS)
    speed(tuner, 1, 0.7)
    before = tuner.hit_rate
    tuner.observe(tuner.shape, 64, 64)
    assert before - 0.1 < tuner.hit_rate < before


@pytest.mark.parametrize(("num_requests", "speculates"), [(1, True), (64, False)])
def test_a_prediction_brings_speculation_back_unless_it_is_one_of_many(num_requests, speculates):
    tuner = TreeShapeTuner(TREE_SHAPES, COSTS)
    speed(tuner, num_requests, 0.0, 100)
    assert tuner.shape == NO_SPECULATION
    tuner.expect_hits(num_requests)
    tuner.choose(Load(num_requests))
    assert (tuner.shape.depth > 0) == speculates


def test_long_contexts_make_a_tree_pay_unless_they_are_shared():
    slopes = {shape: (2e-9 * shape.size, 4e-8) for shape in TUNING_SHAPES}
    tuner = TreeShapeTuner(
        TREE_SHAPES, [StepCost(c.shape, c.num_rows, c.seconds, *slopes[c.shape]) for c in COSTS]
    )
    tuner.hit_rate = 0.3
    short, long = 200 * 256, 200 * 16_000
    assert tuner.choose(Load(200, short, short)) == NO_SPECULATION
    assert tuner.choose(Load(200, long, long)).depth
    assert tuner.choose(Load(200, long, 16_000)) == NO_SPECULATION


def test_sampled_requests_get_smaller_trees_where_noise_is_slow():
    costs = [
        StepCost(c.shape, c.num_rows, c.seconds, sampling_seconds=1e-4 * c.shape.size)
        for c in COSTS
    ]
    tuner = TreeShapeTuner(TREE_SHAPES, costs)
    assert tuner.choose(Load(8, num_sampled_rows=8)).size < tuner.choose(Load(8)).size


def test_a_tree_fills_the_time_that_the_host_takes_but_not_one_pause():
    tuner = TreeShapeTuner(TREE_SHAPES, COSTS)
    tuner.hit_rate = 0.3
    tuner.observe_host(1.0)
    assert tuner.choose(Load(256)) == NO_SPECULATION
    for _ in range(10):
        tuner.observe_host(seconds(TreeShape(3, 1, 4), 256))
    assert tuner.choose(Load(256)) == TreeShape(3, 1, 4)


def test_a_node_budget_is_chosen_only_where_requests_can_trade():
    even, shared = TreeShape(3, 1, 2), TreeShape(3, 1, 2, max_size=4)
    shapes = TreeShapeSet(dict.fromkeys((NO_SPECULATION, even, shared), 8))
    tuner = TreeShapeTuner(shapes, [StepCost(shape, 1, 1.0) for shape in shapes.max_rows])
    loads = (Load(8), Load(7), Load(8, needs_even_trees=True))
    assert [tuner.choose(load) for load in loads] == [shared, even, even]
