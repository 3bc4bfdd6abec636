"""Calls that only some replicas can carry out. The tests play the replicas."""

import asyncio
from types import SimpleNamespace

import pytest

from outrider.cluster.ipc.messages import CoreStatus
from outrider.cluster.routing.weight_manager import WeightManager
from outrider.configs.errors import RequestError
from outrider.workers.control import MEMORY_TAGS, ControlReply, ReleaseMemory, WeightVersion


class Replica:
    def __init__(self, name, has_host_memory):
        self.report, self.status = SimpleNamespace(name=name), CoreStatus(WeightVersion("0"))
        self._has_host_memory = has_host_memory

    async def control(self, command):
        released = self.status.released - {*command.tags}
        if isinstance(command, ReleaseMemory):
            if "weights" in command.tags and not self._has_host_memory:
                return [ControlReply(error="no host memory")]
            released |= {*command.tags}
        self.status = self.status._replace(released=released)
        return [ControlReply()]


@pytest.mark.parametrize("before", [(), ("kv_cache",)])
def test_a_release_that_one_replica_refuses_leaves_all_as_they_were(before):
    replicas = [Replica("a", has_host_memory=True), Replica("b", has_host_memory=False)]
    manager = WeightManager(SimpleNamespace(connected=replicas), "0")

    async def run():
        await manager.release_memory(before)
        with pytest.raises(RequestError, match="replica b: no host memory"):
            await manager.release_memory(MEMORY_TAGS)

    asyncio.run(run())
    assert [replica.status.released for replica in replicas] == [{*before}] * 2
    assert manager.is_sleeping == bool(before)
