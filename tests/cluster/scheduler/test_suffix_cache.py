"""Earlier outputs save steps, never change a token, and stay within their salt and their bound."""

import random

import pytest

from outrider.cluster.scheduler import suffix_cache
from outrider.cluster.scheduler.suffix_cache import SuffixCache
from tests.support import tiny
from tests.support.engines import GREEDY, make_engine, output_ids, verify_steps

# Hot, so that an output does not repeat itself, and the seed decides it whatever the prompt is.
PARAMS = GREEDY | {"temperature": 1000, "sampling_seed": 3, "max_new_tokens": 300}
FLAGS = {"speculative_suffix_cache_size": 4096}


def run(engine, prompt_seed, **params):
    return engine.generate(None, PARAMS | params, tiny.prompts(20, seed=prompt_seed))


@pytest.mark.parametrize("has_head", [False, True])
def test_a_repeated_output_is_drafted_within_its_salt_until_a_flush(target, tmp_path, has_head):
    if has_head:
        head = tiny.save_random_head(tmp_path, target)
        engine = make_engine(target, head, (1, 8, 9), speculative_ngram_merge="on", **FLAGS)
    else:
        engine = make_engine(target, None, (7, 1, 8), speculative_algorithm="NGRAM", **FLAGS)
    first, second, other = run(engine, 0), run(engine, 1), run(engine, 1, cache_salt="other")
    engine.flush_cache()
    flushed = run(engine, 1)
    assert output_ids(second) == output_ids(run(make_engine(target), 1))
    assert verify_steps(other) == verify_steps(flushed)
    assert 2.5 * verify_steps(second)[0] < min(verify_steps(first + other))


def test_the_output_of_a_request_that_does_not_speculate_is_not_kept(target):
    engine = make_engine(target, None, (7, 1, 8), speculative_algorithm="NGRAM", **FLAGS)
    run(engine, 0, speculative=False)
    assert verify_steps(run(engine, 1)) == verify_steps(run(engine, 1, cache_salt="other"))


def test_it_needs_an_ngram_branch(target, head):
    for draft in (None, head):
        with pytest.raises(ValueError, match="suffix-cache-size needs an n-gram branch"):
            make_engine(target, draft, **FLAGS)


@pytest.mark.parametrize("hashes_collide", [False, True])
def test_random_outputs(monkeypatch, hashes_collide):
    """Each salt has tokens of its own but for a few, by which the others' outputs could be hit."""
    if hashes_collide:
        monkeypatch.setattr(suffix_cache, "hash", lambda key: hash(key[1:]), raising=False)
    rng, cache, num_found = random.Random(0), SuffixCache(1000), 0
    for _ in range(300):
        own = rng.choice([10, 20])
        tokens = rng.choices([0, 1, own], k=rng.randint(2, rng.choice([60, 700])))
        salt, excerpts = bytes([own]), []
        for length in range(1, min(len(tokens), 40)):
            if text := cache.follow(salt, tokens[:length], excerpts):
                num_found += 1
                assert set(text) <= {0, 1, own}
                assert len(text) <= 512
        cache.add(salt, tokens, 1)
        assert cache.num_tokens <= 1000
    assert num_found > 300
