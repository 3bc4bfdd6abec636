"""What online training learns from, and when it swaps."""

import random
from collections import Counter
from itertools import count

import pytest
import torch

from outrider.cluster.ipc.messages import EngineCoreRequest
from outrider.cluster.scheduler.request import RunningRequest, SequenceState
from outrider.cluster.scheduler.speculation.online_training import TrainingPlanner
from outrider.configs.training import padded_length
from outrider.workers import control
from outrider.workers.messages import SamplerParams
from outrider.workers.training.data import collate

CPU = torch.device("cpu")
LARGE_STORE, SMALL_STORE = (2**16, 4), (16 * (128 // 4 + 3), 4)  # pages, and their size


def serve(planner, tokens, prompt_length):
    """Returns whether the request was recorded."""
    return serve_together(planner, [tokens], prompt_length, len(tokens))


def serve_together(planner, texts, prompt_length, max_length):
    """All start at once, and the longest ends last. Returns how many were given pages."""
    running, num_recorded = {}, 0
    for tokens in texts:
        request = EngineCoreRequest("", tokens[:prompt_length], SamplerParams(0), max_length)
        own = RunningRequest(SequenceState.of(request), 0, prompt_length, 0, 0, 0)
        running[own] = tokens
        num_recorded += bool(planner.recorder.start(own, 0))
    for own in sorted(running, key=lambda each: len(running[each])):
        own.sequence.tokens = running[own]
        planner.recorder.stop(own)
    return num_recorded


def commands_of(planner, candidate_steps=100):
    while planner.has_work:
        yield (command := planner.next_command())
        planner.observe(command, [control.DraftScores(300, 100, candidate_steps)])


def filled(seed, max_output=32, max_length=128):
    """A request's tokens count up from a multiple of 1,000, and each is sent twice."""
    rng, prompt_lengths = random.Random(seed), {}
    planner = TrainingPlanner(*LARGE_STORE, max_output, max_length)
    for name in range(150):
        prompt_lengths[name] = length = rng.choice([1, 5, 90, 400])
        for _ in range(2):
            num_tokens = length + rng.choice([0, 1, 2, 9, 31, 200])
            serve(planner, [*range(1000 * name, 1000 * name + num_tokens)], length)
    return planner, prompt_lengths


@pytest.mark.parametrize(("seed", "limits"), [(0, (32, 128)), (1, (32, 64)), (2, (4, 8))])
def test_batches_fit_and_held_out_prompts_are_never_trained_on(seed, limits):
    planner, prompt_lengths = filled(seed, *limits)
    uses = {control.TrainDraft: Counter(), control.CompareDrafts: Counter()}
    for command in commands_of(planner):
        texts = command.texts
        batch = collate(texts, CPU)
        assert batch.windows.numel() <= padded_length(limits[0])
        assert batch.contexts.numel() <= padded_length(limits[1])
        for text in texts:
            name, first = divmod(text.tokens[0], 1000)
            last_of_prompt, *output = (x % 1000 for x in text.tokens[text.prompt_length - 1 :])
            assert first == 0
            assert output == [*range(last_of_prompt + 1, output[-1] + 1)]
            assert output[0] >= prompt_lengths[name]
            uses.get(type(command), Counter())[name] += 1
    trained, compared = uses.values()
    assert len(trained) > 80
    assert len(compared) > 3
    assert not trained.keys() & compared.keys()
    assert max(trained.values()) == 2 * 4


def test_no_text_is_used_again_while_a_fresh_one_waits():
    planner, used = TrainingPlanner(*LARGE_STORE, 64, 256), []
    for name in range(200):
        serve(planner, [name, 0, 0], 1)
    for command in commands_of(planner):
        if isinstance(command, control.TrainDraft):
            used += [text.tokens[0] for text in command.texts]
    num_texts = len(set(used))
    assert len(set(used[:num_texts])) == num_texts > 150
    assert len(used) > 3.9 * num_texts


def test_all_parts_of_long_outputs_are_learned_from():
    planner = TrainingPlanner(*LARGE_STORE, 32, 128)
    for name in range(100):
        serve(planner, [name, *range(1, 1000)], 1)
    starts = [p.text.tokens[p.text.prompt_length] for p in planner.recorder.trained_on]
    assert {start // 200 for start in starts} == {*range(5)}


def test_a_rollouts_longest_output_does_not_cost_the_next_its_texts():
    planner = TrainingPlanner(*LARGE_STORE, 32, 128)
    for first in (0, 100):
        texts = [[first + n] * (30 if n else 1000) for n in range(100)]
        serve_together(planner, texts, 1, 1000)
    assert len(planner.recorder.trained_on) + len(planner.recorder.held_out) > 190


@pytest.mark.parametrize("sleeps", [False, True])
def test_it_starts_although_each_rollouts_texts_displace_the_last(sleeps):
    """Room is reserved for 1,024 tokens of output, so fewer than 64 requests get it at once."""
    planner, has_work = TrainingPlanner(4096, 16, 1024, 4096), []
    for first in (0, 100):
        serve_together(planner, [[first + n] * 50 for n in range(100)], 10, 4096)
        has_work.append(planner.has_work)
        if sleeps:
            planner.forget_texts()
        planner.recorder.on_new_weights()
    assert has_work == [False, True]


def test_a_full_store_records_only_in_place_of_used_or_stale_texts(monkeypatch):
    monkeypatch.setattr("outrider.cluster.scheduler.speculation.recorder._STALE_AFTER", 1000)
    planner, names = TrainingPlanner(*SMALL_STORE, 128, 512), count()

    def num_recorded(num_requests):
        return sum(serve(planner, [next(names)] * 128, 64) for _ in range(num_requests))

    capacity = num_recorded(200)
    assert 16 <= capacity < 20
    assert num_recorded(200) == 0
    commands = commands_of(planner)  # it starts, although 64 texts would never fit
    assert isinstance(next(commands), control.StartTraining)
    assert len(next(commands).texts) == num_recorded(200) == 2
    planner.recorder.on_new_weights()
    assert num_recorded(200) == capacity
    assert num_recorded(700) == 0
    assert num_recorded(400) == capacity


def test_a_comparison_keeps_its_texts_until_it_ends():
    planner, names = TrainingPlanner(*SMALL_STORE, 64, 128), count()

    def held_out_after_traffic():
        for _ in range(200):
            serve(planner, [next(names)] * 128, 64)
        return {*planner.recorder.held_out}

    before, commands = held_out_after_traffic(), commands_of(planner)
    compared = next(c for c in commands if isinstance(c, control.CompareDrafts)).texts
    assert len(compared) < len(before)
    assert held_out_after_traffic() == before
    next(c for c in commands if isinstance(c, control.TrainDraft))
    assert held_out_after_traffic().isdisjoint(before)


@pytest.mark.parametrize(("candidate_steps", "swaps"), [(120, False), (99, False), (80, True)])
def test_only_a_clearly_better_drafter_is_swapped_in(candidate_steps, swaps):
    planner, _ = filled(0)
    num_swaps = sum(isinstance(c, control.SwapDraft) for c in commands_of(planner, candidate_steps))
    assert (num_swaps > 0, planner.stats.num_swaps) == (swaps, num_swaps)
    assert planner.stats.gain == pytest.approx(1.25**num_swaps)
    assert planner.stats.accept_length == pytest.approx(3.75 if swaps else 3)
