"""Which drafter the flags and the checkpoint ask for."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from . import dialects, hub
from .algorithms import NONE, Algorithm, find_algorithm
from .dialects import FINAL_HIDDEN, DraftConfig
from .errors import ConfigError
from .fields import read_fields
from .model import ModelConfig
from .settings import DEFAULT_MODEL, Settings
from .tensor_names import tensor_names

logger = logging.getLogger(__name__)

BUNDLED_HEAD = Path(__file__).parent / "heads" / "smollm2-135m-instruct"


@dataclass(frozen=True)
class Draft:
    algorithm: str
    config: DraftConfig
    folder: Path | None = None
    origin: hub.Origin | None = None  # None for the bundled head, wherever a node has it installed
    token_map: str | None = None  # a file, or one in a repository
    plugin: type | None = None  # the drafter, if it is not built in

    @property
    def can_fall_behind(self) -> bool:
        """Whether its KV follows from the tokens alone, so that it can be written later."""
        return self.config.model is not None and not self.config.taps

    def localized(self, download_dir: str | None) -> "Draft":
        """The same with this node's files, downloaded if need be."""
        if self.folder is None:
            return self
        folder = BUNDLED_HEAD
        if self.origin:
            folder = hub.fetch_draft(self.origin, download_dir)
        token_map = self.token_map and str(hub.fetch_file(self.token_map, download_dir))
        return replace(self, folder=folder, origin=hub.Origin(str(folder)), token_map=token_map)


def find_draft(settings: Settings, target: ModelConfig, target_folder: Path) -> Draft | None:
    name, path = settings.speculative_algorithm, settings.speculative_draft_model_path
    if name == NONE:
        return None
    named = find_algorithm(name) if name else None
    origin, folder = None, None
    if path:
        origin, folder = hub.locate(
            hub.Origin(path), ["*.json"], settings.download_dir, settings.is_on_a_cluster
        )

    if named and (plugin := named.load_plugin()):
        config = DraftConfig(taps=_plugin_taps(plugin, target))
        draft = Draft(named.name, config, folder, origin, plugin=plugin)
    elif name == "NGRAM":
        if path:
            raise ConfigError("NGRAM has no model, but --speculative-draft-model-path is given")
        draft = Draft(name, DraftConfig())
    elif folder or (_is_default(settings) and name in (None, "EAGLE3")):
        folder = folder or BUNDLED_HEAD
        algorithm = _detect(origin, folder, named, settings)
        config = _read_config(algorithm, folder, target, target_folder)
        draft = Draft(algorithm, config, folder, origin)
    elif name or any(settings.shape_flags):
        raise ConfigError(
            f"{name or 'speculation'} on {settings.model_path} needs "
            f"--speculative-draft-model-path: the bundled head is EAGLE3 for {DEFAULT_MODEL}, "
            "`outrider train-draft` makes others, and NGRAM needs none"
        )
    else:
        return None
    return _with_overrides(draft, settings)


def _is_default(settings: Settings) -> bool:
    return settings.model_path.lower() == DEFAULT_MODEL.lower()


def _plugin_taps(plugin: Any, target: ModelConfig) -> tuple[int, ...]:
    taps = tuple(plugin.taps)
    if not all(FINAL_HIDDEN <= tap <= target.num_layers for tap in taps):
        raise ConfigError(
            f"{plugin.__name__}.taps {taps} lie outside the target's {target.num_layers} layers"
        )
    return taps


def _detect(
    origin: hub.Origin | None, folder: Path, named: Algorithm | None, settings: Settings
) -> str:
    """Many configs just say Llama, so the tensors decide unless the config is plain about it."""
    raw = read_fields(folder / "config.json")
    if dialects.says_eagle3(raw):
        found = "EAGLE3"
    elif settings.load_format == "dummy":
        return (
            named.name if named else "EAGLE" if raw.get("num_hidden_layers") == 1 else "STANDALONE"
        )
    else:
        assert origin
        found = _detect_by_tensors(hub.fetch_draft(origin, settings.download_dir))
    if named and named.name != found:
        raise ConfigError(
            f"--speculative-algorithm is {settings.speculative_algorithm}, but "
            f"{settings.speculative_draft_model_path} is a checkpoint for {found}"
        )
    return found


def _detect_by_tensors(folder: Path) -> str:
    names = tensor_names(folder)
    if not names:
        raise ConfigError(f"{folder} has no model.safetensors and no pytorch_model.bin")
    if any(name.endswith(".eh_proj.weight") for name in names):
        raise ConfigError(f"{folder} is a multi-token prediction layer, which is not supported")
    if any(name.startswith("midlayer.") or ".hidden_norm." in name for name in names):
        return "EAGLE3"
    # Either sign will do, so that a missing tensor is named by the right reader.
    has_norms = not names.isdisjoint({"norm.weight", "layers.0.input_layernorm.weight"})
    return "STANDALONE" if has_norms and "fc.weight" not in names else "EAGLE"


def _read_config(
    algorithm: str, folder: Path, target: ModelConfig, target_folder: Path
) -> DraftConfig:
    if algorithm == "STANDALONE":
        return dialects.read_standalone_config(folder, target, target_folder)
    if algorithm == "EAGLE":
        return dialects.read_eagle_config(folder, target)
    return dialects.read_eagle3_config(folder, target)


def _with_overrides(draft: Draft, settings: Settings) -> Draft:
    model = draft.config.model
    if theta := settings.speculative_draft_rope_theta:
        if model is None:
            raise ConfigError(f"--speculative-draft-rope-theta does not apply to {draft.algorithm}")
        model = replace(model, rope=model.rope | {"rope_theta": theta})
        draft = replace(draft, config=replace(draft.config, model=model))
    if token_map := settings.speculative_token_map:
        if model is None or draft.algorithm == "EAGLE3":
            logger.warning("%s ignores --speculative-token-map", draft.algorithm)
        else:
            path = hub.fetch_file(token_map, settings.download_dir)
            draft = replace(draft, token_map=str(path) if hub.is_local(token_map) else token_map)
    return draft
