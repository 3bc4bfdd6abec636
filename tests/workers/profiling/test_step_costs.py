import itertools

import pytest
import torch

from outrider.configs.speculative.tree_shape import NO_SPECULATION, TUNING_SHAPES
from outrider.workers.kv_cache.kv_pool import KVLayout
from outrider.workers.layers.moe import MoE
from outrider.workers.messages import StepCost
from outrider.workers.profiling import step_costs
from tests.support import tiny
from tests.support.engines import client_of, config_of, make_engine, worker_of


def test_step_costs_are_measured_once(target, head, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    timed = []
    monkeypatch.setattr(step_costs, "_time_step", lambda *step: timed.append(step) or 1.0)

    def num_measured():
        timed.clear()
        make_engine(target, head, shape=None, disable_cuda_graph=True)
        return len(timed)

    first = num_measured()
    assert (first > len(TUNING_SHAPES), num_measured()) == (True, 0)
    (cache,) = tmp_path.glob("outrider/*")
    cache.write_text("[[")
    assert num_measured() == first


def test_a_disturbed_step_cost_is_not_believed(target, head, tmp_path, monkeypatch):
    def seconds(shape, num_rows):
        return num_rows * (1 + shape.size / 8)

    def time_step(worker, config, shape, num_rows, length, temperature):
        return 99 if (shape, num_rows) == (NO_SPECULATION, 1) else seconds(shape, num_rows)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(step_costs, "_time_step", time_step)
    engine = make_engine(target, head, shape=None, disable_cuda_graph=True)
    disturbed, *others = client_of(engine).executor.step_costs
    assert disturbed == StepCost(NO_SPECULATION, 1, min(cost.seconds for cost in others))
    assert all(cost.seconds == seconds(cost.shape, cost.num_rows) for cost in others)


def test_context_has_a_cost_for_each_tree_shape(target, head, tmp_path, monkeypatch):
    def time_step(worker, config, shape, num_rows, length, temperature):
        return 1 + 1e-5 * shape.size * num_rows * length

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(step_costs, "_time_step", time_step)
    long = tiny.edited_copy(target, tmp_path / "long", max_position_embeddings=2048)
    engine = make_engine(long, head, shape=None, disable_cuda_graph=True)
    for cost in client_of(engine).executor.step_costs:
        assert cost.arithmetic_seconds == pytest.approx(1e-5 * cost.shape.size)
        assert (cost.read_seconds > 0) == torch.cuda.is_available()


def test_sampling_is_timed_and_priced_for_the_requests_that_sample(
    target, head, tmp_path, monkeypatch
):
    def time_step(worker, config, shape, num_rows, *rest):
        real_step(worker, config, shape, num_rows, *rest)
        return 1 + 1e-3 * shape.size * int(
            worker.runner.requests.sampling.temperatures[:num_rows].sum()
        )

    real_step, loads = step_costs._time_step, []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(step_costs, "_time_step", time_step)
    engine = make_engine(target, head, shape=None, disable_cuda_graph=True)
    for cost in client_of(engine).executor.step_costs:
        assert cost.sampling_seconds == pytest.approx(1e-3 * cost.shape.size)
    assert not worker_of(engine).runner.requests.sampling.temperatures.any()

    tuner = client_of(engine).core.coordinator.tuner
    monkeypatch.setattr(tuner, "choose", lambda load: loads.append(load) or tuner.shape)
    params = [{"temperature": t, "max_new_tokens": 30, "ignore_eos": True} for t in (0, 1, 0.5)]
    engine.generate(["a", "b", "c"], params)
    assert {load.num_sampled_rows for load in loads if load.num_rows == 3} == {2}


def test_one_slow_timing_does_not_make_sampling_dear_for_its_shape(
    target, head, tmp_path, monkeypatch
):
    def time_step(worker, config, shape, num_rows, length, temperature):
        return 1 + temperature * (1e-3 * num_rows * shape.size + 0.02 * (shape.size == 2))

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(step_costs, "_time_step", time_step)
    engine = make_engine(target, head, shape=None, disable_cuda_graph=True)
    for cost in client_of(engine).executor.step_costs:
        assert cost.sampling_seconds == pytest.approx(1e-3 * cost.shape.size, rel=0.1)


def test_a_slow_spell_falls_on_all_the_shapes_of_a_batch_size(target, head, tmp_path, monkeypatch):
    def time_step(worker, config, shape, num_rows, *_):
        return 1 + 0.01 * next(calls)

    calls = itertools.count()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(step_costs, "_time_step", time_step)
    engine = make_engine(target, head, shape=None, disable_cuda_graph=True)
    alone = [cost.seconds for cost in client_of(engine).executor.step_costs if cost.num_rows == 1]
    assert max(alone) - min(alone) < 0.01 * len(alone)


def test_timed_steps_choose_experts_as_real_requests_do(families, monkeypatch):
    def counting(layer, x):
        routes = route(layer, x)
        shares.append(len(routes.experts.unique()) / layer.config.num_experts)
        return routes

    allocate = KVLayout.allocate  # whose memory may hold anything
    monkeypatch.setattr(KVLayout, "allocate", lambda *own: allocate(*own).fill_(torch.nan))
    engine = make_engine(families["Qwen3Moe"], max_running_requests=32, disable_cuda_graph=True)
    route, shares = MoE.route, []
    monkeypatch.setattr(MoE, "route", counting)
    step_costs._time_step(worker_of(engine), config_of(engine), NO_SPECULATION, 32, 256, 0)
    assert shares[0] > 0.7
