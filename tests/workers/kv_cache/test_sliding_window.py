"""Sliding-window layers in a KV pool of their own."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from outrider.configs.cache_kind import CacheKind
from outrider.configs.engine import Hardware, resolve
from outrider.configs.settings import Settings
from outrider.workers.distributed.groups import Group
from outrider.workers.kv_cache.sizing import GIB, fit_pools
from tests.support import tiny
from tests.support.engines import (
    GREEDY,
    SEEDED,
    coordinator_of,
    make_engine,
    output_ids,
    step_of,
    verify_steps,
)

WINDOW = CacheKind.SLIDING_WINDOW
# The windowed layers get room for one request, which is far less than any of them is long.
TIGHT = {"swa_full_tokens_ratio": 0.01, "chunked_prefill_size": 12, "page_size": 3}


@pytest.fixture(scope="module", params=["Gemma3", "Mistral"])
def model(request, families, tmp_path_factory):
    if request.param in families:
        return families[request.param]
    return tiny.save_target(tmp_path_factory.mktemp("mistral"), "Mistral", sliding_window=8)


def assert_greedy(model, prompts, results):
    """Each output is transformers' greedy continuation, which one pass over the text shows."""
    oracle = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    for prompt, output in zip(prompts, output_ids(results), strict=True):
        logits = oracle(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        assert (len(output), output) == (40, logits.argmax(1).tolist())


def test_requests_far_longer_than_the_windowed_pool(model):
    engine, prompts = make_engine(model, model, **TIGHT), tiny.prompts(200, 90, 150, 5)
    runner, coordinator = step_of(engine), coordinator_of(engine)
    assert runner.pools[WINDOW].kv.shape[2] < 70
    assert sum(len(pool.kv) for pool in runner.pools.values()) == 4
    with torch.inference_mode():
        runner.pools[WINDOW].kv.fill_(torch.nan)

    results = engine.generate(input_ids=prompts, sampling_params=GREEDY)
    assert_greedy(model, prompts, results)
    assert coordinator.pages().held == coordinator.pages(WINDOW).held == 0


def test_a_preempted_request_gets_its_window_back(model):
    flags = TIGHT | {"swa_full_tokens_ratio": 1, "max_total_tokens": 150}
    engine, prompts = make_engine(model, model, **flags), tiny.prompts(30, 30, 20, 5)
    results, coordinator = (
        engine.generate(input_ids=prompts, sampling_params=GREEDY),
        coordinator_of(engine),
    )
    assert_greedy(model, prompts, results)
    assert coordinator.counts().num_preemptions > 0
    assert coordinator.pages().held == coordinator.pages(WINDOW).held == 0


def test_a_conversation_is_resumed_from_its_last_window_alone(model):
    engine, (prompt, other) = make_engine(model, model, **TIGHT), tiny.prompts(200, 200)
    longer = prompt + engine.generate(input_ids=prompt, sampling_params=GREEDY)["output_ids"]
    for text, is_cached in ((longer, True), (other, False), (longer, False)):
        result = engine.generate(input_ids=text, sampling_params=GREEDY)
        assert_greedy(model, [text], [result])
        assert result["meta_info"]["cached_tokens"] == (237 if is_cached else 0)


@pytest.mark.parametrize(
    "flags",
    [
        {"tp_size": 2},
        pytest.param({"speculative_draft_placement": "dedicated"}, marks=pytest.mark.slow),
    ],
    ids=["tp 2", "dedicated"],
)
def test_other_layouts_give_one_ranks_tokens(families, flags):
    model, prompts = families["Gemma3"], tiny.prompts(120, 30)
    expected = make_engine(model, model).generate(input_ids=prompts, sampling_params=SEEDED)
    with make_engine(model, model, device="cpu", **TIGHT | flags) as engine:
        results = [engine.generate(input_ids=prompt, sampling_params=SEEDED) for prompt in prompts]
    assert output_ids(results) == output_ids(expected)
    assert verify_steps(results) == verify_steps(expected)


def test_a_window_that_no_request_outgrows_needs_no_pool(model):
    assert list(step_of(make_engine(model, context_length=8)).pools) == [CacheKind.FULL]


@pytest.mark.parametrize(
    ("slot_bytes", "gib", "ratio", "context", "window", "share"),
    [
        pytest.param((80_000, 420_000), 20, None, 8192, 512, 0.5, id="five layers in six"),
        pytest.param((80_000, 420_000), 20, 0.8, 8192, 512, 0.8, id="a ratio given"),
        pytest.param((80_000, 420_000), 16, None, 131_072, 512, 0.12, id="one whole context first"),
        pytest.param((4_000, 130_000), 50, None, 32_768, 512, 0.28, id="every layer"),
        pytest.param((80, 420), 50, None, 8192, 512, 1, id="more memory than is of use"),
        pytest.param((25_000, 25_000), 20, None, 8192, 128, 0.125, id="a short window"),
    ],
)
def test_how_memory_is_divided(families, slot_bytes, gib, ratio, context, window, share):
    settings = Settings(
        model_path=str(families["Gemma3"]), mem_fraction_static=1, swa_full_tokens_ratio=ratio
    )
    config = replace(resolve(settings, Hardware(0, False)), context_length=context)
    config = replace(config, model=replace(config.model, windows=(window, None)))
    page_bytes = {CacheKind.FULL: 16 * slot_bytes[0], WINDOW: 16 * slot_bytes[1]}
    capacity = fit_pools(config, Group(), gib * GIB, 0, 0, page_bytes)
    pools = list(capacity.num_pages.values())
    used = sum((count + 1) * 16 * size for count, size in zip(pools, slot_bytes, strict=True))
    assert used <= gib * GIB
    assert capacity.max_length == context
    assert pools[1] / pools[0] == pytest.approx(share, abs=0.01)
