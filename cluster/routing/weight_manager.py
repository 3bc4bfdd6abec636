"""Pauses the replicas and updates their weights, so that all serve one version or none does."""

import asyncio
import logging
from collections.abc import Sequence

from msgspec.structs import replace

from outrider.cluster.routing.control import call_each, raise_refusal
from outrider.cluster.routing.replica_pool import ReplicaClient, ReplicaPool
from outrider.configs.errors import OutriderError, RequestError
from outrider.workers import control
from outrider.workers.control import Commit, Discard, PauseMode, Selector, WeightVersion

logger = logging.getLogger(__name__)


class WeightManager:
    """It runs one operation at a time, and no replica joins the pool during one."""

    def __init__(self, pool: ReplicaPool, first_version: str) -> None:
        self._pool, self._lock = pool, asyncio.Lock()
        self.version = WeightVersion(first_version)
        self._pause_mode: PauseMode | None = None
        self._bracket: Selector | None = None  # from `begin` to `end`, when nothing is served
        self._number_at_begin = self._number_at_pause = 0
        self._released = frozenset[control.MemoryTag]()  # what a new replica must release too
        self._has_met_replicas = False

    @property
    def is_paused(self) -> bool:
        return bool(self._pause_mode or self._bracket)

    @property
    def is_sleeping(self) -> bool:
        return bool(self._released) or any(each.status.released for each in self._pool.connected)

    async def catch_up(self, replica: ReplicaClient) -> None:
        """Brings a new replica to the others' state. Add it to the pool before the next `await`."""
        async with self._lock:
            if not self._has_met_replicas:  # an API server that restarts learns it from them
                statuses = [each.status for each in self._pool.replicas.values()]
                newest = max(statuses, key=lambda status: status.version.number)
                self.version, self._pause_mode, _, self._released = newest
                self._has_met_replicas = True
            await replica.control(self._pause_command())
            if replica.status.version.number != self.version.number:
                await self._reload(replica)
            if replica.status.version != self.version:
                await replica.control(Commit(self.version))
            if self._released:
                await replica.control(control.ReleaseMemory(tuple(self._released)))

    async def pause(self, mode: PauseMode | None) -> None:
        """With no mode, generation continues."""
        async with self._lock:
            if not self._pause_mode:
                self._number_at_pause = self.version.number
            self._pause_mode = mode
            await self._call(self._pause_command())

    async def release_memory(self, tags: tuple[control.MemoryTag, ...]) -> None:
        async with self._lock:
            undoing = {
                replica: control.ResumeMemory(tuple(set(tags) - replica.status.released))
                for replica in self._pool.connected
            }
            try:
                raise_refusal(await self._call(control.ReleaseMemory(tags)))
            except RequestError:
                # Or the replicas that agreed would hold their requests, with no one to wake them.
                await call_each({r: undoing[r] for r in self._pool.connected if r in undoing})
                raise
            self._released |= set(tags)

    async def resume_memory(self, tags: tuple[control.MemoryTag, ...]) -> None:
        async with self._lock:
            self._released -= set(tags)
            raise_refusal(await self._call(control.ResumeMemory(tags)))

    async def begin(self, selector: Selector) -> None:
        async with self._lock:
            self._bracket, self._number_at_begin = selector, self.version.number
            await self._call(self._pause_command())

    async def end(self) -> None:
        async with self._lock:
            self._bracket = None
            await self._call(self._pause_command())
            if any(replica.status.num_missing for replica in self._pool.connected):
                raise RequestError("the weights are incomplete: send every tensor again")

    async def join_group(self, command: control.JoinGroup, replica_size: int) -> None:
        """The replicas' ranks follow each other, from `command.rank_offset` on."""
        async with self._lock:
            replicas, first = self._replicas(), command.rank_offset
            if first + (count := len(replicas) * replica_size) > command.world_size:
                raise RequestError(f"world_size must be at least rank_offset plus {count} ranks")
            offsets = (first + index * replica_size for index in range(len(replicas)))
            commands = (replace(command, rank_offset=offset) for offset in offsets)
            replies = await call_each(dict(zip(replicas, commands, strict=True)))
            raise_refusal(replies)
            if not all(replies.values()):
                raise OutriderError("a replica failed while the group formed: form it again")

    async def leave_group(self, name: str) -> None:
        async with self._lock:
            await self._call(control.LeaveGroup(name))

    async def update(self, stage: control.Stage, name: str | None) -> None:
        """Loads new weights on every replica, or raises with the old ones in place."""
        async with self._lock:
            if any("weights" in replica.status.released for replica in self._pool.connected):
                raise RequestError(control.WEIGHTS_ARE_RELEASED)
            if self._bracket and stage.selector == "all":
                stage = replace(stage, selector=self._bracket)
            try:
                fingerprints = await self._stage(stage)
                version = self.version.after(stage, name, fingerprints)
                if not any((await self._call(Commit(version))).values()):
                    raise OutriderError("every replica failed during the update")
                self.version = version
            finally:
                self._pool.update_ready()

    async def rename(self, name: str) -> None:
        async with self._lock:
            self.version = replace(self.version, name=name)
            await self._call(Commit(self.version))

    async def _stage(self, stage: control.Stage) -> frozenset[str]:
        num_missing = {replica: replica.status.num_missing for replica in self._replicas()}
        replies = await self._call(stage)
        has_lost = any(r.status.num_missing > n or not replies[r] for r, n in num_missing.items())
        is_cut = has_lost and control.may_be_partial(stage)
        try:
            raise_refusal(replies)
            if is_cut or not any(replies.values()):
                raise OutriderError("a replica failed during the update")
        except OutriderError:
            # Earlier calls of this bracket have loaded part of an update that is now broken.
            is_cut |= bool(self._bracket) and self.version.number > self._number_at_begin
            number_at_pause = self._number_at_pause if self._pause_mode else None
            is_cut |= self.version.is_left_mixed(stage, number_at_pause)
            await self._call(Discard(invalidates=is_cut))
            if is_cut:  # a version with no source, so that a new replica waits like the others
                self.version = WeightVersion(self.version.name, self.version.number + 1)
                await self._call(Commit(self.version))
            raise
        return frozenset(reply.value for own in replies.values() for reply in own if reply.value)

    async def _reload(self, replica: ReplicaClient) -> None:
        """Stages the current version from disk. Failing that, the replica waits for an update."""
        cause = "they came by broadcast"
        if folder := self.version.folder:
            replies = await replica.control(control.StageFolder(folder, self.version.selector))
            if all(reply.value in self.version.fingerprints for reply in replies):
                return
            cause = f"{folder} has changed"
        logger.warning("A new replica waits for the weights to be sent again, as %s", cause)
        await replica.control(Discard(invalidates=True))

    def _replicas(self) -> Sequence[ReplicaClient]:
        if not self._pool.connected:
            raise OutriderError("no replica is running at present")
        return self._pool.connected

    def _pause_command(self) -> control.Pause:
        return control.Pause(self._pause_mode or ("retract" if self._bracket else None))

    async def _call(
        self, command: control.Command
    ) -> dict[ReplicaClient, list[control.ControlReply]]:
        return await call_each(dict.fromkeys(self._pool.connected, command))
