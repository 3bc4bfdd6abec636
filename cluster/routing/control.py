"""Sends a control call to every replica, and gathers the replies of their ranks."""

from outrider.cluster.routing.replica_pool import ReplicaPool
from outrider.configs.errors import RequestError
from outrider.workers.control import Command


async def call_every_rank(pool: ReplicaPool, command: Command) -> list[str | None]:
    """Returns the ranks' values once all have answered, or raises the first one's refusal.

    A replica that fails meanwhile gives none: what the command would have changed is gone with it.
    """
    calls = {replica.report.name: replica.control(command) for replica in pool.ready}
    replies = {name: await call for name, call in calls.items()}
    for name, own in replies.items():
        for rank, reply in enumerate(own):
            if reply.error:
                raise RequestError(f"rank {rank} of replica {name}: {reply.error}")
    return [reply.value for own in replies.values() for reply in own]
