"""Exports a trained drafter: in SpecForge's layout, or in that of the checkpoint it came from."""

import json
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from outrider.workers.training.drafter import TrainableDrafter
from outrider.workers.weights.checkpoint import open_stored_tensors
from outrider.workers.weights.tensor_names import common_name


def drafter_files(drafter: TrainableDrafter, vocabulary: Tensor) -> dict[str, bytes]:
    """The checkpoint's files by name. `vocabulary` is the target's id for each draft token."""
    config, tensors = drafter.checkpoint(vocabulary)
    return {
        "model.safetensors": save(tensors, metadata={"format": "pt"}),
        "config.json": (json.dumps(config, indent=2) + "\n").encode(),
    }


class OriginalTensors:
    """Those of the checkpoint that training starts from. Other engines need the unused ones too."""

    def __init__(self, folder: Path, drafter: TrainableDrafter) -> None:
        stored = open_stored_tensors(folder)
        self._names, trained = list(stored), drafter.tensors().keys()
        # Copied now, since the files may be replaced or gone by the time of an export.
        self._untrained = {
            name: x[...].clone() for name, x in stored.items() if common_name(name) not in trained
        }

    def updated(self, new: dict[str, Tensor]) -> dict[str, Tensor]:
        """All of them, under their stored names, with `new`'s values where it has any."""
        return {
            name: new[common_name(name)] if common_name(name) in new else self._untrained[name]
            for name in self._names
        }
