"""The model that predicts a tree shape's accept length from a hit rate."""

import numpy as np
import pytest

from outrider.cluster.scheduler.speculation.accept_length import HIT_RATES, accept_lengths
from outrider.configs.speculative import tree_shape
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShape

SHAPES = {
    *tree_shape.TUNING_SHAPES,
    *tree_shape.NGRAM_SHAPES,
    *tree_shape.BLOCK_SHAPES,
    *tree_shape.BUDGET_SHAPES,
    *tree_shape.DEEP_BUDGET_SHAPES,
}


def test_one_guess_is_accepted_at_the_hit_rate():
    assert accept_lengths(TreeShape(1, 1, 2)) == pytest.approx(1 + HIT_RATES)
    assert set(accept_lengths(NO_SPECULATION)) == {1}


@pytest.mark.parametrize("shape", sorted(SHAPES - {NO_SPECULATION}, key=str), ids=str)
def test_lengths_rise_from_one_token_to_the_longest_path(shape):
    lengths = accept_lengths(shape)
    assert (lengths[0], lengths[-1]) == (1, min(shape.depth + 1, shape.size))
    assert (np.diff(lengths) > 0).all()


def test_a_budget_beats_even_trees_of_its_mean_size_but_not_of_its_width():
    small, budget, large = (
        np.array(accept_lengths(shape)[5:-5])
        for shape in (TreeShape(5, 2, 6), TreeShape(5, 2, 6, max_size=16), TreeShape(5, 2, 16))
    )
    assert (small < budget).all()
    assert (budget < large).all()


@pytest.mark.parametrize(
    ("shape", "measured"),
    [
        (TreeShape(3, 1, 4), 2.11),
        (TreeShape(4, 4, 8), 2.69),
        (TreeShape(5, 4, 16), 3.12),
        (TreeShape(2, 1, 2, max_size=4), 1.73),
        (TreeShape(3, 1, 3, max_size=8), 2.08),
    ],
    ids=str,
)
def test_it_predicts_the_bundled_heads_accept_lengths(shape, measured):
    """From a replay of 64 of the texts that it was fitted to, with a hit rate of 0.56."""
    predicted = np.interp(0.56, HIT_RATES, accept_lengths(shape))
    assert predicted == pytest.approx(measured, rel=0.04)
