"""The folder that online training saves to: a draft checkpoint, which every replica may write."""

import hashlib
import json
import uuid
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from outrider.configs.checkpoint.atomic_write import write_atomically
from outrider.configs.checkpoint.weight_files import weight_files
from outrider.configs.errors import ConfigError, OutriderError
from outrider.configs.models.schema import read_fields
from outrider.workers.training.drafter import TrainableDrafter
from outrider.workers.training.export import OriginalTensors

_FLAG = "--speculative-online-training-dir"
_MARK = "online_training_origin"  # in config.json, so that no other checkpoint is overwritten
_WEIGHTS = "model.safetensors"


class OnlineTrainingDir:
    def __init__(
        self, path: Path, drafter: TrainableDrafter, fields: dict[str, Any], origin: Path | None
    ) -> None:
        """`fields` is the drafter's config.json, and `origin` its folder, unless it is new."""
        self.path, self._original = path, OriginalTensors(origin, drafter) if origin else None
        if not (origin and origin.resolve() == path.resolve()):
            fields = fields | {_MARK: _fingerprint(origin) if origin else "new"}
        saved = read_fields(path / "config.json") if (path / "config.json").exists() else {}
        if _MARK not in saved and any(path.glob("[!.]*")):
            raise ConfigError(f"{_FLAG} {path} holds other files: choose an empty or new folder")
        if self.has_weights and saved != fields:
            raise ConfigError(
                f"{_FLAG} {path} was trained from another drafter: choose another folder"
            )
        self._write("config.json", json.dumps(fields, indent=2).encode())

    @property
    def has_weights(self) -> bool:
        return (self.path / _WEIGHTS).exists()

    def save(self, trained: dict[str, Tensor]) -> None:
        tensors = self._original.updated(trained) if self._original else trained
        self._write(_WEIGHTS, save(tensors, metadata={"format": "pt"}))

    def _write(self, name: str, content: bytes) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path / name, content, uuid.uuid4().hex)
        except (OSError, OutriderError) as error:
            raise ConfigError(f"{_FLAG}: {error}") from None


def _fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(weight_files(folder)):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
