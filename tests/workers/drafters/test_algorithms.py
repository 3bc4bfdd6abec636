"""Every algorithm under everything that the engine does."""

import itertools
import logging

import pytest
import torch

from outrider.configs.errors import ConfigError
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShape
from outrider.workers.messages import StepCost
from tests.support import tiny
from tests.support.draft_heads import DIALECTS
from tests.support.engines import (
    GREEDY,
    SEEDED,
    config_of,
    coordinator_of,
    make_engine,
    output_ids,
    tokens_a_step,
    verify_steps,
)

ALGORITHMS = ["eagle", "eagle-mapped", "eagle3-merged", "standalone", "standalone-merged", "ngram"]
HOT = GREEDY | {"temperature": 12, "sampling_seed": 1}  # the noise makes even a random head right
SHARED = tiny.prompts(40)[0]
PROMPTS = [*tiny.prompts(1, 130, 17), SHARED * 2, [*SHARED, 1], [*SHARED[:32], 2]]
PARAMS = [params | {"max_new_tokens": 24} for params in (GREEDY, SEEDED, HOT)]


@pytest.fixture(scope="module")
def drafts(target, head, tmp_path_factory):
    """`make_engine`'s arguments for each of ALGORITHMS."""
    folder, merged = tmp_path_factory.mktemp("drafts"), {"speculative_ngram_merge": "on"}
    eagle = DIALECTS["eagle"].save(folder / "eagle")
    torch.save(list(range(255, 50, -1)), folder / "map.pt")
    last_layer = dict.fromkeys(tiny.tensor_names(target, "model.layers.3."))
    smaller = tiny.edited_copy(target, folder / "smaller", last_layer, num_hidden_layers=3)
    return {
        "eagle": {"head": eagle},
        "eagle-mapped": {"head": eagle, "speculative_token_map": folder / "map.pt"},
        "eagle3-merged": {"head": head} | merged,
        "standalone": {"head": smaller},
        "standalone-merged": {"head": smaller, "speculative_algorithm": "standalone"} | merged,
        "ngram": {"speculative_algorithm": "NGRAM"},
    }


def answers(engine):
    return [r for p in PARAMS for r in engine.generate(input_ids=PROMPTS, sampling_params=p)]


@pytest.fixture(scope="module")
def plain(target):
    return output_ids(answers(make_engine(target)))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_tokens_equal_plain_decodings(target, drafts, plain, name):
    results = answers(make_engine(target, **drafts[name]))
    assert output_ids(results) == plain
    assert tokens_a_step(results) > 1.1
    assert any(result["meta_info"]["cached_tokens"] for result in results)


@pytest.mark.parametrize(
    "name", [pytest.param("eagle", marks=pytest.mark.slow), "standalone-merged", "ngram"]
)
def test_self_tuning_preemption_and_every_change_of_shape(target, drafts, plain, monkeypatch, name):
    engine = make_engine(target, shape=None, max_total_tokens=200, page_size=4, **drafts[name])
    assert output_ids(answers(engine)) == plain
    coordinator, tree_shapes = (
        coordinator_of(engine),
        config_of(engine).tree_shapes.max_rows,
    )

    first_step = coordinator.num_steps  # which depends on the step costs that were measured

    def any_shape(load):
        fitting = [shape for shape, max_rows in tree_shapes.items() if max_rows >= load.num_rows]
        return fitting[(coordinator.num_steps - first_step) ** 2 // 23 % len(fitting)]

    monkeypatch.setattr(coordinator.tuner, "choose", any_shape)
    assert output_ids(answers(engine)) == plain
    assert coordinator.counts().num_preemptions > 0


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("eagle-mapped", {"tp_size": 2}),
        pytest.param("standalone-merged", {"tp_size": 2}, marks=pytest.mark.slow),
        pytest.param("ngram", {"tp_size": 2, "attn_dp_size": 2}, marks=pytest.mark.slow),
        ("standalone-merged", {"speculative_draft_placement": "dedicated"}),
    ],
)
def test_several_ranks_accept_what_one_does(target, drafts, plain, name, layout):
    one = answers(make_engine(target, device="cpu", **drafts[name]))
    with make_engine(target, device="cpu", **drafts[name] | layout) as engine:
        several = answers(engine)
    assert (output_ids(several), verify_steps(several)) == (plain, verify_steps(one))


@pytest.mark.parametrize(
    "layout",
    [
        {},
        pytest.param(
            {"speculative_draft_placement": "dedicated", "device": "cpu"}, marks=pytest.mark.slow
        ),
    ],
)
def test_a_model_drafting_for_itself_is_accepted_whenever_it_drafts(target, monkeypatch, layout):
    engine, chain = make_engine(target, target, None, page_size=4, **layout), TreeShape(3, 1, 4)
    coordinator, steps = coordinator_of(engine), []
    monkeypatch.setattr(coordinator.tuner, "observe", lambda *step: steps.append(step))

    def run(prompt, is_off, max_new_tokens):
        """The mean accept length of each step with drafted trees, and how many steps caught up."""
        first = coordinator.num_steps
        steps.clear()
        monkeypatch.setattr(
            coordinator.tuner,
            "choose",
            lambda _: NO_SPECULATION if is_off(coordinator.num_steps - first) else chain,
        )
        params = SEEDED | {"max_new_tokens": max_new_tokens}
        result = engine.generate(input_ids=prompt, sampling_params=params)
        pairs = itertools.pairwise(steps)
        lengths = {now[2] for before, now in pairs if before[0] == now[0] == chain and now[1]}
        return result, lengths, sum(step[3] for step in steps)

    assert run(SHARED, lambda step: 4 <= step < 20, 70)[1:] == ({4}, 1)
    # Pages that were cached while it was off, and more of them than one step catches up on.
    prompt = tiny.prompts(150, seed=1)[0]
    assert run(prompt, lambda _: True, 5)[1:] == (set(), 0)
    result, *found = run(prompt, lambda _: False, 40)
    assert (result["meta_info"]["cached_tokens"], *found) == (148, {4}, 3)
    assert run(prompt, lambda _: False, 40)[1:] == ({4}, 0)


def test_an_ngram_branch_goes_past_the_draft_heads_depth(target, head, tmp_path):
    # Without attention the next token follows from the last, so greedy decoding comes to a loop.
    names = [name for name in tiny.tensor_names(target, "model") if "o_proj" in name]
    looping = tiny.edited_copy(target, tmp_path, {name: torch.zeros(48, 96) for name in names})
    alone, merged = (
        make_engine(looping, head, (2, 4, 16), speculative_ngram_merge=merge).generate(
            input_ids=[[7]], sampling_params=GREEDY | {"max_new_tokens": 200}
        )
        for merge in ("off", "on")
    )
    assert output_ids(merged) == output_ids(alone)
    assert tokens_a_step(alone) < 3.1
    assert tokens_a_step(merged) > 5


@pytest.mark.parametrize("shape", [(4, 3, 10), None])
def test_a_useless_draft_gets_one_warning(target, head, drafts, caplog, monkeypatch, shape):
    # Costs under which speculation is worth a try, as it may not be for so small a model.
    monkeypatch.setattr(
        "outrider.cluster.core.uniproc_executor.step_costs",
        lambda _, config: [StepCost(s, 1, 1 + s.depth / 10) for s in config.tree_shapes.max_rows],
    )
    for draft, count in ((head, 0), (drafts["eagle"]["head"], 1)):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "outrider"):
            engine = make_engine(target, draft, shape)
            for _ in range(2):
                engine.generate(input_ids=PROMPTS, sampling_params=GREEDY)
        assert caplog.text.count("tokens a step. The draft may be for another model") == count


@pytest.mark.parametrize("topk", [17, 65])
def test_ngram_refuses_too_large_a_top_k(target, topk):
    with pytest.raises(ConfigError, match=f"topk is {topk}; the most is 16"):
        make_engine(target, shape=(None, topk, None), speculative_algorithm="NGRAM")
