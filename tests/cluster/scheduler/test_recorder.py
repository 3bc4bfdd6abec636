"""Seeded random traffic against a model of the feature store."""

import random
from collections import Counter, deque

import msgspec
import pytest

from outrider.cluster.core.coordinator import Coordinator
from outrider.cluster.ipc.messages import EngineCoreRequest, ResumeState, ThinkingBudget
from outrider.cluster.scheduler.config import SchedulerConfig
from outrider.cluster.scheduler.scheduler import Scheduler
from outrider.cluster.scheduler.speculation.acceptance import AcceptanceStats
from outrider.cluster.scheduler.speculation.online_training import TrainingPlanner
from outrider.configs.speculative.tree_shape import TreeShapeSet
from outrider.workers import control
from outrider.workers.messages import SamplerParams
from tests.cluster.scheduler.model_rank import END_THINK, FULL, STOP, ModelRank, solo_run
from tests.cluster.scheduler.test_random_traffic import SHAPES, RandomTuner


class RecordingRank(ModelRank):
    """A slot of the store holds the text up to its token, and the version of the weights."""

    def __init__(self, config, rng):
        super().__init__(config, rng)
        self.store, self.feature_pages, self.version = {}, {}, 0

    def run(self, plan):
        self.feature_pages |= {new.row: new.feature_pages or {} for new in plan.new_requests}
        return super().run(plan)

    def _write(self, row, start, text, lookahead):
        super()._write(row, start, text, lookahead)
        for index in range(start, start + lookahead):
            column, offset = divmod(index, self.config.page_size)
            if page := self.feature_pages[row].get(column):
                entry = (text[: index + 1], self.version) if index < len(text) - 1 else None
                self.store[page * self.config.page_size + offset] = entry


def check_text(text, ranks, events):
    """Its slots hold the states of one request's tokens, in order, and of one version."""
    prefixes, versions = zip(*(ranks[text.group].store[slot] for slot in text.slots), strict=True)
    whole, positions = prefixes[-1], [len(prefix) - 1 for prefix in prefixes]
    assert all(prefix == whole[: len(prefix)] for prefix in prefixes)
    assert [whole[n] for n in positions] == text.tokens[:-1]
    assert positions == sorted(set(positions))
    assert positions[text.prompt_length - 1 :] == [*range(len(whole))][-text.answer_length :]
    assert len(set(versions)) == 1
    events["whole" if len(positions) == len(whole) else "cut" if not positions[0] else "late"] += 1


def check_pages(recorder, num_pages, events):
    """No page is lost, and one that a request has yet to fill is nobody else's."""
    kept = [page for pooled in (*recorder.trained_on, *recorder.held_out) for page in pooled.pages]
    written = []
    for running, recording in recorder._recordings.items():
        for column, page in recording.pages.items():
            (kept if column < running.num_cached_pages else written).append(page)
    assert len({*kept, *written}) == len({*kept}) + len(written) == recorder.store.counts().held
    assert all(0 < page <= num_pages for page in (*kept, *written))
    events.update(["shared"] * (len({*kept}) < len(kept)))


def random_request(rng, name, history):
    prompt = [*rng.choice(history)[: rng.randrange(45)], rng.randrange(40)]
    stops = frozenset([STOP] if rng.random() < 0.5 else [])
    limit = rng.randint(len(prompt) + 1, 60)
    budget = ThinkingBudget(rng.randrange(9), END_THINK) if rng.random() < 0.2 else None
    options = {"thinking_budget": budget, "priority": rng.choice([0, 0, -1])}
    request = EngineCoreRequest(name, prompt, SamplerParams(0, 1.0), limit, stops, **options)
    history.append(prompt + (answer := solo_run(request)))
    resumed = answer[: rng.randrange(len(answer))] if rng.random() < 0.1 else []
    return msgspec.structs.replace(request, resume=ResumeState(tuple(resumed)))


def simulate(seed):
    rng, events = random.Random(seed), Counter()
    shapes, page_size = TreeShapeSet(dict.fromkeys(SHAPES, 16)), rng.choice([1, 3, 16])
    num_kv_pages = -(-(rng.choice([120, 900]) + shapes.inflight_lookahead) // page_size)
    limits = (rng.choice([4, 16]), rng.choice([7, 64]))
    config = SchedulerConfig({FULL: num_kv_pages}, page_size, *limits, True, shapes.lookahead)
    num_pages = 16 * (rng.choice([16, 64]) // page_size + 3)
    planner = TrainingPlanner(num_pages, page_size, *rng.choice([(8, 24), (64, 128)]))
    recorder, ranks = planner.recorder, [RecordingRank(config, rng) for _ in range(seed % 2 + 1)]
    schedulers = [Scheduler(config, None, planner, group) for group in range(len(ranks))]
    coordinator = Coordinator(schedulers, RandomTuner(SHAPES, rng), AcceptanceStats())

    history, num_sent, results = [[rng.randrange(40) for _ in range(40)]], 0, deque()
    while num_sent < 150 or not coordinator.is_idle:
        while num_sent < 150 and rng.random() < 0.3:
            coordinator.add(random_request(rng, name := str(num_sent := num_sent + 1), history))
            for rank in ranks:
                rank.salts[name] = b""
        if rng.random() < 0.1:
            coordinator.abort(str(rng.randint(0, num_sent)))
        if plans := coordinator.schedule():
            results.append([rank.run(plan) for rank, plan in zip(ranks, plans, strict=True)])
        is_call_due = rng.random() < 0.1
        while results and (is_call_due or rng.random() < 0.5):
            coordinator.commit(results.popleft())
        if is_call_due and rng.random() < 0.06:
            coordinator.retract()
            coordinator.flush_cache()
            if rng.random() < 0.3:
                planner.forget_texts()
                for rank in ranks:
                    rank.store.clear()
            else:
                recorder.on_new_weights()
                for rank in ranks:
                    rank.version += 1
        elif is_call_due and planner.has_work:
            events[type(command := planner.next_command()).__name__] += 1
            for text in getattr(command, "texts", ()):
                check_text(text, ranks, events)
            planner.observe(command, [control.DraftScores(300, 100, 90)])
        check_pages(recorder, num_pages, events)

    for pooled in (*recorder.trained_on, *recorder.held_out):
        check_text(pooled.text, ranks, events)
    assert not recorder._recordings
    planner.forget_texts()
    assert recorder.store.counts().free == num_pages
    assert recorder.held_out.reserve(num_pages // 4, 0)
    assert recorder.trained_on.reserve(num_pages - num_pages // 4, 0)
    events.update(["preempted"] * coordinator.counts().num_preemptions)
    return events


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 150), marks=pytest.mark.slow)], ids=str
)
def test_every_text_keeps_its_own_features_and_no_page_leaks(seeds, monkeypatch):
    monkeypatch.setattr("outrider.cluster.scheduler.speculation.online_training._FIRST_TEXTS", 16)
    assert set(sum(map(simulate, seeds), Counter())) == {
        *("whole", "cut", "late", "shared", "preempted"),
        *("StartTraining", "TrainDraft", "CompareDrafts", "SwapDraft"),
    }
