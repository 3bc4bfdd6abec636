"""Exports a trained drafter: in SpecForge's layout, or in that of the checkpoint it came from."""

import json
from pathlib import Path

from safetensors.torch import save
from torch import Tensor

from outrider.configs.checkpoint.weight_files import weight_files
from outrider.workers.training.drafter import TrainableDrafter
from outrider.workers.weights.checkpoint import open_tensors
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

    def __init__(self, folder: Path) -> None:
        # Opened now, so that an export does not depend on a folder that may be gone by then.
        self._stored = {
            name: x for path in weight_files(folder) for name, x in open_tensors(path).items()
        }

    def updated(self, trained: dict[str, Tensor]) -> dict[str, Tensor]:
        """All of them, under their stored names, with `trained`'s values where it has any."""
        return {
            name: trained[common_name(name)] if common_name(name) in trained else x[...].clone()
            for name, x in self._stored.items()
        }
