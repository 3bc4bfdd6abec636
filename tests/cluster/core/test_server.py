"""An engine core behind its socket. The tests play the rank and the API server."""

import threading
import time
from types import SimpleNamespace

import pytest
import zmq

from outrider.cluster.core import server as server_module
from outrider.cluster.core.coordinator import Coordinator
from outrider.cluster.core.remote_executor import RemoteExecutor
from outrider.cluster.core.server import EngineCoreServer
from outrider.cluster.ipc.messages import EngineCoreOutputs, EngineCoreRequest
from outrider.cluster.ipc.transport import Channel, listen, open_dealer
from outrider.configs.cache_kind import CacheKind
from outrider.workers.control import ControlCall, ControlReply, FlushCache
from outrider.workers.messages import Capacity, SamplerParams, StepPlan, StepResult
from tests.support.engines import config_of, make_engine
from tests.support.servers import wait_until

LENGTH = 5000


@pytest.fixture(scope="module")
def config(target):
    return config_of(make_engine(target, max_running_requests=1))


@pytest.fixture
def core(config):
    """The engine core, and the rank's and the API server's channels to it."""
    context = zmq.Context()
    rank, endpoint = listen(context, zmq.DEALER, "127.0.0.1")
    executor = RemoteExecutor(
        config.topology, [endpoint], Capacity({CacheKind.FULL: LENGTH}, LENGTH), []
    )
    server = EngineCoreServer(config, executor, "127.0.0.1")
    threading.Thread(target=server.run, daemon=True).start()
    with rank, open_dealer(context, server.endpoint) as api:
        api.connect(server.endpoint.address)
        api.rcvtimeo = rank.rcvtimeo = 20_000
        yield server, Channel(rank, StepPlan | ControlCall), Channel(api, EngineCoreOutputs)


def result_of(plan):
    return StepResult(plan.step, [[1]] * len(plan.tree_rows), [1] * len(plan.chunks))


def test_the_watchdog_counts_steps_and_long_calls_but_not_idle_time(core, config, monkeypatch):
    (server, rank, api), clock = core, SimpleNamespace(monotonic=time.monotonic)
    monkeypatch.setattr(server_module, "time", clock)

    def is_stuck_after(num_timeouts):
        later = clock.monotonic() + num_timeouts * config.watchdog_timeout
        clock.monotonic = lambda: later
        return server.is_stuck

    assert not is_stuck_after(100)
    api.send(ControlCall(FlushCache()))
    rank.recv()
    assert [is_stuck_after(9), is_stuck_after(2)] == [False, True]
    rank.send(ControlReply())
    api.recv()
    assert not is_stuck_after(100)
    api.send(EngineCoreRequest("a", [1], SamplerParams(0), LENGTH))
    api.recv()
    assert [is_stuck_after(0.9), is_stuck_after(0.2)] == [False, True]


def test_a_call_runs_between_steps_with_none_in_flight(core, monkeypatch):
    (_, rank, api), in_flight = core, []
    monkeypatch.setattr(Coordinator, "flush_cache", lambda own: in_flight.append([*own.in_flight]))
    api.send(EngineCoreRequest("a", [1], SamplerParams(0), LENGTH))
    api.recv()
    api.send(ControlCall(FlushCache()))
    num_steps = 0
    while isinstance(message := rank.recv(), StepPlan):
        rank.send(result_of(message))
        num_steps += 1
    assert (message, in_flight) == (ControlCall(FlushCache()), [[]])

    num_outputs = 0
    while num_outputs < num_steps:  # streams do not wait for the reply
        num_outputs += len(api.recv().outputs)
    assert not rank.poll()
    rank.send(ControlReply("done"))
    assert api.recv().control_replies == [[ControlReply("done")]]
    assert rank.recv().step == num_steps


def test_the_requests_of_a_dead_api_server_are_aborted(core):
    server, rank, api = core
    for name in ("running", "waiting"):
        api.send(EngineCoreRequest(name, [1], SamplerParams(0), LENGTH))
    assert api.recv().started == ["running"]
    wait_until(lambda: server.stats.counts.num_waiting == 1)
    api.socket.close()

    def is_idle_after_a_step():
        if rank.poll():
            rank.send(result_of(rank.recv()))
        return server.stats.counts[:2] == (0, 0)

    wait_until(is_idle_after_a_step)
    assert server.stats.pages[CacheKind.FULL].held == 0
