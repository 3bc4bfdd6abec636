"""The step under a scripted drafter, so that a test decides what is accepted."""

import itertools
from functools import partial

import pytest
import torch
import triton

from outrider.configs.cache_kind import CacheKind
from outrider.configs.speculative.tree_shape import TreeShape, TreeShapeSet
from outrider.workers.messages import (
    SCRATCH_PAGE,
    Chunk,
    NewPages,
    NewRequest,
    SamplerParams,
    StepPlan,
    StepSize,
)
from outrider.workers.runner.cuda_graphs import GraphPool
from outrider.workers.runner.warmup import compile_in_parallel, eager_sizes
from tests.support import tiny
from tests.support.engines import GREEDY, SEEDED, make_engine, record_calls, worker_of
from tests.support.scripted_drafter import scripted

SHAPE = TreeShape(4, 3, 10)
PROMPT = tiny.prompts(13)[0]


def first_rows_kv(engine, length):
    runner = worker_of(engine).runner
    pool = runner.pools[CacheKind.FULL]
    return pool.kv[:, :, pool.table.slots(0, torch.arange(length, device=pool.kv.device))]


@pytest.fixture(scope="module")
def plain(target):
    return make_engine(target, disable_radix_cache=True)


@pytest.mark.parametrize("params", [GREEDY, SEEDED], ids=["greedy", "seeded"])
@pytest.mark.parametrize("page_size", [1, 16])
def test_the_last_sibling_at_every_depth(target, head, plain, page_size, params):
    expected = plain.generate(input_ids=PROMPT, sampling_params=params)["output_ids"]
    engine = scripted(target, head, PROMPT + expected, page_size=page_size)
    result = engine.generate(input_ids=PROMPT, sampling_params=params)
    assert result["output_ids"] == expected
    assert result["meta_info"]["spec_verify_ct"] == 8  # 39 tokens after the first, 5 at a time
    length = len(PROMPT) + 39
    torch.testing.assert_close(
        first_rows_kv(engine, length), first_rows_kv(plain, length), atol=1e-4, rtol=0
    )


def test_a_prompts_last_mlp_runs_for_one_token_unless_all_are_read(monkeypatch, target):
    engine = make_engine(target, disable_radix_cache=True, disable_cuda_graph=True)
    sizes = record_calls(monkeypatch, worker_of(engine).runner.target.layers[-1].mlp, "down_proj")
    ask = partial(engine.generate, input_ids=PROMPT, sampling_params=GREEDY | {"max_new_tokens": 1})
    assert ask()["output_ids"] == ask(return_logprob=True, logprob_start_len=0)["output_ids"]
    assert list(map(len, sizes)) == [1, len(PROMPT)]


def summary(result):
    meta = result["meta_info"]
    return result["text"], result["output_ids"], meta["finish_reason"], meta["completion_tokens"]


def test_stopping_among_the_accepted_tokens(target, head, plain):
    tokens = plain.generate(input_ids=PROMPT, sampling_params=SEEDED)["output_ids"]
    engine, stop = scripted(target, head, PROMPT + tokens), tokens[8]
    assert tokens.index(stop) == 8
    for limit in range(1, 14):
        params = SEEDED | {"max_new_tokens": limit, "stop_token_ids": [stop]}
        result = engine.generate(input_ids=PROMPT, sampling_params=params)
        assert summary(result) == summary(plain.generate(input_ids=PROMPT, sampling_params=params))
        assert result["output_ids"] == tokens[: min(limit, 9)]
        assert result["meta_info"]["finish_reason"]["type"] == ("stop" if limit >= 9 else "length")


def test_a_drafted_end_token_that_is_rejected(target, head, plain):
    params = GREEDY | {"ignore_eos": False}
    expected = plain.generate(input_ids=PROMPT, sampling_params=params)
    assert len(expected["output_ids"]) > 10
    engine = scripted(target, head, [tiny.EOS] * 60)
    assert summary(engine.generate(input_ids=PROMPT, sampling_params=params)) == summary(expected)


def five_rows(worker):
    """Prefills five rows with four pages each, and returns the plan that decodes them."""
    rows = [6, 1, 4, 0, 3]
    new_requests = [NewRequest(row, SamplerParams(seed=row, temperature=row % 2)) for row in rows]
    new_pages = [NewPages(row, 0, list(range(4 * row + 1, 4 * row + 5))) for row in rows]
    chunks = [Chunk(row, 0, tiny.prompts(5 + row, seed=row)[0], None) for row in rows]
    worker.launch(
        StepPlan(0, SHAPE, new_requests, {CacheKind.FULL: new_pages}, [], chunks)
    ).result()
    return StepPlan(1, SHAPE, [], {}, rows, [])


@pytest.mark.gpu
def test_a_padded_graph_touches_only_its_rows_and_never_syncs(target, head):
    worker = worker_of(make_engine(target, head))
    eager = worker_of(make_engine(target, head, disable_cuda_graph=True))
    pools = (worker.runner.pools[CacheKind.FULL].kv, worker.runner.draft_runner.kv)
    with torch.inference_mode():
        for pool in pools:
            pool.normal_()
    plan = five_rows(worker)
    worker.graphs.smallest_for = lambda *_: StepSize(SHAPE, 8)
    before = [pool.clone() for pool in pools]

    torch.cuda.set_sync_debug_mode("error")
    try:
        launched = worker.launch(plan)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert launched.size == StepSize(SHAPE, 8)
    assert launched.result() == eager.launch(five_rows(eager)).result()
    for pool, old in zip(pools, before, strict=True):
        pages = set(
            ((pool != old).any(0).any(0).flatten(1).any(1).nonzero() // 16).flatten().tolist()
        )
        assert {(page - 1) // 4 for page in pages - {SCRATCH_PAGE}} == set(plan.tree_rows)


@pytest.mark.gpu
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("record", [compile_in_parallel, lambda work: GraphPool().capture(work)])
@torch.inference_mode()
def test_a_failed_capture_leaves_the_gpu_usable(record, error):
    def fail():
        torch.ones(8, device="cuda")
        raise error

    with pytest.raises(error):
        record(fail)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    graph, twos = GraphPool().capture(lambda: torch.ones(8, device="cuda") * 2)
    graph.replay()
    assert twos.tolist() == [2] * 8


def test_padding_changes_no_result(target, head):
    larger = StepSize(SHAPE, 8, 7, 64, 64)  # as a graph's would be
    padded, exact = (
        worker_of(make_engine(target, head, disable_cuda_graph=True)) for _ in range(2)
    )
    padded.graphs.smallest_for = lambda *_: larger
    plan = five_rows(padded)
    five_rows(exact)
    for _ in range(4):
        launched = padded.launch(plan)
        assert launched.size == larger
        assert launched.result() == exact.launch(plan).result()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("algorithm", "shape"), [("EAGLE3", (3, 1, 4)), ("EAGLE3", None), ("STANDALONE", None)]
)
def test_no_kernel_compiles_once_it_is_ready(tmp_path, monkeypatch, algorithm, shape):
    # Sizes that no other test has compiled for.
    target = tiny.save_target(
        tmp_path, head_dim=128, hidden_size=96, num_attention_heads=8, max_position_embeddings=4096
    )
    head = tiny.save_random_head(tmp_path / "head", target)
    if algorithm == "STANDALONE":  # which the tuner will switch off, and then probe
        head = tiny.save_target(tmp_path / "small", head_dim=64, num_attention_heads=4)
    sizes = {"max_running_requests": 48, "max_total_tokens": 50_000, "chunked_prefill_size": 2048}
    sizes["speculative_ngram_merge"] = "on"
    engine, compiled = make_engine(target, head, shape, dtype="bfloat16", page_size=8, **sizes), []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **what: compiled.append(what["repr"])
    )
    for seed, (count, length) in enumerate(
        itertools.product((1, 5, 18, 48), (1, 7, 90, 1100, 3000))
    ):
        prompts = tiny.prompts(*[length] * min(count, 12_000 // length), seed=seed)
        engine.generate(input_ids=prompts, sampling_params=SEEDED | {"max_new_tokens": 6})
    engine.generate(input_ids=tiny.prompts(9, 9), sampling_params=GREEDY | {"max_new_tokens": 3000})
    host_features = {"presence_penalty": 1, "regex": "[a-z]{50}"}
    for count in (1, 5, 48):
        engine.generate(["a"] * count, host_features, return_logprob=True, top_logprobs_num=5)
    assert compiled == []


def test_start_up_has_a_step_for_a_lone_prompt_even_if_the_shape_is_fixed():
    sizes = eager_sizes(TreeShapeSet({TreeShape(3, 1, 4): 8}), 8, 2048, is_sharded=False)
    assert (0, 1) in {(size.num_trees, size.num_chunks) for size in sizes}
