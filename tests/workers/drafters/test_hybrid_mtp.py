"""The MTP layers of models that have recurrent layers."""

import pytest
import torch

from outrider.configs.cache_kind import CacheKind
from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from outrider.workers.drafters import levels
from tests.support import tiny
from tests.support.engines import (
    GREEDY,
    SEEDED,
    config_of,
    coordinator_of,
    make_engine,
    output_ids,
    record_calls,
    step_of,
    tokens_a_step,
    verify_steps,
)
from tests.support.hybrid_mtp import HybridWithMTP

NEXTN = {"speculative_algorithm": "NEXTN"}
PROMPTS = tiny.prompts(5, 130, 50, 1)


@pytest.fixture(scope="module")
def models(hybrids, tmp_path_factory):
    return {n: HybridWithMTP(tmp_path_factory.mktemp(n), n, each) for n, each in hybrids.items()}


def answers(engine, params=(GREEDY, SEEDED) * 2):
    with engine:
        results = engine.generate(input_ids=PROMPTS, sampling_params=list(params))
        assert not any(coordinator_of(engine).pages(kind).held for kind in CacheKind)
    return results


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_every_node_has_the_references_logits(models, monkeypatch, family):
    model, (prompt,) = models[family], tiny.prompts(70)
    engine = make_engine(model.folder, None, (3, 3, 10), disable_cuda_graph=True, **NEXTN)
    logits = record_calls(monkeypatch, step_of(engine).draft_runner.drafter, "logits")
    frontiers = record_calls(monkeypatch, levels, "grow")
    text = prompt + engine.generate(input_ids=prompt, sampling_params=GREEDY)["output_ids"]
    engine.generate(input_ids=prompt, sampling_params=GREEDY | {"max_new_tokens": 20})

    paths = [text[: int(step_of(engine).requests.lengths[0]) + 1]]
    for depth in range(3):
        for path, actual in zip(paths, logits[depth - 3], strict=True):
            expected = model.draft_logits(path, depth)
            torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-5)
        frontier = frontiers[depth - 3]
        children = zip(frontier.sources[0].tolist(), frontier.tokens[0].tolist(), strict=True)
        paths = [[*paths[source], token] for source, token in children]


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_output_equals_plain_decodings(hybrids, models, family):
    plain = answers(make_engine(hybrids[family]))
    for shape, merge in (((3, 1, 4), "off"), ((4, 3, 10), "on")):
        flags = NEXTN | {"speculative_ngram_merge": merge}
        results = answers(make_engine(models[family].folder, None, shape, **flags))
        assert output_ids(results) == output_ids(plain)
        assert tokens_a_step(results) > 1.2


def test_it_speculates_with_no_flag_if_the_checkpoint_has_the_layer(hybrids, models):
    def algorithm(folder, **flags):
        draft = resolve(Settings(model_path=str(folder), **flags), Hardware(0, False)).draft
        return draft and draft.algorithm

    for family, model in models.items():
        assert algorithm(model.folder) == "NEXTN"
        assert algorithm(model.folder, speculative_draft_model_path=str(model.folder)) == "NEXTN"
        assert algorithm(model.folder, speculative_algorithm="NONE") is None
        assert algorithm(hybrids[family]) is None
    with pytest.raises(ConfigError, match="has recurrent layers, which only a target may have"):
        algorithm(hybrids["Qwen3_5"], speculative_draft_model_path=str(hybrids["Qwen3_5"]))


def test_self_tuning_with_grammars_penalties_and_logprobs(hybrids, models):
    params = [GREEDY | {"frequency_penalty": 0.5}, {"regex": "[a-f]{70}", "temperature": 0}] * 2

    def run(folder):
        with make_engine(folder) as engine:
            options = {"return_logprob": True, "logprob_start_len": 0}
            results = engine.generate(input_ids=PROMPTS, sampling_params=params, **options)
            assert config_of(engine).tree_shapes.is_fixed == (folder in hybrids.values())
        metas = (result["meta_info"] for result in results)
        entries = (m["input_token_logprobs"][1:] + m["output_token_logprobs"] for m in metas)
        return output_ids(results), [entry[0] for each in entries for entry in each]

    (tokens, logprobs), expected = run(models["Qwen3_5"].folder), run(hybrids["Qwen3_5"])
    assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=2e-4))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("Qwen3_5Moe", {"tp_size": 2, "ep_size": 2}),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ("Qwen3Next", {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}),
                ("NemotronH", {"tp_size": 2}),
                ("Qwen3_5", {"speculative_draft_placement": "dedicated"}),
            )
        ),
    ],
    ids=["ep 2", "dp attention", "tp 2", "dedicated"],
)
def test_tokens_and_acceptance_equal_one_ranks(models, family, flags):
    expected, results = (
        answers(make_engine(models[family].folder, device="cpu", **NEXTN | own))
        for own in ({}, flags)
    )
    assert output_ids(results) == output_ids(expected)
    assert verify_steps(results) == verify_steps(expected)


@pytest.mark.gpu
def test_an_lm_head_in_fp8_drafts_about_as_well(models, monkeypatch):
    def accept_length():
        return tokens_a_step(
            answers(make_engine(models["Qwen3_5"].folder, dtype="float16", **NEXTN))
        )

    rounded = accept_length()
    monkeypatch.setattr("outrider.workers.drafters.checkpoint.supports_fp8", lambda _: False)
    assert rounded > 0.9 * accept_length() > 1.2
