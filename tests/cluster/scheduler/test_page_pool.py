import random

import pytest

from outrider.cluster.scheduler.kv_cache.page_pool import PagePool
from outrider.cluster.scheduler.kv_cache.prefix_cache import further_page_hashes


def hashes_of(tokens, page_size=2):
    return list(further_page_hashes([], tokens, page_size, b""))


def test_a_hash_covers_the_prefix_and_the_token_after_its_page():
    assert len(hashes_of([1, 2, 3, 4])) == 1
    assert hashes_of([1, 2, 3, 4, 5])[0] == hashes_of([1, 2, 3, 9])[0] != hashes_of([1, 2, 9])[0]
    assert hashes_of([1, 2, 3, 4, 5])[1] != hashes_of([9, 2, 3, 4, 5])[1]


def test_eviction_takes_the_oldest_request_from_its_end():
    pool, chains = PagePool(4), [[b"a", b"ab"], [b"x", b"xy"]]
    for keys in chains:
        pages = pool.allocate(2)
        for page, key in zip(pages, keys, strict=True):
            pool.prefix_cache.insert(page, key)
        pool.release(pages)
    pool.allocate(1)
    assert [len(pool.prefix_cache.match(keys)) for keys in chains] == [1, 2]


@pytest.mark.parametrize("seed", range(10))
def test_random_use_against_a_plain_model(seed):
    rng, pool = random.Random(seed), PagePool(24)
    holdings, contents, num_hits = [], {}, 0
    for _ in range(2000):
        if holdings and rng.random() < 0.45:
            pool.release(holdings.pop(rng.randrange(len(holdings))))
        else:
            keys = hashes_of([rng.randrange(2) for _ in range(rng.randint(3, 12))])
            shared = pool.prefix_cache.match(keys)
            assert [contents[page] for page in shared] == keys[: len(shared)]
            needed, before = len(keys) - len(shared), pool.num_available
            cost = len(set(shared).difference(*holdings)) + needed
            assert pool.has_room(shared, needed) == (cost <= before)
            if cost <= before:
                pool.acquire(shared)
                fresh = pool.allocate(needed)
                assert pool.num_available == before - cost
                assert not set(fresh) & {page for pages in [*holdings, shared] for page in pages}
                for page, key in zip(fresh, keys[len(shared) :], strict=True):
                    contents[page] = key
                    pool.prefix_cache.insert(page, key)
                holdings.append(shared + fresh)
                num_hits += bool(shared)
        total, free, cached, held = pool.counts()
        assert held == len({page for pages in holdings for page in pages})
        assert free + cached + held == total == 24
    assert num_hits > 50
