"""Several API servers route, and find a request that crashes replicas, as one server would."""

import random
import time

import pytest

from outrider.cluster.routing import other_servers
from tests.support import tiny
from tests.support.replicas import Cluster, new_state


class Servers:
    """Each has its own connection to the same replicas."""

    def __init__(self, num_servers, num_replicas):
        self.all = [Cluster(num_replicas, 0, rank=rank) for rank in range(num_servers)]

    def exchange(self):
        for sender in self.all:
            update = sender.client.take_routing_update()
            for receiver in self.all:
                if receiver is not sender:
                    receiver.client.receive_routing_update(sender.client.rank, update)

    def submit(self, rank, name, **options):
        """Returns the name of the replica that it went to."""
        self.all[rank].submit([state := new_state(name, **options)])
        replica = self.all[rank].client.requests[state.id].replica
        return replica and replica.report.name


def test_load_and_prefixes_are_shared():
    servers, (prompt,) = Servers(2, 2), tiny.prompts(90)
    assert servers.submit(0, "a") == 1
    servers.exchange()
    assert servers.submit(1, "b", prompt=prompt, length=99) == 2
    servers.exchange()
    assert servers.submit(0, "c", prompt=prompt, length=99) == 2
    servers.exchange()
    assert [each.client.other_servers.num_requests for each in servers.all] == [1, 2]
    assert not servers.all[0].client.take_routing_update().new_routes


def test_a_dead_servers_requests_stop_counting(monkeypatch):
    servers = Servers(2, 1)
    servers.submit(0, "a")
    servers.exchange()
    client, later = servers.all[1].client, time.monotonic() + 6
    client.dispatch_waiting()
    assert (client.other_servers.num_requests, client.other_servers.has_earlier) == (1, True)
    monkeypatch.setattr(other_servers.time, "monotonic", lambda: later)
    client.dispatch_waiting()
    assert (client.other_servers.num_requests, client.other_servers.has_earlier) == (0, False)


@pytest.mark.parametrize("seed", range(40))
def test_only_the_request_that_crashes_replicas_is_given_up(seed):
    rng = random.Random(seed)
    servers, num_crashes = Servers(rng.randint(2, 3), rng.randint(1, 3)), 0
    names = [f"fine {number}" for number in range(12)]
    names.insert(rng.randrange(6), "poison")
    for turn in range(600):
        if names and turn % 3 == 0:
            servers.submit(rng.randrange(len(servers.all)), names.pop(0), length=30)
        servers.exchange()
        for index in reversed(range(len(servers.all[0].pool.ready))):
            if any("poison" in each.pool.ready[index].running for each in servers.all):
                num_crashes += 1
                for each in servers.all:
                    each.start_requests(index)
                for each in rng.sample(servers.all, len(servers.all)):
                    each.kill(index)
                servers.exchange()  # a restart takes far longer than an update
                for each in rng.sample(servers.all, len(servers.all)):
                    each.start_replica()
                servers.exchange()
            else:
                for each in servers.all:
                    each.step(index)
                    each.client.dispatch_waiting()
    states = {name: state for each in servers.all for name, state in each.states.items()}
    assert states.pop("poison").finish_reason == "abort"
    assert [state.finish_reason for state in states.values()] == ["length"] * 12
    assert num_crashes <= 5
