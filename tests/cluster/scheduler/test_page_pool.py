import random
from itertools import takewhile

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
    assert [sum(map(pool.is_cached, keys)) for keys in chains] == [1, 2]


def test_the_host_keeps_what_is_evicted_last_and_never_overwrites_what_it_loads():
    pool = PagePool(1, num_host_pages=2)
    for key in (b"a", b"b", b"c", b"d"):
        pool.prefix_cache.insert(*(pages := pool.allocate(1)), key)
        pool.release(pages)
        pool.host.take_copies()
    assert [pool.is_cached(key) for key in (b"a", b"b", b"c", b"d")] == [False, True, True, True]
    assert pool.acquire([b"b"]) == [1]  # which evicts d, in place of c and not of the older b
    copies = pool.host.take_copies()
    assert (copies.offloads, copies.loads, pool.is_cached(b"c")) == ({0: 1}, {1: 1}, False)


@pytest.mark.parametrize("seed", range(10))
def test_random_use_against_a_plain_model(seed):
    rng, pool = random.Random(seed), PagePool(24)
    holdings, contents, num_hits = [], {}, 0
    for _ in range(2000):
        if holdings and rng.random() < 0.45:
            pool.release(holdings.pop(rng.randrange(len(holdings))))
        else:
            keys = hashes_of([rng.randrange(2) for _ in range(rng.randint(3, 12))])
            hit = list(takewhile(pool.is_cached, keys))
            shared = [pool.prefix_cache.page_by_hash[key] for key in hit]
            assert [contents[page] for page in shared] == keys[: len(shared)]
            needed, before = len(keys) - len(shared), pool.num_available
            cost = len(set(shared).difference(*holdings)) + needed
            assert pool.has_room(hit, needed) == (cost <= before)
            if cost <= before:
                assert pool.acquire(hit) == shared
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
