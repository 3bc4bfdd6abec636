"""Speculation never changes the output, whatever else the engine is doing."""

import itertools
import random
import subprocess
import sys
import weakref
from collections import Counter

import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from outrider.cluster import Engine
from outrider.configs.errors import ConfigError, OutriderError, RequestError
from outrider.configs.speculative.tree_shape import TUNING_SHAPES
from tests.support import tiny
from tests.support.engines import (
    GREEDY,
    SEEDED,
    coordinator_of,
    make_engine,
    output_ids,
    record_calls,
    step_of,
    tokens_a_step,
    worker_of,
)

PROMPTS = tiny.prompts(1, 15, 16, 17, 33, 100)
MIXED = [GREEDY, SEEDED, GREEDY | {"temperature": 1, "sampling_seed": -1}] * 2


@pytest.fixture(scope="module")
def plain(target):
    return make_engine(target, disable_radix_cache=True)


@pytest.fixture(scope="module")
def solo_runs(plain):
    return [
        plain.generate(input_ids=prompt, sampling_params=params)["output_ids"]
        for prompt, params in zip(PROMPTS, MIXED, strict=True)
    ]


def assert_no_page_is_held(engine):
    counts = coordinator_of(engine).pages()
    assert (counts.held, counts.free + counts.cached) == (0, counts.total)


def test_greedy_tokens_equal_transformers(target, plain):
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    for prompt in PROMPTS:
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=40, do_sample=False)
        result = plain.generate(input_ids=prompt, sampling_params=GREEDY | {"ignore_eos": False})
        assert result["output_ids"] == expected[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("shape", "page_size"),
    [
        ((1, 1, 2), 16),
        ((3, 1, 4), 1),
        ((5, 4, 8), 3),
        ((5, 4, 16), 16),
        ((6, 10, 60), 1),
        ((9, 8, 64), 64),
    ],
    ids=str,
)
def test_any_shape_and_page_size_gives_plain_output(target, head, solo_runs, shape, page_size):
    engine = make_engine(target, head, shape, page_size=page_size)
    for _cold_then_cached in range(2):
        results = engine.generate(input_ids=PROMPTS, sampling_params=MIXED)
        assert output_ids(results) == solo_runs
        assert tokens_a_step(results) > 1.3
    assert results[-1]["meta_info"]["cached_tokens"] == 99 // page_size * page_size
    assert_no_page_is_held(engine)


def test_a_shape_that_changes_at_every_step_gives_plain_output(
    target, head, solo_runs, monkeypatch
):
    engine, rng = make_engine(target, head, shape=None, max_running_requests=6), random.Random(0)
    monkeypatch.setattr(coordinator_of(engine).tuner, "choose", lambda _: rng.choice(TUNING_SHAPES))
    monkeypatch.setattr(coordinator_of(engine).tuner, "observe", lambda *_: None)
    for _ in range(3):
        results = engine.generate(input_ids=PROMPTS, sampling_params=MIXED)
        assert output_ids(results) == solo_runs
        assert tokens_a_step(results) > 1.2
    assert_no_page_is_held(engine)


def test_a_sliding_window_under_speculation(head, tmp_path):
    target = tiny.save_target(tmp_path, "Mistral", sliding_window=6)
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    expected = model.generate(
        torch.tensor(PROMPTS[4:5]), max_new_tokens=40, do_sample=False, eos_token_id=None
    )
    results = make_engine(target, head).generate(input_ids=PROMPTS[4:5], sampling_params=GREEDY)
    assert output_ids(results) == expected[:, 33:].tolist()
    assert tokens_a_step(results) > 1.2


@pytest.mark.parametrize("disable_radix_cache", [False, True])
def test_six_requests_in_a_pool_for_two(target, head, solo_runs, disable_radix_cache):
    # The longest fills the 140 tokens exactly, which leaves nothing for its trees.
    engine = make_engine(
        target, head, page_size=4, max_total_tokens=140, disable_radix_cache=disable_radix_cache
    )
    assert output_ids(engine.generate(input_ids=PROMPTS, sampling_params=MIXED)) == solo_runs
    assert coordinator_of(engine).counts().num_preemptions > 0
    assert_no_page_is_held(engine)


def test_prompts_that_run_into_the_context_limit(target, head, plain):
    prompts = tiny.prompts(63, 62, 58, 40, 5)
    results = make_engine(target, head, context_length=64).generate(
        input_ids=prompts, sampling_params=SEEDED
    )
    unlimited = output_ids(plain.generate(input_ids=prompts, sampling_params=SEEDED))
    assert output_ids(results) == [
        ids[: 64 - len(p)] for ids, p in zip(unlimited, prompts, strict=True)
    ]
    assert {result["meta_info"]["finish_reason"]["type"] for result in results} == {"length"}


def test_the_largest_batch_beside_a_full_chunk(target, head, plain, monkeypatch):
    prompts = tiny.prompts(*[3] * 7, 400)  # the chunk takes the eighth row
    engine = make_engine(target, head, (9, 8, 64), page_size=64)
    launched = record_calls(monkeypatch, worker_of(engine), "launch")
    results = engine.generate(input_ids=prompts, sampling_params=SEEDED)
    assert (7, 60) in {(len(s.plan.tree_rows), s.plan.size.longest_chunk) for s in launched}
    assert output_ids(results) == output_ids(
        plain.generate(input_ids=prompts, sampling_params=SEEDED)
    )


def test_python_forms_of_the_same_request(target, plain):
    with Engine(
        model=target, dtype="float32", max_total_tokens=512, disable_cuda_graph=True
    ) as engine:
        parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
        result = engine.chat(parts, GREEDY | {"top_k": None, "frequency_penalty": 0, "n": 1})
        assert result["text"] == plain.chat([{"role": "user", "content": "Hi"}], GREEDY)["text"]
        arrays = engine.generate(input_ids=torch.tensor([[1, 2]]).numpy(), sampling_params=GREEDY)
    assert output_ids(arrays) == output_ids(
        plain.generate(input_ids=[[1, 2]], sampling_params=GREEDY)
    )


def test_start_up_says_what_would_fit(target):
    with pytest.raises(
        ConfigError, match=r"no room for KV.* would fit in .*--max-running-requests"
    ):
        make_engine(target, mem_fraction_static=1e-6)


def test_samples_follow_the_exact_distribution(tmp_path):
    target = tiny.save_target(tmp_path, tokenizer=False, vocab_size=16)
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    outcomes = list(itertools.product(range(16), repeat=3))
    with torch.no_grad():
        scores = (
            model(torch.tensor([[1, 2, *o] for o in outcomes])).logits[:, 1:4].flatten(0, 1) / 4
        )
    scores = TopPLogitsWarper(0.9)(None, TopKLogitsWarper(5)(None, scores))
    exact = (
        scores.softmax(1).gather(1, torch.tensor(outcomes).view(-1, 1)).view(-1, 3).double().prod(1)
    )

    bad_head = tiny.save_random_head(tmp_path / "head", target)
    params = {"max_new_tokens": 3, "temperature": 4, "top_k": 5, "top_p": 0.9}
    results = make_engine(target, bad_head, (2, 2, 5), max_running_requests=32).generate(
        input_ids=[[1, 2]] * 3000,
        sampling_params=[params | {"sampling_seed": n} for n in range(3000)],
    )
    counts = Counter(map(tuple, output_ids(results)))
    seen = torch.tensor([counts[outcome] for outcome in outcomes], dtype=torch.float64)
    assert seen[exact == 0].sum() == 0
    assert (exact > 0).sum() > 30
    assert stats.chisquare(seen[exact > 0], exact[exact > 0] / exact.sum() * 3000).pvalue > 0.01
    assert len({result["meta_info"]["spec_verify_ct"] for result in results}) == 2  # hit, or miss


def test_requests_without_a_seed_differ(plain):
    first, second = plain.generate(["Hi"] * 2, GREEDY | {"temperature": 2})
    assert first["output_ids"] != second["output_ids"]


def test_a_stop_string_ends_the_request(target, head, plain):
    text = plain.generate("Hi", SEEDED)["text"]
    start = next(
        i for i in range(4, 30) if text[i : i + 2].isascii() and text.index(text[i : i + 2]) == i
    )
    params = SEEDED | {"stop": text[start : start + 2]}
    engine = make_engine(target, head)
    result, expected = engine.generate("Hi", params), plain.generate("Hi", params)
    assert result["text"] == expected["text"] == text[:start]
    assert result["output_ids"] == expected["output_ids"]
    assert result["meta_info"]["finish_reason"] == {"type": "stop", "matched": params["stop"]}
    assert_no_page_is_held(engine)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({}, "either text or input_ids"),
        ({"prompt": ["fine", ""]}, "empty"),
        ({"input_ids": [1, 260]}, "holds 260"),
        ({"input_ids": [1, 2.5]}, "token ids: .*float"),
        ({"prompt": [1, 2]}, "must be text"),
        ({"input_ids": "ab"}, "must be a list"),
        ({"input_ids": [1] * 512}, "maximum context length is 512"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"prompt": "a", "sampling_params": {"top_p": -1}}, "top_p"),
        ({"prompt": "a", "sampling_params": {"temprature": 1}}, "temprature"),
        ({"prompt": ["a", "b"], "sampling_params": [{}]}, "2 prompts came with 1"),
    ],
)
def test_a_bad_request_is_refused_whole(plain, arguments, cause):
    with pytest.raises(RequestError, match=cause):
        plain.generate(**arguments)
    assert coordinator_of(plain).is_idle


def test_an_interrupted_engine_works_again(target, head, solo_runs, monkeypatch):
    engine, calls = make_engine(target, head), itertools.count()
    launch = worker_of(engine).launch

    def interrupted(plan):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return launch(plan)

    monkeypatch.setattr(worker_of(engine), "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.generate(input_ids=PROMPTS, sampling_params=MIXED)
    assert output_ids(engine.generate(input_ids=PROMPTS, sampling_params=MIXED)) == solo_runs
    engine.shutdown()
    with pytest.raises(OutriderError, match="shut down"):
        engine.generate("a")


def test_shutdown_frees_the_weights(target, head):
    with make_engine(target, head) as engine:
        weight = weakref.ref(step_of(engine).target.lm_head.weight)
    assert weight() is None


def test_dummy_weights_need_only_configs(target, head, tmp_path):
    for name, source in (("target", target), ("head", head)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_bytes((source / "config.json").read_bytes())
    engine = make_engine(tmp_path / "target", tmp_path / "head", load_format="dummy")
    assert len(engine.generate(input_ids=[1, 2], sampling_params=GREEDY)["output_ids"]) == 40
    with pytest.raises(RequestError, match="no tokenizer"):
        engine.generate("text")


def test_the_engine_and_transformers_import_from_the_repository_root(pytestconfig):
    # A kernels/__init__.py would hide the `kernels` package that transformers imports.
    code = "from transformers import LlamaForCausalLM; from outrider import Engine; "
    code += "import sys; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True)
