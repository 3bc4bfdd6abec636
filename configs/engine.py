"""Settings with every default decided and every checkpoint found: what an engine is built from."""

import logging
import math
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from . import hub
from .draft import BUNDLED_HEAD, Eagle3Config, read_eagle3_config
from .errors import ConfigError
from .model import ModelConfig, read_eos_token_ids, read_model_config
from .settings import DEFAULT_MODEL, Settings
from .shape import LONE_ROOT, TUNING_SHAPES, Menu, TreeShape
from .topology import Topology, choose_topology

logger = logging.getLogger(__name__)

_USUAL_SHAPE = TreeShape(5, 4, 16)
# Self-tuning tries no step with more nodes: long before, each node costs a whole token's time.
MAX_TUNED_NODES = {"cuda": 2048, "cpu": 64}


@dataclass(frozen=True)
class Hardware:
    """What the machine that runs a rank offers."""

    num_gpus: int
    has_cpu_bfloat16: bool


@dataclass(frozen=True)
class Draft:
    origin: hub.Origin | None  # None for the bundled head, wherever a node has it installed
    folder: Path
    config: Eagle3Config


@dataclass(frozen=True)
class EngineConfig:
    settings: Settings
    origin: hub.Origin
    folder: Path
    model: ModelConfig
    eos_token_ids: frozenset[int]
    draft: Draft | None
    menu: Menu
    device: str
    dtype: str
    context_length: int
    topology: Topology
    max_running_requests: int  # in one attention group, as is the next
    chunked_prefill_size: int

    @property
    def model_name(self) -> str:
        return self.settings.served_model_name or self.settings.model_path

    @property
    def identity(self) -> str:
        """An API can use a replica that has the same: tokens and messages then mean the same."""
        return f"{version('outrider')} {self.origin}"

    @property
    def max_requests_a_replica(self) -> int:
        return self.max_running_requests * self.topology.num_groups

    def effective_settings(self) -> dict[str, Any]:
        """The flags, with the values that were chosen for those left open."""
        shape = self.menu.largest if self.menu.is_fixed else None
        return self.settings.model_dump() | {
            "served_model_name": self.model_name,
            "device": self.device,
            "dtype": self.dtype,
            "context_length": self.context_length,
            "max_running_requests": self.max_requests_a_replica,
            "chunked_prefill_size": self.chunked_prefill_size * self.topology.num_groups,
            "speculative_algorithm": "EAGLE3" if self.draft else "NONE",
            "speculative_draft_model_path": str(self.draft.folder) if self.draft else None,
            "speculative_num_steps": shape and shape.depth,
            "speculative_eagle_topk": shape and shape.topk,
            "speculative_num_draft_tokens": shape and shape.size,
        }


def resolve(settings: Settings, hardware: Hardware) -> EngineConfig:
    """Check everything that a config file can tell, and only then download the weights.

    On a cluster that is left to each node's `localize`.
    """
    if settings.device == "cuda" and not hardware.num_gpus:
        raise ConfigError("--device is cuda, but torch sees no GPU")
    on_gpu = hardware.num_gpus > 0 and settings.device != "cpu"
    device = "cuda" if on_gpu else "cpu"

    origin, folder = _locate(settings, settings.model_path, settings.revision, _metadata(settings))
    model = read_model_config(folder)
    context_length = settings.context_length or model.max_positions
    if context_length > model.max_positions:
        raise ConfigError(
            f"--context-length is {context_length}, but the model has {model.max_positions}"
        )

    draft = _find_draft(settings, model)
    topology = choose_topology(settings, model, draft.config.layer if draft else None)
    num_ranks = topology.world_size * topology.max_replicas
    if (
        on_gpu
        and settings.nnodes == 1
        and not settings.ray_address
        and num_ranks > hardware.num_gpus
    ):
        raise ConfigError(f"this layout needs {num_ranks} GPUs, but torch sees {hardware.num_gpus}")
    # As in SGLang, attention groups share these two: the MLP sees the tokens of them all.
    max_rows = -(-(settings.max_running_requests or (256 if on_gpu else 64)) // topology.num_groups)
    chunk_size = settings.chunked_prefill_size or (4096 if on_gpu else 512)
    chunk_size = context_length if chunk_size == -1 else -(-chunk_size // topology.num_groups)
    menu = _menu(settings, model, device, max_rows) if draft else Menu({LONE_ROOT: max_rows})
    if topology.has_dedicated_draft and menu.largest == LONE_ROOT:
        raise ConfigError("--speculative-draft-placement is dedicated, but the tree is empty")
    config = EngineConfig(
        settings=settings,
        origin=origin,
        folder=folder,
        model=model,
        eos_token_ids=read_eos_token_ids(folder),
        draft=draft,
        menu=menu,
        device=device,
        dtype=_dtype(settings, model, on_gpu, hardware),
        context_length=context_length,
        topology=topology,
        max_running_requests=max_rows,
        chunked_prefill_size=chunk_size,
    )
    return config if settings.is_on_a_cluster else localize(config)


def localize(config: EngineConfig, with_weights: bool = True) -> EngineConfig:
    """The same config with this node's folders, downloaded if need be."""
    settings, draft = config.settings, config.draft
    with_weights &= settings.load_format != "dummy"
    patterns = _metadata(settings) + (hub.WEIGHT_FILES if with_weights else [])
    folder = hub.fetch(config.origin, patterns, settings.download_dir)
    if draft and with_weights:
        own = BUNDLED_HEAD
        if draft.origin:
            own = hub.fetch(draft.origin, hub.DRAFT_FILES, settings.download_dir)
        draft = Draft(hub.Origin(str(own)), own, draft.config)
    return replace(config, origin=hub.Origin(str(folder)), folder=folder, draft=draft)


def _metadata(settings: Settings) -> list[str]:
    return hub.METADATA_FILES + (["*.py"] if settings.trust_remote_code else [])


def _locate(
    settings: Settings, name: str, revision: str | None, patterns: list[str]
) -> tuple[hub.Origin, Path]:
    origin = hub.Origin(name, revision)
    folder = hub.fetch(origin, patterns, settings.download_dir)
    # Only for a cluster: given a commit, some hub clients need the network even when all is cached.
    return origin.pinned(folder) if settings.is_on_a_cluster else origin, folder


def _find_draft(settings: Settings, target: ModelConfig) -> Draft | None:
    if settings.speculative_algorithm == "NONE":
        return None
    origin, folder = None, BUNDLED_HEAD
    if name := settings.speculative_draft_model_path:
        origin, folder = _locate(settings, name, None, ["config.json"])
    elif settings.model_path.lower() != DEFAULT_MODEL.lower():
        if settings.speculative_algorithm or any(_shape_flags(settings)):
            raise ConfigError(
                f"speculation on {settings.model_path} needs --speculative-draft-model-path: the "
                f"bundled head is for {DEFAULT_MODEL}, and `outrider train-draft` makes others"
            )
        return None
    return Draft(origin, folder, read_eagle3_config(folder, target))


def _shape_flags(settings: Settings) -> tuple[int | None, int | None, int | None]:
    return (
        settings.speculative_num_steps,
        settings.speculative_eagle_topk,
        settings.speculative_num_draft_tokens,
    )


def _menu(settings: Settings, model: ModelConfig, device: str, max_rows: int) -> Menu:
    window = min(filter(None, model.windows), default=math.inf)
    if _shape_flags(settings) != (None, None, None):
        shape = _fixed_shape(settings)
        if shape.depth >= window:
            raise ConfigError("--speculative-num-steps must be under the model's sliding_window")
        return Menu({shape: max_rows})
    limits = {s: min(MAX_TUNED_NODES[device] // s.size, max_rows) for s in TUNING_SHAPES}
    return Menu({s: rows for s, rows in limits.items() if s.depth < window} | {LONE_ROOT: max_rows})


def _fixed_shape(settings: Settings) -> TreeShape:
    (depth, topk, size), usual = _shape_flags(settings), _USUAL_SHAPE
    shape = TreeShape.fit(
        usual.depth if depth is None else depth, topk or usual.topk, size or usual.size
    )
    if size not in (None, shape.size):
        logger.warning("This depth and top-k give trees of %d nodes, not %d", shape.size, size)
    return shape


def _dtype(settings: Settings, model: ModelConfig, on_gpu: bool, hardware: Hardware) -> str:
    if settings.dtype != "auto":
        return settings.dtype
    if on_gpu:
        return model.dtype if model.dtype in ("float16", "float32") else "bfloat16"
    # Without instructions for them, 16-bit products are several times slower than float32.
    return "bfloat16" if model.dtype == "bfloat16" and hardware.has_cpu_bfloat16 else "float32"
