"""Which prompts are prefilled when, with two steps in flight."""

import random
from collections import deque

import pytest

from outrider.cluster.core.coordinator import Coordinator
from outrider.cluster.ipc.messages import EngineCoreRequest
from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.scheduler import Scheduler
from outrider.cluster.scheduler.speculation.acceptance import AcceptanceStats
from outrider.cluster.scheduler.speculation.tuner import TreeShapeTuner
from outrider.configs.cache_kind import CacheKind
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShapeSet
from outrider.workers.messages import SamplerParams, StepResult

BUDGET = 4096


def serve(arrivals, kind=CacheKind.FULL, pool_size=20_000, answer_length=9):
    """Returns each step's chunks as (request, length), and the most pages that were held.

    An arrival is its step, its prompt, and perhaps a dict of more fields.
    """
    num_pages = {CacheKind.FULL: 20_000, kind: pool_size}
    config = SchedulerConfig(num_pages, 16, 64, BUDGET, True, 1, window=512, snapshot_interval=64)
    tuner = TreeShapeTuner(TreeShapeSet({NO_SPECULATION: 64}), [])
    coordinator = Coordinator([Scheduler(config)], tuner, AcceptanceStats())
    arrivals, steps, results, most_held = deque(enumerate(arrivals)), [], deque(), 0
    while arrivals or not coordinator.is_idle:
        while arrivals and arrivals[0][1][0] <= len(steps):
            name, (_, prompt, *more) = arrivals.popleft()
            length, fields = len(prompt) + answer_length, dict(*more)
            coordinator.add(
                EngineCoreRequest(str(name), prompt, SamplerParams(0), length, **fields)
            )
        if not (plans := coordinator.schedule()):
            coordinator.commit([results.popleft()])
            continue
        (plan,), (batch,) = plans, coordinator.in_flight[-1]
        steps.append(
            [(int(r.sequence.request.id), len(c.tokens)) for r, c in batch.prefills.items()]
        )
        results.append(StepResult(plan.step, [[1]] * len(plan.tree_rows), [1] * len(plan.chunks)))
        most_held = max(most_held, coordinator.pages().held)
    return steps, most_held


def num_prefilled(steps):
    return sum(length for chunks in steps for _, length in chunks)


@pytest.mark.parametrize("kind", CacheKind)
@pytest.mark.parametrize("length", [1000, 10_000])
def test_choices_compute_and_hold_their_prompt_once(kind, length):
    steps, most_held = serve([(0, list(range(length)))] * 16, kind)
    tail = 72 if kind is CacheKind.RECURRENT else 16  # after the last snapshot, or whole page
    assert num_prefilled(steps) <= length + 15 * tail
    assert most_held <= (length + 16 * (tail + 16)) // 16


@pytest.mark.parametrize("num_slots", [4, 20])
def test_a_full_batch_keeps_the_state_after_a_shared_system_prompt(num_slots):
    arrivals = [(n, [*range(2049), *[n] * (100 + 7 * n)]) for n in range(60)]
    steps, _ = serve(arrivals, CacheKind.RECURRENT, num_slots, answer_length=200)
    own = sum(len(prompt) - 2048 for _, prompt in arrivals)
    assert (
        num_prefilled(steps) <= own + 2 * 2048
    )  # by the first, and by the one that finds the fork


def test_a_request_that_waits_for_a_prefix_holds_up_no_other():
    shared, other = list(range(1000)), [7] * 1000
    steps, _ = serve([(0, [*shared, 1]), (0, [*shared, 2]), (0, other)])
    assert steps[0] == [(0, 1001), (2, 1000)]
    assert num_prefilled(steps) == 1001 + 9 + 1000


def test_a_short_prompt_starts_at_once_beside_a_long_one():
    steps, _ = serve([(0, list(range(131_000))), (0, [3] * 50_000), (5, [5] * 100)])
    assert (2, 100) in steps[5]


@pytest.mark.parametrize("lengths", [[512], [1000], [2048], [4096], range(300, 2000, 7)], ids=str)
@pytest.mark.parametrize("short", [20, 100])
def test_a_short_prompt_starts_within_three_steps_behind_a_scoring_batch(lengths, short):
    batch = [(0, [n] * length) for n, length in enumerate(random.Random(0).choices(lengths, k=200))]
    steps, _ = serve([*batch, (5, [200] * short)], answer_length=1)
    assert any((200, short) in chunks for chunks in steps[5:8])
    assert num_prefilled(steps[:10]) == 10 * BUDGET


def first_step(steps, name):
    return next(step for step, chunks in enumerate(steps) if name in dict(chunks))


@pytest.mark.parametrize("num_long", [3, 100])
def test_a_short_prompt_starts_at_once_while_long_ones_wait_for_pages(num_long):
    long = [(0, [n] * 6000) for n in range(num_long)]
    steps, _ = serve([*long, (20, [200] * 20)], pool_size=1000, answer_length=40)
    assert first_step(steps, num_long) == 20 < first_step(steps, 2)


def test_a_less_urgent_prompt_leaves_the_pages_to_one_that_waits():
    arrivals = [*((0, [n] * 6000) for n in range(3)), (20, [200] * 20, {"priority": 1})]
    steps, _ = serve(arrivals, pool_size=1000, answer_length=40)
    assert first_step(steps, 3) >= first_step(steps, 2) > 20


def test_short_prompts_cannot_keep_the_pages_from_a_long_one():
    """Their answers fill the pool, so that some of those which pass are preempted."""
    short = [(135 * n, [n + 1] * 30) for n in range(50)]
    arrivals = [*short[:15], (2001, [0] * 12_000), *short[15:]]
    steps, _ = serve(arrivals, pool_size=1000, answer_length=2000)
    order = list(dict(chunk for chunks in steps for chunk in chunks))
    assert 0 < order.index(15) - 15 <= 6000 // (30 + 512)


def test_no_prompt_passes_a_preempted_stream():
    arrivals = [(0, [0] * 7000), (0, [1] * 7000), (1500, [2] * 20)]
    steps, _ = serve(arrivals, pool_size=1000, answer_length=2000)
    resumed = next(step for step in range(1000, len(steps)) if 1 in dict(steps[step]))
    assert first_step(steps, 2) >= resumed > 1500


def test_short_prompts_leave_a_batch_half_of_the_budget():
    batch, short = [(0, [n] * 1024) for n in range(40)], [(2, [n] * 256) for n in range(40, 200)]
    steps, _ = serve([*batch, *short], answer_length=1)
    for chunks in steps[2:6]:
        assert sum(length for name, length in chunks if name < len(batch)) == BUDGET // 2


def test_short_prompts_leave_a_long_one_half_of_the_budget():
    steps, _ = serve([(0, [0] * 8000), *((1, [n] * 500) for n in range(1, 40))])
    assert dict(steps[1])[0] >= BUDGET // 2
    assert len(steps[1]) == 5


@pytest.mark.parametrize("kind", CacheKind)
def test_a_prompt_is_short_if_little_of_it_is_uncached(kind):
    chat = list(range(6000))
    later = [(6, [*chat, *[1] * 3000]), (6, [*chat, *[2] * 100]), (6, chat, {"cache_salt": b"x"})]
    steps, _ = serve([(0, chat), (3, [3] * 100_000), *later], kind)
    assert dict(steps[6]).keys() == {1, 3}
    assert dict(steps[6])[3] <= 100 + 64


def test_lower_priorities_go_first_and_equals_in_order():
    priorities = [5, 0, -7, 0, 5, -7]
    steps, _ = serve([(0, [n] * 3000, {"priority": p}) for n, p in enumerate(priorities)])
    assert list(dict(chunk for chunks in steps for chunk in chunks)) == [2, 5, 1, 3, 0, 4]


@pytest.mark.parametrize("kind", CacheKind)
def test_an_urgent_long_prompt_overtakes_one_under_way(kind):
    urgent = (2, [1] * 10_000, {"priority": -1})
    steps, _ = serve([(0, [0] * 100_000), (0, [2] * 10_000), urgent], kind)
    assert sum(dict(chunks).get(2, 0) for chunks in steps[:5]) == 10_000
    assert num_prefilled(steps) == 120_000


def test_a_request_does_not_wait_for_a_less_urgent_ones_prefix():
    shared = list(range(50_000))
    others = [(1, [n] * 10_000, {"priority": 1}) for n in range(1, 9)]
    steps, _ = serve([(0, shared, {"priority": 2}), *others, (2, shared)])
    assert 9 in dict(steps[2])


def test_a_request_neither_waits_for_nor_shares_a_prefix_of_another_salt():
    prompt = list(range(1000))
    steps, _ = serve([(0, prompt, {"cache_salt": salt}) for salt in (b"", b"a", b"b", b"a")])
    assert steps[0] == [(0, 1000), (1, 1000), (2, 1000)]
    assert num_prefilled(steps) == 3000 + 8
