"""When a pool of recorded texts turns requests away without working out their pages."""

import pytest

from outrider.cluster.scheduler.kv_cache.page_pool import PagePool
from outrider.cluster.scheduler.speculation.text_pool import PooledText, TextPool
from outrider.workers.messages import RecordedText

NUMBER = 5  # of the pool's one text


@pytest.fixture
def pool():
    """Half of its pages are a text's, and half are reserved."""
    store = PagePool(4)
    pool = TextPool(store, max_pages=4, max_texts=8)
    pool.add(PooledText(RecordedText([0, 0], 1, [0], 0), store.allocate(2), NUMBER))
    assert pool.reserve(2, 0)
    assert not pool.reserve(1, 0)
    return pool


def test_it_is_full_until_a_reservation_ends(pool):
    assert pool.is_full(0)
    pool.cancel(2)
    assert not pool.is_full(0)
    assert pool.reserve(2, 0)


def test_a_stale_text_gives_way(pool):
    assert pool.is_full(NUMBER)
    assert not pool.is_full(NUMBER + 1)
    assert pool.reserve(2, NUMBER + 1)


def test_a_used_text_gives_way_unless_it_is_pinned(pool):
    pool.use(*pool)
    pool.is_pinned = True
    assert pool.is_full(0)
    pool.is_pinned = False
    assert not pool.is_full(0)
    assert pool.reserve(2, 0)
