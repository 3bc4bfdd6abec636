"""A simulated accept length holds on average, for any drafter and kind of cache."""

import pytest

from tests.support.engines import GREEDY, make_engine, tokens_a_step

LONG = GREEDY | {"max_new_tokens": 200}


def simulating(target, head, mean, **settings):
    flags = {"load_format": "dummy", "speculative_simulated_accept_length": mean}
    return make_engine(target, head, **flags, **settings)


@pytest.mark.parametrize(("mean", "expected"), [(1, 1), (2.6, 2.6), (4, 4), (9, 5)])
def test_the_mean_holds_up_to_the_trees_depth(target, head, mean, expected):
    engine = simulating(target, head, mean)
    results = engine.generate(["Once", "Twice upon"], LONG)
    assert tokens_a_step(results) == pytest.approx(expected, rel=0.03)
    assert tokens_a_step(engine.generate(["Once"], LONG | {"speculative": False})) < 1.01


def test_with_recurrent_layers(hybrids):
    flags = {"speculative_algorithm": "NEXTN", "hf_overrides": {"mtp_num_hidden_layers": 1}}
    engine = simulating(hybrids["Qwen3_5"], None, 3, **flags)
    assert tokens_a_step(engine.generate(["Once"], LONG)) == pytest.approx(3, rel=0.03)
