"""Sends control calls to the replicas, and gathers the replies of their ranks."""

from collections.abc import Mapping

from outrider.cluster.routing.replica_pool import ReplicaClient, ReplicaPool
from outrider.configs.errors import RequestError
from outrider.workers.control import Command, ControlReply


async def call_every_rank(pool: ReplicaPool, command: Command) -> list[str | None]:
    """Returns the ranks' values once all have answered, or raises the first one's refusal."""
    replies = await call_each(dict.fromkeys(pool.connected, command))
    raise_refusal(replies)
    return [reply.value for own in replies.values() for reply in own]


async def call_each(
    commands: Mapping[ReplicaClient, Command],
) -> dict[ReplicaClient, list[ControlReply]]:
    """A replica that fails meanwhile gives no replies: what they would tell of is gone with it."""
    calls = {replica: replica.control(command) for replica, command in commands.items()}
    return {replica: await call for replica, call in calls.items()}


def raise_refusal(replies: Mapping[ReplicaClient, list[ControlReply]]) -> None:
    for replica, own in replies.items():
        for rank, reply in enumerate(own):
            if reply.error:
                raise RequestError(f"rank {rank} of replica {replica.report.name}: {reply.error}")
