"""Seeded random traffic against a model of a rank that checks all it would read from a cache."""

import random
from collections import ChainMap, Counter, deque
from dataclasses import replace
from itertools import dropwhile

import msgspec
import pytest

from outrider.cluster.core.coordinator import Coordinator
from outrider.cluster.ipc.messages import EngineCoreRequest, ResumeState, ThinkingBudget
from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.grammar_queue import GrammarQueue
from outrider.cluster.scheduler.request import SequenceState
from outrider.cluster.scheduler.scheduler import Scheduler
from outrider.cluster.scheduler.speculation.acceptance import AcceptanceStats
from outrider.cluster.scheduler.speculation.tuner import TreeShapeTuner
from outrider.configs.cache_kind import CacheKind
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShape, TreeShapeSet
from outrider.workers.messages import (
    SCRATCH_PAGE,
    LogitsParams,
    SamplerParams,
    StepResult,
    StepSize,
)

FULL, WINDOW, RECURRENT = CacheKind
STOP, THINK, END_THINK = 0, 1, 2
BLANKS = frozenset(range(3, 38))  # many, or few outputs would begin to think
PLAIN = TreeShapeTuner(TreeShapeSet({NO_SPECULATION: 4}), [])
SHAPES = [NO_SPECULATION, TreeShape(3, 1, 4), TreeShape(2, 4, 12), TreeShape(5, 4, 8)]


def next_token(text, seed):
    return hash((*text, seed % 2)) % 40


def is_out_of_budget(budget, output):
    if budget.start_tokens:
        opening, *output = [*dropwhile(BLANKS.__contains__, output)] or [None]
        if opening != THINK:
            return False
    return len(output) == budget.num_tokens and END_THINK not in output


def solo_run(request):
    text, budget = list(request.prompt), request.thinking_budget
    while len(text) < request.max_length:
        is_forced = budget and is_out_of_budget(budget, text[len(request.prompt) :])
        text.append(END_THINK if is_forced else next_token(text, request.sampling.seed))
        if text[-1] in request.stop_token_ids:
            break
    return text[len(request.prompt) :]


class ModelRank:
    """A slot holds the text that its entry depends on: the prefix and, for the draft, one more."""

    def __init__(self, config, rng):
        self.config, self.rng = config, rng
        self.slots, self.tables, self.seeds, self.texts = {}, {}, {}, {}
        self.filters, self.drafted, self.has_stale_draft = {}, {}, {}
        self.window_slots, self.window_tables = {}, {}
        self.states, self.state_tables, self.num_state_hits = {}, {}, 0
        self.grammars, self.compiling = {}, []
        self.salts, self.slot_salts = {}, {}  # by request id or row, and by slot
        self.host, self.num_loads = {}, Counter()

    def run(self, plan):
        self.shape = plan.shape
        for request_id in plan.finished_grammars:
            del self.grammars[request_id]
        assert not self.grammars.keys() & plan.new_grammars.keys()  # none is sent twice
        self.grammars |= plan.new_grammars
        assert len(self.grammars) <= self.config.max_running_requests + 1
        self.compiling += plan.new_grammars
        num_compiled = self.rng.randrange(2)
        compiled, self.compiling = self.compiling[:num_compiled], self.compiling[num_compiled:]
        for new in plan.new_requests:
            if new.logits_params:
                assert (self.grammars[new.id], new.logits_params.grammar) == (f"of {new.id}", None)
            self.seeds[new.row], self.tables[new.row] = new.sampling.seed, []
            self.texts[new.row], self.filters[new.row] = None, new.sampling.filters
            self.window_tables[new.row], self.salts[new.row] = {}, self.salts[new.id]
        for kind in plan.new_pages.keys() & {FULL, WINDOW}:
            pages = (page for new_pages in plan.new_pages[kind] for page in new_pages.pages)
            assert all(SCRATCH_PAGE < page <= self.config.num_pages[kind] for page in pages)
        for new_pages in plan.new_pages.get(WINDOW, ()):
            self.window_tables[new_pages.row].update(enumerate(new_pages.pages, new_pages.start))
        for new_pages in plan.new_pages.get(FULL, ()):
            assert new_pages.start == len(self.tables[new_pages.row])
            self.tables[new_pages.row] += new_pages.pages
        for kind, copies in plan.host_copies.items():
            for host_page, page in copies.offloads.items():
                assert 0 <= host_page < self.config.num_host_pages[kind]
                self.host[kind, host_page] = [
                    cache.get(key) for cache, key in self._entries(kind, page)
                ]
        for new_pages in plan.new_pages.get(RECURRENT, ()):
            assert all(0 <= slot <= self.config.num_pages[RECURRENT] for slot in new_pages.pages)
            table = self.state_tables.setdefault(
                new_pages.row, {}
            )  # it keeps older requests' slots
            table.update(enumerate(new_pages.pages, new_pages.start))
            if new_pages.copy_of:
                self.states[new_pages.pages[0]] = self.states[new_pages.copy_of]
                self.num_state_hits += 1
        for kind, copies in plan.host_copies.items():
            self.num_loads[f"{kind} from the host"] += len(copies.loads)
            for page, host_page in copies.loads.items():
                saved = zip(self._entries(kind, page), self.host[kind, host_page], strict=True)
                for (cache, key), value in saved:
                    cache[key] = value
        rows = plan.tree_rows + [chunk.row for chunk in plan.chunks]
        assert len(set(rows)) == len(rows)
        assert max(rows, default=0) < self.config.max_running_requests
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.config.chunked_prefill_size

        assert all(StepSize.covering(plan.sizes).holds(size) for size in plan.sizes)
        assert not plan.sizes or plan.size in plan.sizes
        assert all(self.filters[row] <= plan.filters for row in rows)

        self.stale_rows = {row for row in plan.tree_rows if self.has_stale_draft[row]}
        assert (
            sum(catch_up.length for catch_up in plan.catch_ups) <= self.config.chunked_prefill_size
        )
        for catch_up in plan.catch_ups:
            assert self.slots[self._slot(catch_up.row, catch_up.start)][-2] == catch_up.first_token
            self._draft(catch_up.row, catch_up.start, catch_up.length)
        accepted = [self._decode(row) for row in plan.tree_rows]
        chunk_tokens = [self._prefill(chunk) for chunk in plan.chunks]
        result = StepResult(plan.step, accepted, chunk_tokens, compiled_grammars=tuple(compiled))
        for row in rows:
            text = self.texts[row]
            for index in range(len(text) - 1):
                assert self.slots[self._slot(row, index)] == text[: index + 2]
                assert self.slot_salts[self._slot(row, index)] == self.salts[row]
            self.has_stale_draft[row] = not self._is_drafted(row, len(text) - 1)
        return result

    def _entries(self, kind, page):
        if kind is RECURRENT:
            return [(self.states, page)]
        caches = (
            [self.slots, self.slot_salts, self.drafted] if kind is FULL else [self.window_slots]
        )
        return [(cache, (page, n)) for cache in caches for n in range(self.config.page_size)]

    def _decode(self, row):
        text, start = self.texts[row], len(self.texts[row])
        for _ in range(self.rng.randint(1, self.shape.max_accept_length)):
            text += (next_token(text, self.seeds[row]),)
        self._write(row, start - 1, text, self.shape.lookahead)
        self._attend_in_window(row, start - 1, text, self.shape.size)
        self._recur(row, start - 1, text[:-1])
        return list(text[start:])

    def _prefill(self, chunk):
        prefix = self.slots[self._slot(chunk.row, chunk.start - 1)] if chunk.start else ()
        assert prefix[chunk.start :] in ((), tuple(chunk.tokens[:1]))
        text = (*prefix[: chunk.start], *chunk.tokens)
        last = (
            next_token(text, self.seeds[chunk.row])
            if chunk.next_token is None
            else chunk.next_token
        )
        self._write(
            chunk.row, chunk.start, (*text, last), len(chunk.tokens) + self.shape.num_draft_slots
        )
        self._attend_in_window(chunk.row, chunk.start, text, len(chunk.tokens))
        self._recur(chunk.row, chunk.start, text)
        return last

    def _recur(self, row, start, text):
        """A state is the text that it has read."""
        if interval := self.config.snapshot_interval:
            table = self.state_tables[row]
            assert table[0] != SCRATCH_PAGE
            assert start == 0 or self.states[table[0]] == text[:start]
            for column in range(start // interval + 1, len(text) // interval + 1):
                self.states[table[column]] = text[: column * interval]
            self.states[table[0]] = text

    def _attend_in_window(self, row, start, text, count):
        if not self.config.window:
            return
        for index in range(max(start - self.config.window + 1, 0), start + count):
            page, offset = divmod(index, self.config.page_size)
            slot = self.window_tables[row][page], offset
            if index >= start:
                self.window_slots[slot] = text[: index + 1] if index < len(text) else None
            else:
                assert self.window_slots[slot] == text[: index + 1]

    def _write(self, row, start, text, lookahead):
        self.texts[row] = text
        for index in range(start, start + lookahead):
            self.slot_salts[self._slot(row, index)] = self.salts[row]
            self.slots[self._slot(row, index)] = (
                text[: index + 2] if index < len(text) - 1 else None
            )

        if self.shape.depth or not self.config.draft_can_fall_behind:
            self._draft(row, start, lookahead)
        else:
            self.drafted |= {self._slot(row, start + n): None for n in range(lookahead)}

    def _draft(self, row, start, length):
        """A draft entry is good only if all before it were when it was written."""
        is_good = self._is_drafted(row, start)
        for slot in (self._slot(row, start + n) for n in range(length)):
            self.drafted[slot] = self.slots.get(slot) if is_good else None

    def _is_drafted(self, row, length):
        slots = (self._slot(row, index) for index in range(length))
        return all(self.drafted.get(slot) == self.slots[slot] for slot in slots)

    def _slot(self, row, index):
        page, offset = divmod(index, self.config.page_size)
        return self.tables[row][page], offset


class RandomTuner:
    def __init__(self, shapes, rng):
        self.choose = lambda num_rows: rng.choice(shapes)
        self.observe = lambda *step: None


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
    batches = [scheduler.schedule(step, SHAPES[1]) for step in range(7)]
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
