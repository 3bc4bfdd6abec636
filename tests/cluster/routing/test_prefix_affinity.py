import random

import pytest

from outrider.cluster.routing.prefix_affinity import PrefixAffinity
from tests.support import tiny

DOCUMENT, OTHER = tiny.prompts(600, 600)


def test_a_prefix_returns_to_its_replica_unless_that_is_much_busier():
    affinity = PrefixAffinity()
    assert affinity.choose(DOCUMENT, {"a": 1, "b": 0}) == "b"
    assert affinity.choose([*DOCUMENT[:500], 1, 2], {"a": 0, "b": 5}) == "b"
    assert affinity.choose(OTHER, {"a": 0, "b": 1}) == "a"
    assert affinity.choose(DOCUMENT, {"a": 0, "b": 30}) == "a"


@pytest.mark.parametrize("num_streams", [4, 16, 64])
@pytest.mark.parametrize("length", [40, 100, 600, 5000])
def test_a_shared_system_prompt_leaves_no_replica_idle(length, num_streams):
    affinity, (system, *questions), chosen = PrefixAffinity(), tiny.prompts(length, *[99] * 400), []
    for question in questions:
        loads = {name: chosen[1 - num_streams :].count(name) for name in "abcd"}
        chosen.append(affinity.choose(system + question, loads))
    assert all(chosen[-100:].count(name) >= 20 for name in "abcd")


def test_a_long_document_stays_on_one_replica_for_its_few_questions():
    affinity, loads, (document,) = PrefixAffinity(), {"a": 0, "b": 0}, tiny.prompts(8000)
    for question in range(10):
        loads[affinity.choose(document + [question] * 100, loads)] += 1
    assert loads == {"a": 10, "b": 0}


def test_a_replica_that_is_gone_is_not_chosen():
    affinity = PrefixAffinity()
    assert affinity.choose(DOCUMENT, {"a": 0, "b": 1}) == "a"
    assert affinity.choose(DOCUMENT, {"b": 1, "c": 0}) == "c"


@pytest.mark.parametrize("turn_lengths", [(50, 200), (100, 300), (300, 900)], ids=str)
def test_conversations_return_to_their_replica_under_a_long_system_prompt(turn_lengths):
    affinity, rng, (system,) = PrefixAffinity(), random.Random(0), tiny.prompts(20_000)
    texts, homes, running, returns = [list(system) for _ in range(96)], {}, [], []
    for index in [*range(96), *rng.choices(range(96), k=300)]:
        texts[index] += rng.choices(range(256), k=rng.randrange(*turn_lengths))
        replica = affinity.choose(texts[index], {name: running.count(name) for name in "abcd"})
        if index in homes:
            returns.append(homes[index] == replica)
        homes[index], running = replica, [*running[-63:], replica]  # 64 requests at a time
    assert sum(returns) >= 0.95 * len(returns)
    assert all(list(homes.values()).count(name) >= 12 for name in "abcd")


def test_a_prefix_draws_only_prompts_of_the_same_salt():
    affinity = PrefixAffinity()
    assert affinity.choose(DOCUMENT, {"a": 0, "b": 1}, b"one") == "a"
    assert affinity.choose(DOCUMENT, {"a": 1, "b": 0}, b"one") == "a"
    assert affinity.choose(DOCUMENT, {"a": 1, "b": 0}, b"two") == "b"
    assert affinity.choose(DOCUMENT, {"a": 1, "b": 0}) == "b"
