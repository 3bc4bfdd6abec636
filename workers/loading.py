"""From an engine's config to models on a device."""

from pathlib import Path
from typing import NamedTuple

import torch

from ..configs.engine import EngineConfig, Hardware
from .drafters.base import Drafter
from .drafters.eagle3 import Eagle3
from .group import Groups
from .memory import explain_shortage
from .models.decoder import Decoder
from .models.layers import Source
from .models.vocabulary import Vocabularies
from .weights import Checkpoint, RandomWeights, Weights


def detect_hardware() -> Hardware:
    has_cpu_bfloat16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return Hardware(torch.cuda.device_count() if torch.cuda.is_available() else 0, has_cpu_bfloat16)


class Models(NamedTuple):
    """One rank's shards. With a dedicated draft, a rank has only one of the two."""

    target: Decoder | None
    drafter: Drafter | None
    num_bytes: int


def load_models(config: EngineConfig, groups: Groups, num_positions: int) -> Models:
    has_target = config.topology.role(groups.world.rank) == "target"
    has_drafter = config.menu.largest.depth > 0 and not (
        has_target and config.topology.has_dedicated_draft
    )
    weights = _open_weights(config, config.folder)
    # Opened before the target loads, so that a damaged head is reported at once.
    draft_weights = _open_weights(config, config.draft.folder) if config.draft else None
    source = Source(config.model, weights, groups)
    with explain_shortage("the weights", "free it, raise --tp-size, or choose a smaller --dtype"):
        target = Decoder(source, num_positions) if has_target else None
        if not (has_drafter and config.draft and draft_weights):
            return Models(target, None, weights.num_bytes)
        borrowed = target.vocabularies if target else Vocabularies(source)
        drafter = Eagle3(
            config.draft.config, draft_weights, groups.inside_attention(), borrowed, num_positions
        )
    return Models(target, drafter, weights.num_bytes + draft_weights.num_bytes)


def _open_weights(config: EngineConfig, folder: Path) -> Weights:
    device, dtype = torch.device(config.device), getattr(torch, config.dtype)
    if config.settings.load_format == "dummy":
        return RandomWeights(device, dtype)
    return Checkpoint(folder, device, dtype)
