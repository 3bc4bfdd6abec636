"""torch's profiler on one rank, which `/start_profile` and `/stop_profile` turn on and off."""

import contextlib
import logging
import os
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from outrider.configs.errors import OutriderError
from outrider.workers.control import StartProfile

logger = logging.getLogger(__name__)


class TorchProfiler:
    def __init__(self, rank: int, device: torch.device) -> None:
        self._rank, self._device = rank, device
        self._profile: torch.profiler.profile | None = None
        self._num_profiles = 0

    def start(self, command: StartProfile) -> None:
        if self._profile:
            raise OutriderError("a profile is already running; call /stop_profile first")
        folder = Path(command.folder).expanduser().absolute()
        try:  # now, and not after the work that was to be profiled
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise OutriderError(f"cannot write to {folder}: {error.strerror}") from None
        self._num_profiles += 1
        process = f"{socket.gethostname()}-pid{os.getpid()}-rank{self._rank}"
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{process}-{self._num_profiles}.trace.json.gz"
        self._path, self._steps_left = folder / name, command.num_steps
        on_gpu = [ProfilerActivity.CUDA] if self._device.type == "cuda" else []
        self._profile = torch.profiler.profile(
            activities=[ProfilerActivity.CPU, *on_gpu],
            with_stack=command.with_stack,
            record_shapes=command.record_shapes,
        )
        self._profile.start()

    def stop(self) -> str | None:
        """Returns the trace's path, or None if no profile was running."""
        profile, self._profile = self._profile, None
        if not profile:
            return None
        profile.stop()
        try:
            profile.export_chrome_trace(str(self._path))
        except OSError as error:
            raise OutriderError(f"cannot write {self._path}: {error.strerror}") from None
        logger.info("Wrote a profile to %s", self._path)
        return str(self._path)

    @contextlib.contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Marks a step in the trace, and ends a profile that has had its number of steps."""
        if not self._profile:
            yield
            return
        with torch.profiler.record_function(f"step {number}"):
            yield
        if self._steps_left:
            self._steps_left -= 1
            if not self._steps_left:
                try:
                    self.stop()
                except OutriderError as error:  # no caller waits for it, and the step is sound
                    logger.error("The profile is lost: %s", error)
