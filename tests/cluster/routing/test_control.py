"""Control calls over real sockets. The tests play two engine cores."""

import asyncio
import contextlib
from types import SimpleNamespace

import msgspec
import pytest
import zmq
import zmq.asyncio

from outrider.cluster.ipc.messages import CoreStatus, EngineCoreOutputs
from outrider.cluster.ipc.transport import listen
from outrider.cluster.routing.control import call_every_rank
from outrider.cluster.routing.replica_pool import ReplicaPool
from outrider.configs.errors import RequestError
from outrider.workers.control import ControlReply, FlushCache


@contextlib.asynccontextmanager
async def two_replicas():
    """The pool, and a function by which a replica answers its oldest call."""
    pool, cores, reports = ReplicaPool("model", 9), {}, []
    for name in "ab":
        cores[name], endpoint = listen(zmq.asyncio.Context.instance(), zmq.DEALER, "127.0.0.1")
        known = {"identity": "model", "max_length": 9, "failure": None, "status": CoreStatus(None)}
        reports.append(SimpleNamespace(name=name, endpoint=endpoint, **known))
    for replica in pool.update(reports)[0]:
        pool.mark_connected(replica)

    async def answer(name, *replies):
        await cores[name].recv()
        await cores[name].send(msgspec.msgpack.encode(EngineCoreOutputs([], [], [[*replies]])))
        await pool.replicas[name].recv()

    with cores["a"], cores["b"]:
        async with asyncio.timeout(20):
            yield pool, answer
    for replica in pool.ready:
        pool.remove(replica)


def call(pool):
    return asyncio.create_task(call_every_rank(pool, FlushCache()))


def test_replies_reach_their_own_call_after_a_caller_has_left():
    async def run():
        async with two_replicas() as (pool, answer):
            abandoned, second = call(pool), call(pool)
            await asyncio.sleep(0)
            abandoned.cancel()
            for name in "ba":
                await answer(name, ControlReply("first"))
                await answer(name, ControlReply(f"{name}0"), ControlReply(f"{name}1"))
            return await second

    assert asyncio.run(run()) == ["a0", "a1", "b0", "b1"]


def test_a_refusal_names_its_rank_and_a_lost_replica_is_not_waited_for():
    async def run():
        async with two_replicas() as (pool, answer):
            pending = call(pool)
            await answer("b", ControlReply(), ControlReply(error="no room"))
            pool.remove(pool.replicas["a"])
            with pytest.raises(RequestError, match="rank 1 of replica b: no room"):
                await pending

    asyncio.run(run())
