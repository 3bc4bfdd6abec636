"""Loads a rank's shards of the target and the drafter onto its device."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from outrider.configs.engine import EngineConfig, Hardware
from outrider.configs.errors import ConfigError
from outrider.configs.speculative.draft_config import AssistantConfig
from outrider.kernels.attention.cudnn import can_run_cudnn
from outrider.kernels.dispatch import supports_fp8
from outrider.workers.distributed.groups import Groups
from outrider.workers.drafters.assistant import Assistant
from outrider.workers.drafters.base import Drafter, Setup
from outrider.workers.drafters.block.drafter import BlockDrafter
from outrider.workers.drafters.eagle import Eagle
from outrider.workers.drafters.eagle3 import Eagle3
from outrider.workers.drafters.mtp import MTP
from outrider.workers.drafters.ngram import NGram
from outrider.workers.drafters.plugin import Plugin
from outrider.workers.drafters.standalone import Standalone
from outrider.workers.layers.embedding import VocabLayers
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.layers.routed_experts import RoutedExperts
from outrider.workers.models.batch_invariance_check import check_batch_invariance
from outrider.workers.models.decoder import Decoder
from outrider.workers.out_of_memory import explain_oom
from outrider.workers.unusable_gpu import why_gpu_is_unusable
from outrider.workers.weights.checkpoint import Checkpoint
from outrider.workers.weights.parameters import Parameters
from outrider.workers.weights.random_weights import RandomWeights
from outrider.workers.weights.source import Weights

logger = logging.getLogger(__name__)

_DRAFTERS: dict[str, Callable[[Setup], Drafter]] = {
    "DFLASH": BlockDrafter,
    "DSPARK": BlockDrafter,
    "EAGLE": Eagle,
    "EAGLE3": Eagle3,
    "NEXTN": MTP,
    "NGRAM": NGram,
    "STANDALONE": Standalone,
}


def detect_hardware() -> Hardware:
    has_cpu_bfloat16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    num_gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return Hardware(num_gpus, has_cpu_bfloat16, why_gpu_is_unusable())


class Models(NamedTuple):
    """One rank's shards. With a dedicated draft, a rank has the target or the drafter, not both."""

    target: Decoder | None
    drafter: Drafter | None
    num_bytes: int
    parameters: tuple[Parameters, Parameters | None]  # the target's, and the drafter's own


def load_models(
    config: EngineConfig, groups: Groups, num_positions: int, draft_weights: Weights | None = None
) -> Models:
    """`draft_weights` are for a drafter that has no checkpoint."""
    has_target = config.topology.role(groups.world.rank) == "target"
    has_drafter = config.tree_shapes.largest.depth > 0 and not (
        has_target and config.topology.has_dedicated_draft
    )
    weights, draft = open_weights(config, config.folder), config.draft
    model = config.model.quantized(config.settings.quantization)
    has_fp8_kv = config.settings.has_fp8_kv
    if (model.fp8 or has_fp8_kv) and weights.keeps_quantized and not supports_fp8(weights.device):
        raise ConfigError(
            f"FP8 needs an Ada or Hopper GPU or later: {torch.cuda.get_device_name()}"
        )
    batch_invariant = config.settings.enable_deterministic_inference
    target_groups = groups.batch_invariant() if batch_invariant else groups
    options = (config.topology.ep_size, batch_invariant, bool(config.window), has_fp8_kv)
    routed = (
        RoutedExperts(model.num_layers) if config.settings.enable_return_routed_experts else None
    )
    uses_cudnn = _chooses_cudnn(config, weights.device)
    context = LoadContext(
        model, weights, target_groups, *options, uses_cudnn=uses_cudnn, routed_experts=routed
    )
    # Opened before the target loads, so that a damaged draft is reported at once.
    draft_parameters = None
    if has_drafter and draft and draft.config.model and not draft_weights:
        draft_weights = open_weights(config, draft.folder or config.folder)
    num_other_bytes = _allocated(weights.device)
    with explain_oom("the weights", "free it, raise --tp-size, or choose a smaller --dtype"):
        target = Decoder(context, num_positions) if has_target else None
        if target and batch_invariant:
            check_batch_invariance(target, config.settings.page_size)
        drafter: Drafter | None = None
        if has_drafter and draft:
            setup = Setup(
                draft,
                weights.device,
                weights.dtype,
                config.model.vocab_size,
                config.model.hidden_size,
                target.vocab_layers if target else VocabLayers(context),
                groups.for_drafter(),
                num_positions,
                draft_weights,
                target,
            )
            drafter = _build_drafter(setup)
            if draft_weights:
                draft_parameters = setup.parameters
                draft_parameters.ignored_prefixes = draft_weights.skipped
    # A dedicated draft has only the tensors that it borrows, and leaves the check to the target.
    context.parameters.ignored_prefixes = weights.skipped if target else ("",)
    # Measured where it can be: plugins, token maps and dequantized FP8 make tensors of their own.
    read = weights.num_bytes + (draft_weights.num_bytes if draft_weights else 0)
    measured = _allocated(weights.device) - num_other_bytes
    return Models(target, drafter, max(read, measured), (context.parameters, draft_parameters))


def _chooses_cudnn(config: EngineConfig, device: torch.device) -> bool:
    backend = config.settings.attention_backend
    can_run = can_run_cudnn(device) and not config.settings.enable_deterministic_inference
    if backend == "cudnn" and not can_run:
        logger.warning(
            "Ignoring --attention-backend cudnn: it needs a Hopper GPU and cuDNN 9.10, "
            "and is not for --enable-deterministic-inference"
        )
    return backend != "triton" and can_run


def _build_drafter(setup: Setup) -> Drafter:
    if plugin := setup.draft.plugin:
        return Plugin(plugin(setup))
    is_assistant = isinstance(setup.draft.config, AssistantConfig)
    return Assistant(setup) if is_assistant else _DRAFTERS[setup.draft.algorithm](setup)


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated() if device.type == "cuda" else 0


def open_weights(config: EngineConfig, folder: Path) -> Weights:
    device, dtype = torch.device(config.device), getattr(torch, config.dtype)
    if config.settings.load_format == "dummy":
        return RandomWeights(device, dtype)
    return Checkpoint(folder, device, dtype)
