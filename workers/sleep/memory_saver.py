"""Which of a rank's memory is released, by SGLang's tags. On a CPU, only the tags change."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import psutil
import torch
import torch.nn.functional as F

from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError, RequestError
from outrider.kernels.dispatch import is_nvidia
from outrider.workers.control import MEMORY_TAGS, MemoryTag
from outrider.workers.distributed.groups import Group
from outrider.workers.kv_cache.sizing import GIB

if TYPE_CHECKING:
    from outrider.workers.sleep.virtual_memory import VirtualMemory


class MemorySaver:
    def __init__(self, config: EngineConfig, world: Group, local_world_size: int) -> None:
        self._world, self._device = world, torch.device(config.device)
        self._is_enabled = config.settings.enable_sleep_mode
        self._num_local_ranks = local_world_size
        self._memories: dict[MemoryTag, VirtualMemory] = {}
        self.released: set[MemoryTag] = set()
        if self._is_enabled and config.device == "cuda":
            if not is_nvidia(self._device):
                raise ConfigError("--enable-sleep-mode needs an NVIDIA GPU")
            from outrider.workers.sleep import virtual_memory  # only CUDA's torch has its imports

            self._memories = {t: virtual_memory.VirtualMemory(t == "weights") for t in MEMORY_TAGS}
            # cuBLAS's workspaces must stay mapped, since a trainer in this process shares them.
            square = torch.ones(8, 8, device="cuda")
            F.linear(square @ square, square, square[0])

    def new_pool(self, tag: MemoryTag) -> torch.cuda.MemPool | None:
        """A pool whose tensors are released with `tag`. None if nothing ever is."""
        return torch.cuda.MemPool(self._memories[tag].allocator) if self._memories else None

    @contextmanager
    def region(self, tag: MemoryTag) -> Iterator[None]:
        """The tensors that are made inside are released with `tag`."""
        if (pool := self.new_pool(tag)) is None:
            yield
            return
        with torch.cuda.use_mem_pool(pool):
            yield
        del pool  # which frees the segments that only temporaries used

    def release(self, tags: Collection[MemoryTag]) -> None:
        self._require_flag()
        memories = [self._memories[tag] for tag in tags if self._memories]
        needed = sum(memory.host_bytes_to_unmap for memory in memories) * self._num_local_ranks
        # All ranks look before any copies, and then all release or none.
        if not self._world.minimum(int(needed <= psutil.virtual_memory().available), self._device):
            raise RequestError(f"the weights need {needed / GIB:.1f} GiB of free host memory")
        self.released.update(tags)
        for memory in memories:
            memory.unmap()
        torch.cuda.empty_cache()

    def resume(self, tags: Collection[MemoryTag]) -> None:
        self._require_flag()
        torch.cuda.empty_cache()  # a trainer in this process leaves its memory there
        for tag in tags:
            try:
                if self._memories:
                    self._memories[tag].remap()
            except torch.OutOfMemoryError:
                raise RequestError(f"the GPU has no room for {tag}: free it, and retry") from None
            self.released.discard(tag)

    def _require_flag(self) -> None:
        if not self._is_enabled:
            raise RequestError("releasing memory needs --enable-sleep-mode")
