import random

import pytest

from outrider.cluster.core.coordinator import Coordinator
from outrider.cluster.ipc.messages import EngineCoreRequest
from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.grammar_queue import GrammarQueue
from outrider.cluster.scheduler.request import SequenceState
from outrider.cluster.scheduler.scheduler import Scheduler
from outrider.cluster.scheduler.speculation.acceptance import AcceptanceStats
from outrider.cluster.scheduler.speculation.tuner import TreeShapeTuner
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShape, TreeShapeSet
from outrider.workers.messages import (
    LogitsParams,
    SamplerParams,
    StepResult,
)
from tests.cluster.scheduler.model_rank import (
    FULL,
    RECURRENT,
    WINDOW,
    ModelRank,
)

PLAIN = TreeShapeTuner(TreeShapeSet({NO_SPECULATION: 4}), [])


def test_two_plans_are_in_flight_and_none_is_made_past_a_known_end():
    coordinator = Coordinator(
        [Scheduler(SchedulerConfig({FULL: 100}, 4, 4, 64, True, 1))], PLAIN, AcceptanceStats()
    )
    coordinator.add(EngineCoreRequest("a", [1, 2], SamplerParams(0), max_length=5))
    assert coordinator.schedule()[0].chunks
    assert coordinator.schedule()[0].tree_rows == [0]
    assert coordinator.schedule() == []
    coordinator.commit([StepResult(0, [], [7])])
    assert coordinator.schedule()[0].tree_rows == [0]
    coordinator.commit([StepResult(1, [[8]], [])])
    assert coordinator.schedule() == []


@pytest.mark.parametrize(
    ("count", "turns"), [(1, [[0], [0]]), (2, [[0], [1]]), (5, [[0, 1, 2], [3, 4]])]
)
def test_microbatches_take_turns_with_a_dedicated_draft(count, turns):
    scheduler = Scheduler(SchedulerConfig({FULL: 1000}, 4, 8, 64, True, 4, uses_microbatches=True))
    for n in range(count):
        scheduler.add(EngineCoreRequest(str(n), [1, 2], SamplerParams(0), max_length=99))
    batches = [scheduler.schedule(step, TreeShape(3, 1, 4)) for step in range(7)]
    assert [[request.row for request in batch.decodes] for batch in batches[1:]] == turns * 3
    assert len(scheduler.schedule(7, NO_SPECULATION).decodes) == count


def test_grammars_past_the_ranks_capacity_wait_their_turn():
    queue = GrammarQueue(capacity=2)
    for name, priority in zip("abced", [0, 0, 0, 0, -1], strict=True):
        fields = {"logits_params": LogitsParams(grammar=name * 2), "priority": priority}
        queue.add(SequenceState.of(EngineCoreRequest(name, [1], SamplerParams(0), 9, **fields)))
    assert queue.take_updates() == ({"a": "aa", "b": "bb"}, [])
    assert [sequence.request.id for sequence in queue.pop_compiling()] == ["a", "b"]
    queue.finish("c")
    assert (len(queue), queue.take_updates()) == (2, ({}, []))
    queue.finish("a")
    assert queue.take_updates() == ({"d": "dd"}, ["a"])


def test_less_urgent_requests_that_wait_give_up_their_grammars_place(monkeypatch):
    """Otherwise, traffic that starves them would starve the most urgent request too."""
    monkeypatch.setattr("outrider.cluster.scheduler.scheduler._GRAMMARS_AHEAD", 1)
    config = SchedulerConfig({FULL: 100}, 4, 1, 64, True, 1)
    coordinator = Coordinator([Scheduler(config)], PLAIN, AcceptanceStats())
    rank, finished = ModelRank(config, random.Random(0)), []

    def add(name, priority, has_grammar=True):
        logits = LogitsParams(grammar=f"of {name}") if has_grammar else None
        fields = {"logits_params": logits, "priority": priority}
        coordinator.add(EngineCoreRequest(name, [1], SamplerParams(0), 21, **fields))
        rank.salts[name] = b""

    add("plain 1", 0, has_grammar=False)
    add("plain 2", 0, has_grammar=False)
    for name in ("batch 1", "batch 2", "batch 3"):
        add(name, 5)
    while not coordinator.is_idle:
        if coordinator.num_steps == 5:
            add("urgent", -1)
        (plan,) = coordinator.schedule()
        finished += (
            output.id for output in coordinator.commit([rank.run(plan)]) if output.finish_reason
        )
        assert len(rank.grammars) <= 2
    assert finished == ["plain 1", "urgent", "plain 2", "batch 1", "batch 2", "batch 3"]


def test_chunks_shrink_deep_in_a_prompt_only_while_a_stream_waits():
    def chunk_sizes(*requests):
        scheduler, sizes = Scheduler(SchedulerConfig({FULL: 5000}, 16, 4, 4096, False, 1)), []
        for request in requests:
            scheduler.add(request)
        while sum(sizes) < 32000:
            batch = scheduler.schedule(0, NO_SPECULATION)
            sizes += (len(chunk.tokens) for chunk in batch.prefills.values())
            result = StepResult(0, [[1]] * len(batch.decodes), [1] * len(batch.prefills))
            scheduler.commit(batch, result)
        return sizes

    stream, long = (
        EngineCoreRequest("a", [1], SamplerParams(0), 999),
        EngineCoreRequest("b", [1] * 32768, SamplerParams(0), 32769),
    )
    assert set(chunk_sizes(long)) == {4096}
    assert chunk_sizes(stream, long)[-1] == 1024


@pytest.mark.parametrize(
    ("stops", "room", "tokens", "reason"),
    [
        ([], 5, [9, 8, 7, 8], None),
        ([], 4, [9, 8, 7, 8], "length"),
        ([7, 8], 5, [9, 8], "stop"),
        ([7], 3, [9, 8, 7], "stop"),
        ([7], 2, [9, 8], "length"),
    ],
)
def test_accepted_tokens_end_at_the_first_stop_token_or_the_limit(stops, room, tokens, reason):
    sequence = SequenceState.of(
        EngineCoreRequest("a", [1], SamplerParams(0), 1 + room, frozenset(stops))
    )
    output = sequence.commit([9, 8, 7, 8])
    assert (output.tokens, output.finish_reason) == (tokens, reason)
    assert sequence.tokens == [1, *tokens]


@pytest.mark.parametrize(("kind", "hit"), [(FULL, 36), (WINDOW, 36), (RECURRENT, 32)])
def test_a_flush_also_drops_what_a_prefill_in_flight_would_cache(kind, hit):
    config = SchedulerConfig(
        {FULL: 100, kind: 100}, 4, 4, 16, True, 1, window=8, snapshot_interval=4
    )
    coordinator = Coordinator([Scheduler(config)], PLAIN, AcceptanceStats())

    def prefill(name, flushes):
        coordinator.add(EngineCoreRequest(name, list(range(40)), SamplerParams(0), max_length=41))
        outputs = []
        while not coordinator.is_idle:
            (plan,) = coordinator.schedule()
            if flushes and plan.step == 0:
                coordinator.flush_cache()
            outputs += coordinator.commit([StepResult(plan.step, [], [1])])
        return outputs[0].num_cached_tokens

    assert [prefill("a", True), prefill("b", False), prefill("c", False)] == [0, 0, hit]


def test_large_logit_biases_count_against_a_steps_prefill_budget():
    scheduler, packed = (
        Scheduler(SchedulerConfig({FULL: 1000}, 4, 64, 512, True, 1)),
        bytes(4 * 49_152),
    )
    logits = LogitsParams(biased_tokens=packed, biases=packed)
    for n in range(64):
        scheduler.add(EngineCoreRequest(str(n), [1], SamplerParams(0), 9, logits_params=logits))
    assert len(scheduler.schedule(0, NO_SPECULATION).new_requests) == 3


@pytest.mark.parametrize(("salt", "loads"), [(b"mine", [2, 0]), (b"theirs", [1, 1])])
def test_a_prefix_draws_only_its_own_salt_to_an_attention_group(salt, loads):
    schedulers = [Scheduler(SchedulerConfig({FULL: 100}, 4, 4, 64, True, 1)) for _ in range(2)]
    coordinator = Coordinator(schedulers, PLAIN, AcceptanceStats())
    for name, own in [("a", b"mine"), ("b", salt)]:
        coordinator.add(EngineCoreRequest(name, [1] * 200, SamplerParams(0), 201, cache_salt=own))
    assert [scheduler.num_requests for scheduler in schedulers] == loads
