"""Several ranks against one, through `Engine`. Given a GPU, two are NCCL ranks that share it."""

from unittest.mock import Mock

import psutil
import pytest
import torch

from outrider.cluster.core import multiproc_executor
from outrider.configs.engine import Hardware
from outrider.configs.errors import ConfigError, OutriderError
from outrider.workers.control import ControlCall, ControlReply, FlushCache
from outrider.workers.messages import RankSpec
from tests.support import tiny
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

DEDICATED = {"speculative_draft_placement": "dedicated"}
ON_CPU = {"device": "cpu"}  # more than two ranks on a card would mostly wait for their turns
LAYOUTS = {
    "tp2": {"tp_size": 2},
    "tp3": {"tp": 3} | ON_CPU,
    "tp4": {"tensor_parallel_size": 4} | ON_CPU,
    "two-groups": {"tp_size": 2, "enable_dp_attention": True, "dp_size": 2},
    "dedicated": DEDICATED,
    "everything": {"tp_size": 4, "attn_dp_size": 2, "speculative_draft_tp_size": 2}
    | DEDICATED
    | ON_CPU,
}
SLOW_LAYOUTS = ("tp3", "tp4", "two-groups", "dedicated")  # "everything" has their parts
UNFILTERED = GREEDY | {"temperature": 1.1, "sampling_seed": 3}
# The long prompts take several chunks, so one group prefills while the other verifies or idles.
PROMPTS = tiny.prompts(5, 150, 30, 1, 90)


@pytest.fixture(autouse=True)
def _share_one_card(monkeypatch):
    local_rank_specs = multiproc_executor.local_rank_specs

    def rank_specs(config):
        if config.device == "cpu":
            return local_rank_specs(config)
        size = config.topology.world_size
        on_lo = {"NCCL_SOCKET_IFNAME": "lo"}
        return [
            RankSpec(n, "cuda:0", size, on_lo | {"NCCL_HOSTID": f"host{n}"}) for n in range(size)
        ]

    if torch.cuda.is_available():
        monkeypatch.setattr(multiproc_executor, "local_rank_specs", rank_specs)
        monkeypatch.setattr("outrider.cluster.engine.detect_hardware", lambda: Hardware(8, False))


def answers(engine):
    """Greedy and unfiltered batches exchange candidates; one with a top-p gathers the logits."""
    results = [engine.generate(input_ids=PROMPTS[0], sampling_params=GREEDY)]
    for params in ([GREEDY, UNFILTERED] * 2 + [GREEDY], [SEEDED] + [UNFILTERED] * 4):
        results += engine.generate(input_ids=PROMPTS, sampling_params=params)
    assert coordinator_of(engine).pages().held == 0
    return results


@pytest.fixture(scope="module")
def expected(target, head):
    results = answers(make_engine(target, head))
    assert tokens_a_step(results) > 1.3
    return results


@pytest.mark.parametrize(
    "layout",
    [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_LAYOUTS)) for name in LAYOUTS],
)
def test_tokens_and_acceptance_equal_one_ranks(target, head, expected, layout):
    with make_engine(target, head, **LAYOUTS[layout]) as engine:
        results = answers(engine)
        assert all(s.counts().num_output_tokens for s in coordinator_of(engine).schedulers)
        engine._client.reset()
        replies = engine._client.core.control(ControlCall(FlushCache()))
        assert replies == [ControlReply()] * config_of(engine).topology.world_size
    assert output_ids(results) == output_ids(expected)
    assert verify_steps(results) == verify_steps(expected)


@pytest.mark.slow
def test_self_tuning_preemption_and_every_change_of_shape(target, head, expected, monkeypatch):
    flags = {"tp_size": 2, "attn_dp_size": 2, "max_total_tokens": 200, "max_running_requests": 6}
    with make_engine(target, head, None, **flags | DEDICATED | ON_CPU) as engine:
        assert output_ids(answers(engine)) == output_ids(expected)
        coordinator, shapes = (
            coordinator_of(engine),
            list(config_of(engine).tree_shapes.max_rows),
        )

        def any_shape(load):
            fitting = [
                s for s in shapes if config_of(engine).tree_shapes.max_rows[s] >= load.num_rows
            ]
            return fitting[coordinator.num_steps**2 // 7 % len(fitting)]

        monkeypatch.setattr(coordinator.tuner, "choose", any_shape)
        assert output_ids(answers(engine)) == output_ids(expected)
        prompts, params = tiny.prompts(*[30] * 6), GREEDY | {"max_new_tokens": 90}
        results = engine.generate(input_ids=prompts, sampling_params=params)
        assert coordinator.counts().num_preemptions > 0
    plain = make_engine(target).generate(input_ids=prompts, sampling_params=params)
    assert output_ids(results) == output_ids(plain)


def test_a_dedicated_draft_reads_the_head_that_it_borrows(target, head, tmp_path):
    missing = {"lm_head.weight": None, "d2t": None, "t2d": None}
    borrowing = tiny.edited_copy(head, tmp_path, missing, draft_vocab_size=260)
    params = UNFILTERED | {"temperature": 20}  # so that even this head is often right
    one, two = (
        make_engine(target, borrowing, **flags).generate(input_ids=PROMPTS, sampling_params=params)
        for flags in ({}, DEDICATED)
    )
    assert (output_ids(two), verify_steps(two)) == (output_ids(one), verify_steps(one))


def test_ctrl_c_spares_the_engine_and_a_dead_rank_is_named(target, monkeypatch):
    before = set(psutil.Process().children(recursive=True))
    with make_engine(target, tp_size=2) as engine:
        processes = sorted(
            set(psutil.Process().children(recursive=True)) - before, key=lambda p: p.pid
        )
        expected = engine.generate("Hi", GREEDY)["text"]
        # Not a real signal, which a run in a shell's background ignores.
        monkeypatch.setattr(coordinator_of(engine), "commit", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            engine.generate("Hi", GREEDY)
        assert engine.generate("Hi", GREEDY)["text"] == expected

        processes[2].kill()
        with pytest.raises(OutriderError, match="rank 1 died"):
            engine.generate("Hi", GREEDY)
    assert not any(process.is_running() for process in processes)


def test_an_error_inside_the_ranks_is_the_users(target, tmp_path):
    with pytest.raises(ConfigError, match=r"lacks the tensor norm\.weight"):
        make_engine(tiny.edited_copy(target, tmp_path, {"model.norm.weight": None}), tp_size=2)
