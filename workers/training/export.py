"""Exports a trained drafter as a checkpoint in SpecForge's layout."""

import json

from safetensors.torch import save
from torch import Tensor

from outrider.workers.training.drafter import TrainableDrafter


def drafter_files(drafter: TrainableDrafter, vocabulary: Tensor) -> dict[str, bytes]:
    """The checkpoint's files by name. `vocabulary` is the target's id for each draft token."""
    config, tensors = drafter.checkpoint(vocabulary)
    return {
        "model.safetensors": save(tensors, metadata={"format": "pt"}),
        "config.json": (json.dumps(config, indent=2) + "\n").encode(),
    }
