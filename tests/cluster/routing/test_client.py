"""One request's trouble stays its own, and no text waits for a later output."""

import asyncio
import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest

from outrider.cluster.routing import replica_watcher
from outrider.cluster.routing.client import UnavailableError
from outrider.cluster.routing.stream_interval import StreamInterval
from tests.support.replicas import Cluster, new_state


async def next_chunk(cluster, stream):
    """Runs one step once the stream waits for it."""
    chunk = asyncio.ensure_future(anext(stream))
    await asyncio.sleep(0)
    cluster.step()
    return await asyncio.wait_for(chunk, 10)


def test_text_within_the_interval_is_sent_when_that_ends(monkeypatch):
    async def run():
        cluster = Cluster(1, 0)
        async with contextlib.aclosing(cluster.client.stream([new_state("a")])) as stream:
            return [await next_chunk(cluster, stream) for _ in range(2)]

    monkeypatch.setattr(StreamInterval, "seconds", lambda *_: 0.1)
    assert asyncio.run(run()) == [{0: "x"}, {0: "x"}]


def test_the_last_text_does_not_wait_for_the_interval(monkeypatch):
    async def run():
        cluster = Cluster(1, 0)
        stream = cluster.client.stream([new_state("a", length=3)])
        return [await next_chunk(cluster, stream) for _ in range(2)]

    monkeypatch.setattr(StreamInterval, "seconds", lambda *_: 3600)
    assert asyncio.run(run()) == [{0: "x"}, {0: "x"}]


def test_an_output_that_cannot_be_detokenized_fails_only_its_request():
    async def run():
        cluster, broken = Cluster(1, 1), new_state("broken")
        broken.tokenizer = SimpleNamespace(join_bytes=mock.Mock(side_effect=KeyError("é")))
        with pytest.raises(UnavailableError, match="KeyError"):
            await next_chunk(cluster, cluster.client.stream([broken]))
        return cluster

    cluster = asyncio.run(run())
    assert (list(cluster.pool.ready[0].running), cluster.states["0.0"].text) == (["0.0"], "x")
    assert cluster.stats.finish_reasons == {"error": 1}


def test_polling_outlives_an_unexpected_error(monkeypatch, caplog):
    watcher = Cluster(1, 0).client.watcher
    poll = mock.AsyncMock(side_effect=[RuntimeError("odd"), None, asyncio.CancelledError])
    monkeypatch.setattr(watcher, "poll", poll)
    monkeypatch.setattr(replica_watcher, "_POLL_SECONDS", 0)
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(watcher.poll_forever())
    assert "RuntimeError: odd" in caplog.text


def test_a_large_batch_is_sent_in_turns_and_a_small_request_goes_between():
    async def run():
        cluster = Cluster(1, 0)
        cluster.pool.ready[0].report.max_length = 10**6
        large = [new_state(str(n), 10**6, [0] * 2**17) for n in range(6)]
        submit, sent = cluster.client.submit, cluster.pool.ready[0].running
        with submit(large, cluster.stats), submit([new_state("small")], cluster.stats):
            async with asyncio.timeout(10):
                while len(sent) < 7:
                    await asyncio.sleep(0.01)
            return list(sent)

    assert asyncio.run(run()) == ["0", "1", "small", "2", "3", "4", "5"]
