"""Seeded random traffic against a model of a rank."""

import random
from collections import ChainMap, Counter, deque
from dataclasses import replace

import msgspec
import pytest

from outrider.cluster.core.coordinator import Coordinator
from outrider.cluster.ipc.messages import EngineCoreRequest, ResumeState, ThinkingBudget
from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.scheduler import Scheduler
from outrider.cluster.scheduler.speculation.acceptance import AcceptanceStats
from outrider.configs.cache_kind import CacheKind
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShape, TreeShapeSet
from outrider.workers.messages import (
    LogitsParams,
    SamplerParams,
)
from tests.cluster.scheduler.model_rank import (
    BLANKS,
    END_THINK,
    FULL,
    RECURRENT,
    STOP,
    THINK,
    WINDOW,
    ModelRank,
    solo_run,
)

SHAPES = [NO_SPECULATION, TreeShape(3, 1, 4), TreeShape(2, 4, 12), TreeShape(5, 4, 8)]


class RandomTuner:
    def __init__(self, shapes, rng):
        self.choose = lambda load: rng.choice(shapes)
        self.observe = self.observe_host = lambda *step: None


def check_pages(scheduler):
    counts = scheduler.kv_cache.counts(FULL)
    assert counts.free + counts.cached + counts.held == counts.total
    assert counts.held == len({page for a in scheduler.running.values() for page in a.pages})
    if scheduler.config.window:
        counts, config = scheduler.kv_cache.counts(WINDOW), scheduler.config
        held = [
            scheduler.kv_cache.groups[WINDOW].windows[r].pages for r in scheduler.running.values()
        ]
        assert counts.free + counts.cached + counts.held == counts.total
        assert counts.held == len({page for pages in held for page in pages})
        assert all(len(pages) <= one_requests_share(config) for pages in held)
    if scheduler.config.snapshot_interval:
        counts, held = (
            scheduler.kv_cache.counts(RECURRENT),
            scheduler.kv_cache.groups[RECURRENT].held,
        )
        slots = [each.live for each in held.values()]
        slots += (slot for each in held.values() for slot, _ in each.pending.values())
        assert held.keys() == set(scheduler.running.values())
        assert counts.free + counts.cached + counts.held == counts.total
        assert counts.held == len(slots) == len(set(slots))


def schedule_by_priority(coordinator, events):
    """Schedules a step, and checks that no request loses its pages to a less urgent decode."""
    before = [list(scheduler.running.values()) for scheduler in coordinator.schedulers]
    plans = coordinator.schedule()
    for scheduler, was_running in zip(coordinator.schedulers, before, strict=True):
        kept = [request.priority for request in was_running if not request.has_ended]
        for victim in (r for r in was_running if r.has_ended and r.is_decoding):
            assert all(victim.priority >= priority for priority in kept)
            events.update(["less urgent preempted"] * (victim.priority > min(kept, default=9)))
        waiting = [sequence.request.priority for sequence in scheduler.waiting]
        assert waiting == sorted(waiting)
    return plans


def one_requests_share(config):
    in_flight = 2 * max(config.chunked_prefill_size, config.max_lookahead)
    return config.pages_for(config.window + in_flight) + 1


def simulate(seed):
    rng, events = random.Random(seed), Counter()
    shapes, page_size = rng.sample(SHAPES, rng.choice([1, 3])), rng.choice([1, 3, 16])
    tree_shapes = TreeShapeSet(dict.fromkeys(shapes, 16))
    num_pages = -(-(rng.choice([60, 120, 900]) + tree_shapes.inflight_lookahead) // page_size)
    config = SchedulerConfig(
        {FULL: num_pages},
        page_size,
        rng.choice([1, 4, 16]),
        rng.choice([1, 7, 64]),
        rng.random() < 0.8,
        tree_shapes.lookahead,
        uses_microbatches=rng.random() < 0.3,
        draft_can_fall_behind=rng.random() < 0.5,
    )
    if seed % 2:
        config = replace(config, window=rng.choice([6, 17]))
        count = min(rng.choice([1, 1, 2, 20]) * one_requests_share(config), num_pages)
        config.num_pages[WINDOW] = count
    if seed % 3 == 0:
        config = replace(config, snapshot_interval=page_size * rng.choice([1, 2]))
        config.num_pages[RECURRENT] = rng.choice([1, 2, 5, 100])
    if seed % 5 < 2:
        ratio = rng.choice([0.2, 1, 10])
        config.num_host_pages.update({k: int(ratio * n) for k, n in config.num_pages.items()})
    ranks = [ModelRank(config, rng) for _ in range(rng.choice([1, 1, 3]))]
    coordinator = Coordinator(
        [Scheduler(config) for _ in ranks], RandomTuner(shapes, rng), AcceptanceStats()
    )

    window = config.window or 99
    history = [[rng.randrange(40) for _ in range(40)]]
    unsent, open_requests, received, results = 60, {}, {}, deque()
    for _ in range(100_000):
        while unsent and rng.random() < 0.2:
            unsent -= 1
            prompt = [*rng.choice(history)[: rng.randrange(45)], rng.randrange(40)]
            stops = frozenset([STOP] if rng.random() < 0.5 else [])
            sampling = SamplerParams(unsent, 1.0, top_k=rng.choice([0, 0, 5, 500]))
            logits = LogitsParams(grammar=f"of {unsent}") if rng.random() < 0.2 else None
            request = EngineCoreRequest(
                str(unsent), prompt, sampling, rng.randint(len(prompt) + 1, 60), stops, logits
            )
            budget = ThinkingBudget(rng.randrange(9), END_THINK, rng.choice([(), (THINK,)]), BLANKS)
            request = msgspec.structs.replace(
                request,
                priority=rng.choice([0, 0, -1, 3]),
                cache_salt=rng.choice([b"", b"", b"salt"]),
                thinking_budget=budget if rng.random() < 0.3 else None,
            )
            history.append(prompt + (answer := solo_run(request)))
            resumed = answer[: rng.randrange(len(answer))] if rng.random() < 0.1 else []
            open_requests[request.id], received[request.id] = request, resumed
            for rank in ranks:
                rank.salts[request.id] = request.cache_salt
            coordinator.add(msgspec.structs.replace(request, resume=ResumeState(tuple(resumed))))
        if received and rng.random() < 0.15:
            victim = rng.choice(list(received))  # it may have finished already
            if open_requests.pop(victim, None):
                running = ChainMap(*(scheduler.running for scheduler in coordinator.schedulers))
                running_request = running.get(victim)
                idle = "preempted" if received[victim] else "queued"
                events[
                    idle
                    if not running_request
                    else "decoding"
                    if running_request.is_decoding
                    else "prefill"
                ] += 1
            coordinator.abort(victim)
        if rng.random() < 0.005:
            coordinator.flush_cache()
        if plans := schedule_by_priority(coordinator, events):
            events.update("forced" for plan in plans for chunk in plan.chunks if chunk.is_forced)
            results.append([rank.run(plan) for rank, plan in zip(ranks, plans, strict=True)])
            for rank, batch in zip(ranks, coordinator.in_flight[-1], strict=True):
                assert rank.stale_rows <= batch.unmeasured_rows
                events.update(["catch-up"] * len(batch.catch_ups))
                events.update(["stale draft"] * len(batch.unmeasured_rows))
        assert results or coordinator.is_idle  # or nothing would wake the engine core
        if results and rng.random() < 0.6:
            for output in coordinator.commit(results.popleft()):
                request = open_requests[output.id]
                received[output.id] += output.tokens
                if output.finish_reason:
                    assert received[output.id] == solo_run(open_requests.pop(output.id))
                    stopped = output.tokens[-1] in request.stop_token_ids
                    assert output.finish_reason == ("stop" if stopped else "length")
                    hit = "windowed hit" if output.num_cached_tokens > window else "cache hit"
                    events.update([output.finish_reason, *[hit] * (output.num_cached_tokens > 0)])
        for scheduler in coordinator.schedulers:
            check_pages(scheduler)
        if not unsent and coordinator.is_idle:
            assert not open_requests
            assert not any(coordinator.pages(kind).held for kind in CacheKind)
            events.update(["state hit"] * sum(rank.num_state_hits for rank in ranks))
            events += sum((rank.num_loads for rank in ranks), Counter())
            for scheduler, rank in zip(coordinator.schedulers, ranks, strict=True):
                last = scheduler.make_plan(scheduler.schedule(0, NO_SPECULATION), [])
                assert set(last.finished_grammars) == rank.grammars.keys()
            return events
    pytest.fail(f"seed {seed} makes no progress")


@pytest.mark.parametrize(
    "seeds", [range(80), pytest.param(range(80, 400), marks=pytest.mark.slow)], ids=str
)
def test_random_traffic(seeds, monkeypatch):
    monkeypatch.setattr("outrider.cluster.scheduler.shared_prefix._MIN_SHARED_TOKENS", 8)
    monkeypatch.setattr("outrider.cluster.scheduler.scheduler._GRAMMARS_AHEAD", 1)
    events = sum(map(simulate, seeds), Counter())
    assert set(events) == {
        "stop",
        "length",
        "cache hit",
        "windowed hit",
        "state hit",
        "queued",
        "prefill",
        "decoding",
        "preempted",
        "catch-up",
        "stale draft",
        "forced",
        "less urgent preempted",
        *(f"{kind} from the host" for kind in CacheKind),
    }
