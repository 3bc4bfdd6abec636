"""From an engine's config to models on a device."""

from pathlib import Path

import torch

from ..configs.engine import EngineConfig, Hardware
from .drafters.base import Drafter
from .drafters.eagle3 import Eagle3
from .group import Group
from .memory import explain_shortage
from .models.decoder import Decoder
from .models.layers import Source
from .weights import Checkpoint, RandomWeights, Weights


def detect_hardware() -> Hardware:
    has_cpu_bfloat16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return Hardware(torch.cuda.is_available(), has_cpu_bfloat16)


def load_models(
    config: EngineConfig, group: Group, num_positions: int
) -> tuple[Decoder, Drafter | None, int]:
    """The target, the drafter if there is one, and the bytes of their weights."""
    weights = _open_weights(config, config.folder)
    # Opened before the target loads, so that a damaged head is reported at once.
    draft_weights = _open_weights(config, config.draft.folder) if config.draft else None
    with explain_shortage("the weights", "free it, or choose a smaller --dtype or model"):
        target = Decoder(Source(config.model, weights, group), num_positions)
        if config.draft is None or draft_weights is None or config.menu.largest.depth == 0:
            return target, None, weights.num_bytes
        drafter = Eagle3(config.draft.config, draft_weights, group, target, num_positions)
    return target, drafter, weights.num_bytes + draft_weights.num_bytes


def _open_weights(config: EngineConfig, folder: Path) -> Weights:
    device, dtype = torch.device(config.device), getattr(torch, config.dtype)
    if config.settings.load_format == "dummy":
        return RandomWeights(device, dtype)
    return Checkpoint(folder, device, dtype)
