"""An evicted prefix comes back from host memory, with the same output and the same acceptance."""

import pytest

from outrider.configs.errors import ConfigError
from outrider.workers.kv_cache import host_pool
from tests.support import tiny
from tests.support.engines import GREEDY, coordinator_of, make_engine, tokens_a_step
from tests.support.hybrid_mtp import HybridWithMTP

SMALL = {"max_total_tokens": 400, "max_running_requests": 2, "chunked_prefill_size": 100}
ON_HOST = {"enable_hierarchical_cache": True, "hicache_ratio": 8}


def ask(engine, prompt):
    return engine.generate(input_ids=prompt, sampling_params=GREEDY)


def hit_before_and_after_eviction(engine):
    prompt, *others = tiny.prompts(300, 330, 330, 330)
    cold, warm = ask(engine, prompt), ask(engine, prompt)
    for other in others:
        ask(engine, other)
    again = ask(engine, prompt)
    assert again["output_ids"] == warm["output_ids"] == cold["output_ids"]
    assert again["meta_info"]["spec_verify_ct"] == warm["meta_info"]["spec_verify_ct"]
    assert warm["meta_info"]["cached_tokens"] >= 256
    return warm, again


def check_comes_back(engine):
    warm, again = hit_before_and_after_eviction(engine)
    assert again["meta_info"]["cached_tokens"] == warm["meta_info"]["cached_tokens"]
    return again


def test_without_it_the_prefix_is_lost(target, head):
    _, again = hit_before_and_after_eviction(make_engine(target, head, **SMALL))
    assert again["meta_info"]["cached_tokens"] == 0


@pytest.mark.parametrize(
    "flags",
    [
        {"speculative_ngram_merge": "on"},
        {"kv_cache_dtype": "fp8", "page_size": 1},
        pytest.param({"tp_size": 2}, marks=pytest.mark.slow),
        pytest.param({"speculative_draft_placement": "dedicated"}, marks=pytest.mark.slow),
    ],
    ids=lambda flags: next(iter(flags)),
)
def test_with_the_drafts_part(target, head, flags, monkeypatch):
    monkeypatch.setattr(host_pool, "_BLOCK_BYTES", 200_000)  # several blocks, and several batches
    monkeypatch.setattr(host_pool, "_STAGING_BYTES", 50_000)
    is_local = not flags.keys() & {"tp_size", "speculative_draft_placement"}
    flags = flags if is_local else flags | {"device": "cpu"}
    with make_engine(target, head, **SMALL, **ON_HOST, **flags) as engine:
        assert tokens_a_step([check_comes_back(engine)]) > 1.2


@pytest.mark.parametrize("family", ["Gemma3", "DeepseekV3"])
def test_windows_and_mla(families, family):
    check_comes_back(make_engine(families[family], **SMALL, **ON_HOST))


def test_recurrent_states(hybrids, tmp_path):
    model = HybridWithMTP(tmp_path, "Qwen3_5", hybrids["Qwen3_5"]).folder
    flags = {"speculative_algorithm": "NEXTN", "max_mamba_cache_size": 3}
    check_comes_back(make_engine(model, **SMALL, **ON_HOST, **flags))


def test_a_flush_empties_it(target):
    engine, (prompt, other) = make_engine(target, **SMALL, **ON_HOST), tiny.prompts(300, 330)
    ask(engine, prompt)
    ask(engine, other)
    coordinator_of(engine).flush_cache()
    assert ask(engine, prompt)["meta_info"]["cached_tokens"] == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (ON_HOST | {"hicache_size": 1e5}, "does not fit"),
        (ON_HOST | {"disable_radix_cache": True}, "--disable-radix-cache turns off"),
        ({"hicache_size": 1}, "need --enable-hierarchical-cache"),
    ],
)
def test_refusals(target, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        make_engine(target, **flags)
