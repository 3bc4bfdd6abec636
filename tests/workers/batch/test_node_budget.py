import pytest
import torch

from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from outrider.configs.speculative import shape_selection
from outrider.configs.speculative.tree_shape import TreeShape, TreeShapeSet
from outrider.kernels.speculative.tree import Candidates, select
from outrider.workers.batch.node_budget import NodeBudget
from tests.support import block_drafts, tiny
from tests.support.engines import (
    GREEDY,
    SEEDED,
    coordinator_of,
    make_engine,
    output_ids,
    record_calls,
    tokens_a_step,
    verify_steps,
)

CPU, WIDTH, SHAPE = torch.device("cpu"), 6, TreeShape(4, 3, 3, max_size=10)
PROMPTS = tiny.prompts(5, 9, 70, 13, 21, 8)
PARAMS = [GREEDY, SEEDED, GREEDY | {"temperature": 3.0, "sampling_seed": 1}] * 2


def chains(budget, rows, *hit_rates):
    """A chain for each row, each of whose guesses has the same probability."""
    chain = Candidates.chain(torch.ones(len(rows), WIDTH - 1))
    scores = torch.tensor(hit_rates).log()[:, None] * torch.arange(1, WIDTH)
    budget.store_scores(rows, chain._replace(scores=scores), WIDTH)
    return select(rows, chain, WIDTH)


def test_the_likeliest_nodes_are_verified_and_padding_gets_none():
    budget, rows = NodeBudget(8, WIDTH, CPU), torch.tensor([3, 0, 5, 8], dtype=torch.int32)
    trees = chains(budget, rows, 0.1, 0.9, 0.5, 1.0)
    nodes = budget.choose(rows, trees, 3, is_even=False)
    assert nodes.counts.tolist() == [1, 6, 4, 1]
    numbered = torch.arange(4 * WIDTH).view(4, WIDTH)
    assert nodes.gather(numbered)[nodes.indices][nodes.is_verified].equal(
        numbered[nodes.is_verified]
    )
    assert budget.choose(rows, trees, 3, is_even=True).counts.tolist() == [3] * 4


def test_nodes_move_from_a_drafter_that_is_sure_and_wrong_until_its_request_ends():
    budget, rows = NodeBudget(2, WIDTH, CPU), torch.tensor([0, 1], dtype=torch.int32)
    trees = chains(budget, rows, 0.8, 0.4)
    first = nodes = budget.choose(rows, trees, 3, is_even=False)
    for _ in range(70):
        budget.calibrate(rows, nodes.cut(trees), torch.tensor([1, nodes.counts[1]]))
        nodes = budget.choose(rows, trees, 3, is_even=False)
    assert (first.counts.tolist(), nodes.counts.tolist()) == ([5, 1], [1, 5])
    budget.reset(rows.long())
    assert budget.choose(rows, trees, 3, is_even=False).counts.equal(first.counts)


@pytest.fixture
def budgeted(monkeypatch):
    """Makes engines whose every step has a node budget."""
    for name in ("TUNING_SHAPES", "BLOCK_SHAPES"):
        monkeypatch.setattr(shape_selection, name, ())

    def make(target, head, shape=SHAPE, **settings):
        for name in ("BUDGET_SHAPES", "DEEP_BUDGET_SHAPES"):
            monkeypatch.setattr(shape_selection, name, (shape,))
        monkeypatch.setattr("outrider.cluster.core.uniproc_executor.step_costs", lambda *_: [])
        monkeypatch.setattr(TreeShapeSet, "is_fixed", True)
        engine = make_engine(target, head, shape=None, speculative_node_budget=True, **settings)
        assert coordinator_of(engine).tuner.shape.max_size
        return engine

    return make


def test_it_changes_no_token_and_takes_fewer_steps_than_even_trees(target, head, budgeted):
    plain = make_engine(target).generate(input_ids=PROMPTS, sampling_params=PARAMS)
    even = make_engine(target, head, (4, 3, 3)).generate(input_ids=PROMPTS, sampling_params=PARAMS)
    engine = budgeted(target, head, enable_nan_detection=True)
    results = engine.generate(input_ids=PROMPTS, sampling_params=PARAMS)
    assert output_ids(results) == output_ids(plain)
    assert sum(verify_steps(results)) < sum(verify_steps(even))
    drafts = [
        r["meta_info"]["spec_draft_token_num"] / r["meta_info"]["spec_verify_ct"] for r in results
    ]
    assert min(drafts) < 2 < max(drafts)


def test_a_tree_that_is_only_its_root_is_no_miss_of_the_drafter(
    target, head, budgeted, monkeypatch
):
    engine = budgeted(target, head)
    steps = record_calls(monkeypatch, engine._client.executor, "results")
    engine.generate(input_ids=PROMPTS, sampling_params=PARAMS)
    sizes = [size for (result,) in steps for size in result.tree_sizes]
    num_counted = coordinator_of(engine)._acceptance.num_trees_by_depth.total()
    assert 0 < num_counted <= sum(size > 1 for size in sizes) < len(sizes)


@pytest.mark.parametrize("family", ["Gemma3", "DeepseekV3"])
def test_windows_mla_and_the_ngram_branch(families, budgeted, family):
    model, params = families[family], GREEDY | {"max_new_tokens": 24}
    plain = make_engine(model).generate(input_ids=PROMPTS, sampling_params=params)
    engine = budgeted(
        model, model, speculative_algorithm="STANDALONE", speculative_ngram_merge="on"
    )
    assert output_ids(engine.generate(input_ids=PROMPTS, sampling_params=params)) == output_ids(
        plain
    )


def test_the_ngram_branch_makes_a_tree_wider_than_its_chain(target, head, budgeted):
    plain = make_engine(target).generate(input_ids=PROMPTS, sampling_params=PARAMS)
    params = [GREEDY | {"prediction": plain[0]["output_ids"]}, *PARAMS[1:]]
    engine = budgeted(target, head, TreeShape(1, 1, 2, max_size=8), speculative_ngram_merge="on")
    results = engine.generate(input_ids=PROMPTS, sampling_params=params)
    assert output_ids(results) == output_ids(plain)
    assert tokens_a_step(results[:1]) > 3


def test_a_block_drafters_budget_is_as_deep_as_its_block(target, tmp_path, budgeted):
    config = block_drafts.z_lab("DFlashDraftModel")
    folder = block_drafts.Drafter(config).save(tmp_path)
    engine = budgeted(target, folder, TreeShape(15, 2, 4, max_size=16))
    shape = coordinator_of(engine).tuner.shape
    assert (shape.depth, shape.size) == (block_drafts.BLOCK - 1, 4)
    plain = make_engine(target).generate(input_ids=PROMPTS, sampling_params=PARAMS)
    results = engine.generate(input_ids=PROMPTS, sampling_params=PARAMS)
    assert output_ids(results) == output_ids(plain)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"speculative_ngram_merge": "on"}, "(2,1,2 of 4) (3,1,3 of 8) (5,2,6 of 16)"),
        ({"speculative_ngram_merge": "off"}, "(2,1,2 of 3) (3,1,3 of 4) (5,2,6 of 16)"),
        ({"speculative_algorithm": "NGRAM"}, "(7,1,2 of 8) (15,2,4 of 16)"),
    ],
)
def test_a_budget_is_no_wider_than_the_drafter_can_fill(target, head, flags, expected):
    if "speculative_algorithm" not in flags:
        flags |= {"speculative_draft_model_path": str(head)}
    settings = Settings.parse({"model_path": str(target), "speculative_node_budget": True} | flags)
    shapes = resolve(settings, Hardware(0, False)).tree_shapes.max_rows
    assert " ".join(str(shape) for shape in shapes if shape.max_size) == expected


def test_penalties_grammars_and_logprobs_get_even_trees(target, head, budgeted):
    params = [
        GREEDY | {"repetition_penalty": 1.5},
        {"regex": "[a-f]{20}", "temperature": 0},
        SEEDED,
    ]

    def rows(engine):
        results = engine.generate(None, params * 2, PROMPTS, return_logprob=True)
        return [row[:2] for each in results for row in each["meta_info"]["output_token_logprobs"]]

    expected = [
        [pytest.approx(value, abs=1e-4), token] for value, token in rows(make_engine(target))
    ]
    assert rows(budgeted(target, head)) == expected


def test_what_needs_even_trees_is_refused(target, hybrids):
    flags = {"speculative_algorithm": "NGRAM", "speculative_node_budget": True}
    for model, shape in ((hybrids["Qwen3Next"], None), (target, (3, 1, 4))):
        with pytest.raises(ConfigError, match="--speculative-node-budget is not supported"):
            make_engine(model, shape=shape, **flags)
