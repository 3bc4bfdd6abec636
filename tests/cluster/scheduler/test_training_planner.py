"""What online training learns from, and when it swaps."""

import random
from collections import Counter

import pytest
import torch

from outrider.cluster.scheduler.speculation.online_training import TrainingPlanner
from outrider.configs.training import padded_length
from outrider.workers import control
from outrider.workers.messages import TrainingSample
from outrider.workers.training.data import collate

CPU = torch.device("cpu")


def commands_of(planner, candidate_steps=100):
    while planner.has_work:
        yield (command := planner.next_command())
        planner.observe(command, [control.DraftScores(300, 100, candidate_steps)])


def filled(seed, max_output=32, max_length=128):
    """A request's tokens count up from a multiple of 1,000, and each is sent twice."""
    rng, planner, prompt_lengths = random.Random(seed), TrainingPlanner(max_output, max_length), {}
    for name in range(150):
        prompt_lengths[name] = length = rng.choice([1, 5, 90, 400])
        for _ in range(2):
            num_tokens = length + rng.choice([0, 1, 2, 9, 31, 200])
            planner.add([*range(1000 * name, 1000 * name + num_tokens)], length)
    return planner, prompt_lengths


@pytest.mark.parametrize(("seed", "limits"), [(0, (32, 128)), (1, (32, 64)), (2, (4, 8))])
def test_batches_fit_and_held_out_prompts_are_never_trained_on(seed, limits):
    planner, prompt_lengths = filled(seed, *limits)
    uses = {control.TrainDraft: Counter(), control.CompareDrafts: Counter()}
    for command in commands_of(planner):
        texts = command.texts
        batch = collate([TrainingSample(t.tokens, t.prompt_length) for t in texts], CPU)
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
    planner, used = TrainingPlanner(64, 256), []
    for name in range(200):
        planner.add([name, 0, 0], 1)
    for command in commands_of(planner):
        if isinstance(command, control.TrainDraft):
            used += [text.tokens[0] for text in command.texts]
    num_texts = len(set(used))
    assert len(set(used[:num_texts])) == num_texts > 150
    assert len(used) > 3.9 * num_texts


@pytest.mark.parametrize(("candidate_steps", "swaps"), [(120, False), (99, False), (80, True)])
def test_only_a_clearly_better_drafter_is_swapped_in(candidate_steps, swaps):
    planner, _ = filled(0)
    num_swaps = sum(isinstance(c, control.SwapDraft) for c in commands_of(planner, candidate_steps))
    assert (num_swaps > 0, planner.stats.num_swaps) == (swaps, num_swaps)
    assert planner.stats.gain == pytest.approx(1.25**num_swaps)
    assert planner.stats.accept_length == pytest.approx(3.75 if swaps else 3)
