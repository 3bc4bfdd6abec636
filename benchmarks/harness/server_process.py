"""A server in a process of its own, on loopback, with its log in a file."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import aiohttp
import psutil

from outrider.cli.bench.serving import connect

OUTRIDER = (sys.executable, "-m", "outrider.cli", "serve")
_LOG_TAIL = 2000  # characters


class ServerProcess:
    def __init__(
        self, command: Sequence[str], port: int, log: Path, environment: Mapping[str, str]
    ) -> None:
        self.url, self._log, self._start = f"http://127.0.0.1:{port}", log, time.perf_counter()
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [*command, "--host=127.0.0.1", f"--port={port}"],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=log.parent,  # in the repository's root, our folders would hide its packages
                env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
                start_new_session=True,
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    async def wait_until_ready(self) -> float:
        """Returns the seconds since its start."""
        async with connect(self.url) as session:
            while self.is_running:
                with contextlib.suppress(aiohttp.ClientError):
                    async with session.get("health") as response:
                        if response.ok:
                            return time.perf_counter() - self._start
                await asyncio.sleep(0.25)
        raise ChildProcessError(f"it exited with status {self._process.returncode}")

    def processes(self) -> list[psutil.Process]:
        if not self.is_running:
            return []
        root = psutil.Process(self._process.pid)
        return [root, *root.children(recursive=True)]

    def give_up(self, error: Exception) -> str:
        """Stops it, so that it cannot disturb the others. Prints its log's end."""
        self.stop()
        tail = self._log.read_text(errors="replace")[-_LOG_TAIL:]
        print(f"The end of {self._log}:\n{tail}", flush=True)
        return f"{type(error).__name__}: {error}"

    def stop(self) -> None:
        """Kills it: it has nothing to save, and an orderly exit takes seconds."""
        for process in self.processes():  # Ray's workers have process groups of their own
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        with contextlib.suppress(ProcessLookupError):  # what a server that died has left
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
