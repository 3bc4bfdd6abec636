"""Recurrent states: under trees, in the prefix cache, through preemption, and in memory."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider.configs.cache_kind import CacheKind
from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from outrider.workers.distributed.groups import Group
from outrider.workers.kv_cache.sizing import GIB, fit_pools
from tests.support import tiny
from tests.support.engines import GREEDY, SEEDED, coordinator_of, make_engine, output_ids, step_of
from tests.support.hybrid_mtp import HybridWithMTP
from tests.support.scripted_drafter import scripted

FULL, RECURRENT = CacheKind.FULL, CacheKind.RECURRENT
NEXTN = {"speculative_algorithm": "NEXTN"}


@pytest.fixture(
    scope="module", params=["Qwen3_5", pytest.param("NemotronH", marks=pytest.mark.slow)]
)
def model(request, hybrids, tmp_path_factory):
    return HybridWithMTP(
        tmp_path_factory.mktemp("mtp"), request.param, hybrids[request.param]
    ).folder


@pytest.fixture(scope="module")
def cold(model):
    engine = make_engine(model, speculative_algorithm="NONE", disable_radix_cache=True)
    return lambda prompt, params: engine.generate(input_ids=prompt, sampling_params=params)


@pytest.mark.parametrize("family", tiny.HYBRIDS)
def test_the_last_sibling_at_every_depth(hybrids, tmp_path, family):
    folder, (prompt,) = hybrids[family], tiny.prompts(43)
    head, plain = tiny.save_random_head(tmp_path, folder), make_engine(folder)
    for params in (SEEDED, GREEDY):
        expected = plain.generate(input_ids=prompt, sampling_params=params)["output_ids"]
        result = scripted(folder, head, prompt + expected).generate(
            input_ids=prompt, sampling_params=params
        )
        assert (result["output_ids"], result["meta_info"]["spec_verify_ct"]) == (expected, 8)
    oracle = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = oracle(torch.tensor([prompt + expected])).logits[0, len(prompt) - 1 : -1]
    assert expected == logits.argmax(1).tolist()


@pytest.mark.parametrize(
    "flags", [NEXTN, {"speculative_algorithm": "NONE", "page_size": 1}], ids=["mtp", "plain"]
)
def test_conversations_resume_and_prompts_fork(model, cold, flags):
    engine, params = (
        make_engine(model, chunked_prefill_size=100, **flags),
        GREEDY | {"max_new_tokens": 100},
    )
    with torch.inference_mode():
        pool = step_of(engine).pools[RECURRENT]
        pool.states[:, 1:] = pool.conv[:, 1:] = torch.nan

    def cached_tokens(prompt):
        result = engine.generate(input_ids=prompt, sampling_params=params)
        assert result["output_ids"] == cold(prompt, params)["output_ids"]
        return result["meta_info"]["cached_tokens"]

    a, other, reply = tiny.prompts(270, 20, 20)
    answer = cold(a, params)["output_ids"]
    assert cached_tokens(a) == 0
    assert cached_tokens(a[:135] + other) == 128
    assert cached_tokens(a) == 256
    assert cached_tokens(a + answer + reply) == 320  # of 370
    assert cached_tokens(a[:-3] + reply) == 256  # a history that leaves the reasoning out
    assert coordinator_of(engine).pages(RECURRENT).held == 0


def test_a_shared_prefix_is_saved_at_its_fork_when_slots_are_few(model, cold):
    engine = make_engine(model, max_mamba_cache_size=6, chunked_prefill_size=400, **NEXTN)
    system, *questions = tiny.prompts(200, 150, 150, 150)
    hits = []
    for question in questions:
        result = engine.generate(input_ids=system + question, sampling_params=SEEDED)
        assert result["output_ids"] == cold(system + question, SEEDED)["output_ids"]
        hits.append(result["meta_info"]["cached_tokens"])
    assert hits[0] <= hits[1] < hits[2] == 192


@pytest.mark.parametrize("limit", [{"max_total_tokens": 150}, {"max_mamba_cache_size": 1}], ids=str)
def test_requests_that_do_not_fit_together(model, cold, limit):
    engine, prompts = make_engine(model, **NEXTN | limit), tiny.prompts(50, 55, 40, 5)
    results = engine.generate(input_ids=prompts, sampling_params=SEEDED)
    assert output_ids(results) == output_ids(cold(prompts, SEEDED))
    assert (coordinator_of(engine).counts().num_preemptions > 0) == ("max_total_tokens" in limit)


@pytest.mark.slow
def test_request_features_together_in_a_crowd(model, tmp_path):
    folder = tiny.with_thinking_tags(model, tmp_path)
    plain = make_engine(folder, speculative_algorithm="NONE", disable_radix_cache=True)
    crowded = {"max_total_tokens": 200, "page_size": 4, "speculative_ngram_merge": "on"}
    engine = make_engine(folder, **NEXTN | crowded)
    system, *questions = tiny.prompts(75, 2, 9, 5)
    prompts = [[*system, *question, tiny.THINK] for question in questions]
    budgets = [{"thinking_token_budget": 3, "priority": 1}, {"thinking_token_budget": 30}, {}]
    common = SEEDED | {"n": 2, "logit_bias": {tiny.END_THINK: -100}}
    params = [common | own for own in budgets]
    expected = plain.generate(None, params, prompts, prompt_logprobs=0)
    assert expected[0]["output_ids"][3] == expected[2]["output_ids"][30] == tiny.END_THINK
    params[2] |= {"prediction": expected[4]["output_ids"], "priority": -1}

    def run(extra, **return_params):
        results = engine.generate(None, [own | extra for own in params], prompts, **return_params)
        assert output_ids(results) == output_ids(expected)
        assert not any(coordinator_of(engine).pages(kind).held for kind in CacheKind)
        return [result["meta_info"] for result in results]

    def logprobs(metas):
        entries = (entry for meta in metas for entry in meta["prompt_logprobs"][1:])
        return [value["logprob"] for entry in entries for value in entry.values()]

    run({})
    assert run({})[4]["cached_tokens"] == 64
    assert run({"cache_salt": "mine"})[4]["cached_tokens"] == 0
    coordinator_of(engine).flush_cache()
    assert run({"cache_salt": "mine"})[4]["cached_tokens"] == 0
    reference = logprobs(result["meta_info"] for result in expected)
    assert logprobs(run({}, prompt_logprobs=0)) == pytest.approx(reference, abs=1e-3)
    assert coordinator_of(engine).counts().num_preemptions > 0


@pytest.mark.parametrize("page_size", [64, 256])
def test_a_request_at_the_context_limit_spares_the_next_rows_state(model, tmp_path, page_size):
    """The page tables are at least 1,024 tokens long, so a shorter context would not reach it."""
    folder = tiny.edited_copy(model, tmp_path, max_position_embeddings=1024)
    flags, prompts = {"page_size": page_size, "chunked_prefill_size": 512}, tiny.prompts(1000, 20)
    params = [GREEDY | {"max_new_tokens": 24}, GREEDY | {"max_new_tokens": 60}]
    with make_engine(folder, **NEXTN | flags) as engine:
        alone = engine.generate(input_ids=prompts[1], sampling_params=params[1])
        together = engine.generate(input_ids=prompts, sampling_params=params)
    assert together[1]["output_ids"] == alone["output_ids"]


def capacity_of_the_27b(room, **flags):
    settings = Settings(
        model_path="configs/shapes/qwen3.5-27b", load_format="dummy", mem_fraction_static=1, **flags
    )
    config = resolve(settings, Hardware(1, False))
    page_bytes = {FULL: 16 * 2**16, RECURRENT: config.model.recurrent.state_bytes}
    assert page_bytes[RECURRENT] == 144 * 2**20
    config = resolve(settings.model_copy(update={"device": "cpu"}), Hardware(0, False))
    num_pages = fit_pools(config, Group(), int(room * GIB), 0, 0, page_bytes).num_pages
    assert sum((num_pages[kind] + 1) * size for kind, size in page_bytes.items()) <= room * GIB
    return num_pages[RECURRENT]


def test_how_memory_is_divided():
    assert capacity_of_the_27b(19) == 63
    assert capacity_of_the_27b(19, mamba_full_memory_ratio=3) == 100
    assert capacity_of_the_27b(19, max_mamba_cache_size=7) == 7
    assert capacity_of_the_27b(19, max_total_tokens=16_000) == 127  # what the KV cannot use
    assert capacity_of_the_27b(0.3) == 1
    for room, flags in ((0.2, {}), (19, {"max_mamba_cache_size": 200})):
        with pytest.raises(ConfigError, match="no room"):
            capacity_of_the_27b(room, **flags)


def test_what_a_recurrent_model_cannot_do_is_refused(hybrids):
    for flags, cause in (
        ({"tp_size": 3, "device": "cpu"}, "2 key heads of the model's recurrent layers"),
        ({"enable_deterministic_inference": True}, "or recurrent layers"),
    ):
        with pytest.raises(ConfigError, match=cause):
            resolve(Settings(model_path=str(hybrids["Qwen3_5"]), **flags), Hardware(1, False))
