"""The `--output` folder: it holds a checkpoint during a run, and the draft head after it."""

import fcntl
import json
import os
import shutil
import time
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from outrider.cluster.training.checkpoint.corpus import Corpus
from outrider.cluster.training.checkpoint.storage import (
    damage_error,
    reporting_damage,
    verify_checksum,
)
from outrider.configs.checkpoint.atomic_write import write_atomically
from outrider.configs.errors import ConfigError, as_flag

FORMAT_VERSION = 1
# These may change until the first step is saved.
DRAFTER_SETTINGS = (
    "algorithm",
    "draft_vocab_size",
    "draft_num_layers",
    "draft_block_size",
    "markov_rank",
    "speculative_draft_model_path",
)
_FINAL_FILES = ("config.json", "model.safetensors", "README.md")
_LOG, _LOG_START = "training.jsonl", b'{"step": 1, "tokens": '


@dataclass
class RunProgress:
    """The progress in run.json. The field names are keys of the checkpoint format: keep them."""

    seconds: float = 0.0  # wall time up to the last save, summed over resumed runs
    writing_seconds: float = 0.0  # the part of `seconds` that went into data generation
    num_shards: int = 0  # corpus files that must be present on resume
    training_began: float | None = None  # `seconds` at the end of data generation
    step: int = 0
    num_tokens: int = 0  # answer tokens trained on
    log_bytes: int = 0  # the size of training.jsonl at this step
    state_checksum: int | None = None
    tokens_a_step_before: float | None = None  # held out, of the drafter that it started from


class OutputDir:
    def __init__(self, path: Path, pinned_settings: dict[str, Any]) -> None:
        """Locks the folder, and resumes its checkpoint, which must have `pinned_settings` too."""
        self.path, self.checkpoint = path, path / "checkpoint"
        self._pinned_settings = pinned_settings
        self.progress, self._run_file = RunProgress(), self.checkpoint / "run.json"
        self._lock = _lock(path)
        try:
            if self._run_file.exists():
                self._resume()
            if not self._run_file.exists():  # `_resume` deletes a checkpoint with nothing in it
                self._check_nothing_is_overwritten()
        except BaseException:
            self.close()
            raise
        self._started = time.monotonic() - self.progress.seconds

    @property
    def seconds(self) -> float:
        """The run's wall time so far, summed over resumed runs."""
        return time.monotonic() - self._started

    def load_state(self) -> bytes | None:
        """The head's weights and optimizer state at `progress.step`."""
        if self.progress.step == 0:
            return None
        with reporting_damage(self._state_path):
            state = self._state_path.read_bytes()
            verify_checksum(zlib.crc32(state), self.progress.state_checksum)
        return state

    def save(self, state: bytes | None = None, records: tuple[dict[str, Any], ...] = ()) -> None:
        """Writes run.json last: until then, the previous checkpoint is the valid one."""
        self.checkpoint.mkdir(exist_ok=True)
        if state:
            write_atomically(self._state_path, state)
            self.progress.state_checksum = zlib.crc32(state)
            with (self.path / _LOG).open("ab") as log:
                kept = log.truncate(min(self.progress.log_bytes, log.tell()))  # if deleted, 0
                lines = "".join(json.dumps(record) + "\n" for record in records).encode()
                self.progress.log_bytes = kept + log.write(lines)
        self.progress.seconds = self.seconds
        run = {"format": FORMAT_VERSION, "settings": self._pinned_settings, **asdict(self.progress)}
        write_atomically(self._run_file, json.dumps(run, indent=2).encode())
        for path in set(self.checkpoint.glob("state-*")) - {self._state_path}:
            path.unlink()

    def finish(self, files: dict[str, bytes]) -> None:
        """Writes the head's files and removes the checkpoint."""
        for name, content in files.items():
            write_atomically(self.path / name, content)
        shutil.rmtree(self.checkpoint.rename(self.path / ".finished-checkpoint"))

    def close(self) -> None:
        os.close(self._lock)

    @property
    def _state_path(self) -> Path:
        return self.checkpoint / f"state-{self.progress.step}.safetensors"

    def _check_nothing_is_overwritten(self) -> None:
        # An abandoned run's log may be overwritten, but not a user's data with the same name.
        for name in _FINAL_FILES if _is_log(self.path / _LOG) else (*_FINAL_FILES, _LOG):
            if (self.path / name).exists():
                raise ConfigError(f"--output {self.path} already holds a {name}: choose another")
        if any(self.checkpoint.glob("corpus-?????.safetensors")):
            raise damage_error(self.checkpoint, "run.json is missing")
        if any(self.checkpoint.glob("[!.]*")) or self.checkpoint.is_file():
            raise ConfigError(f"{self.checkpoint} is not from train-draft: choose another --output")

    def _resume(self) -> None:
        with reporting_damage(self._run_file):
            run = json.loads(self._run_file.read_bytes())
            version, settings = run.pop("format"), dict(run.pop("settings"))
        if version != FORMAT_VERSION:
            raise ConfigError(f"{self.checkpoint} has format {version}, from a newer Outrider")
        with reporting_damage(self._run_file):
            progress = RunProgress(**run)
        is_generating = progress.training_began is None
        # Older checkpoints record no shard count, but training needs at least one shard.
        corpus = Corpus(self.checkpoint, progress.num_shards or (0 if is_generating else 1))
        if not is_generating and 0 < progress.num_shards < corpus.num_shards:
            raise damage_error(self.checkpoint, f"it had only {progress.num_shards} corpus files")
        if is_generating and len(corpus) < 2:
            # The run failed before it had any data, perhaps because of its settings: start anew.
            for path in (*self.checkpoint.glob("corpus-*.safetensors"), self._run_file):
                path.unlink()
            return
        self._check_settings(settings, progress)
        self.progress = progress

    def _check_settings(self, saved: dict[str, Any], progress: RunProgress) -> None:
        may_change = {
            "num_conversations": progress.training_began is None,
            **dict.fromkeys(DRAFTER_SETTINGS, progress.step == 0),
        }
        # What a checkpoint from before these flags was made with.
        saved = {"algorithm": "EAGLE3", "speculative_draft_model_path": None} | saved
        for name, value in self._pinned_settings.items():
            if saved.get(name, value) != value and not may_change.get(name):
                was, now = ("not given" if v is None else v for v in (saved[name], value))
                raise ConfigError(
                    f"{self.checkpoint} is from a run whose {as_flag(name)} was {was}, "
                    f"and now it is {now}: restore that to resume, or delete the checkpoint folder "
                    "to start again"
                )


def _is_log(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_LOG_START)) == _LOG_START
    except OSError:
        return False


def _lock(path: Path) -> int:
    """Locks the folder itself, so that no lock file is left and a kill releases the lock."""
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make --output {path}: {error.strerror}") from None
    if not os.access(path, os.W_OK):
        raise ConfigError(f"cannot write to --output {path}")
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise ConfigError(f"another train-draft is writing to --output {path}") from None
    except OSError:
        pass  # some network file systems have no locks
    return descriptor
