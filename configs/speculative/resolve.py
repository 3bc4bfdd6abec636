"""Chooses the drafter from the flags and the draft checkpoint."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from outrider.configs.checkpoint import hub
from outrider.configs.checkpoint.weight_files import (
    fetch_weights,
    indexed_tensor_names,
    tensor_names,
)
from outrider.configs.drafter_registry import NONE, find_algorithm
from outrider.configs.errors import ConfigError, as_flag
from outrider.configs.models.model_config import ModelConfig, text_fields
from outrider.configs.models.schema import read_fields
from outrider.configs.settings import DEFAULT_MODEL, Settings
from outrider.configs.speculative import draft_config
from outrider.configs.speculative.block_config import (
    BLOCK_ALGORITHMS,
    block_algorithm,
    read_block_config,
)
from outrider.configs.speculative.draft_config import FINAL_HIDDEN, DraftConfig, MTPConfig
from outrider.configs.speculative.trainable import head_config

logger = logging.getLogger(__name__)

BUNDLED_HEAD = Path(__file__).parents[1] / "heads" / "smollm2-135m-instruct"
# SGLang treats these as one algorithm, so its users give either name for either checkpoint.
_INTERCHANGEABLE = ("EAGLE", "NEXTN")
_MTP_FIELDS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_DRAFT_OVERRIDES = (
    "speculative_token_map",
    "speculative_draft_rope_theta",
    "speculative_draft_window_size",
    "speculative_node_budget",
    "speculative_simulated_accept_length",
)
_METADATA = ["*.json"]
_PLUGIN_FILES = [*_METADATA, "*.safetensors", "pytorch_model*.bin"]


@dataclass(frozen=True)
class Draft:
    """The chosen speculative algorithm, with its config and the location of its files."""

    algorithm: str
    config: DraftConfig
    folder: Path | None = None  # None if it has no tensors, or they are among the target's
    origin: hub.Origin | None = None  # None for the bundled head, which every node has installed
    token_map: str | None = None  # a path, or REPOSITORY/FILE
    plugin: type | None = None  # the `Drafter` subclass, if it is not built in
    window: int | None = None  # the most tokens that any of its layers attends to
    is_new: bool = False  # it has no weights yet, and online training makes them

    @property
    def can_fall_behind(self) -> bool:
        """Whether the draft's KV depends only on tokens, so that it can catch up later."""
        return self.config.model is not None and not self.config.aux_layers

    @property
    def tensor_in_target(self) -> str | None:
        """A tensor that the target's checkpoint must hold. Many copies leave the MTP layer out."""
        if self.folder is None and isinstance(self.config, MTPConfig):
            return self.config.projection
        return None

    def localized(self, download_dir: str | None) -> "Draft":
        """Returns the draft with this node's paths, downloading the files if needed."""
        token_map = self.token_map and str(hub.fetch_file(self.token_map, download_dir))
        if self.folder is None:
            return replace(self, token_map=token_map)
        folder = BUNDLED_HEAD
        if self.origin and self.plugin:  # its files are its own affair, and it may need none
            folder = hub.fetch(self.origin, _PLUGIN_FILES, download_dir)
        elif self.origin:
            folder = fetch_weights(self.origin, _METADATA, download_dir)
        return replace(self, folder=folder, origin=hub.Origin(str(folder)), token_map=token_map)


def find_draft(
    settings: Settings, target: ModelConfig, target_folder: Path, tokenizer_folder: Path
) -> Draft | None:
    is_on = settings.speculative_algorithm != NONE
    if is_on and (draft := _choose(settings, target, target_folder, tokenizer_folder)):
        return _with_overrides(draft, settings)
    for name in _DRAFT_OVERRIDES:
        if getattr(settings, name):
            logger.warning("Nothing is drafted, so %s is ignored", as_flag(name))
    return None


def _choose(
    settings: Settings, target: ModelConfig, target_folder: Path, tokenizer_folder: Path
) -> Draft | None:
    named, path = settings.speculative_algorithm, settings.speculative_draft_model_path
    origin, folder = None, None
    if path:
        origin = hub.Origin(path, settings.speculative_draft_model_revision)
        origin, folder = hub.locate(
            origin, _METADATA, settings.download_dir, settings.is_on_a_cluster
        )
    elif settings.model_path.lower() == DEFAULT_MODEL.lower() and named in (None, "EAGLE3"):
        folder = BUNDLED_HEAD

    name = named or (_detect(origin, folder, settings) if folder else None)
    if name is None and _has_mtp_layer(settings, target, target_folder):
        name = "NEXTN"
    if settings.speculative_online_training and not folder and name in (None, "EAGLE3"):
        return Draft("EAGLE3", head_config(target, None), is_new=True)
    if name is None:
        if any(settings.shape_flags):
            raise _no_draft("speculation", settings)
        return None
    if named in _INTERCHANGEABLE and not find_algorithm(name).plugin:
        found = _detect(origin, folder, settings) if folder else "NEXTN"
        if found in _INTERCHANGEABLE and (folder or target.num_mtp_layers):
            name = named = found
    # DeepSpec saves a DFlash as a DSpark with no Markov head, and users go by the model's name.
    if named in BLOCK_ALGORITHMS and folder and not find_algorithm(name).plugin:
        found = _detect(origin, folder, settings)
        name = named = found if found in BLOCK_ALGORITHMS else name
    algorithm = find_algorithm(name)
    if plugin := algorithm.load_plugin():
        config = DraftConfig(aux_layers=_plugin_aux_layers(plugin, target))
        return Draft(algorithm.name, config, folder, origin, plugin=plugin)
    if name == "NGRAM":
        if folder:
            raise ConfigError(f"NGRAM has no model, but {_how_it_was_given(folder, settings)}")
        return Draft(name, DraftConfig())
    if folder is None:
        if name != "NEXTN":
            raise _no_draft(name, settings)
        if not target.num_mtp_layers:
            raise ConfigError(
                f"{settings.model_path} has no MTP layer in its config.json, "
                "so NEXTN needs --speculative-draft-model-path"
            )
        return Draft(name, draft_config.own_mtp_config(target))
    if named and (found := _detect(origin, folder, settings)) != named:
        raise ConfigError(
            f"--speculative-algorithm is {named}, but {path} is a checkpoint for {found}"
        )
    config = _read_config(name, folder, target, tokenizer_folder)
    is_dedicated = settings.speculative_draft_placement == "dedicated"
    if is_dedicated and isinstance(config, draft_config.AssistantConfig):
        raise ConfigError(
            "Gemma 4's assistant reads the target's KV cache, "
            "so --speculative-draft-placement must be colocated"
        )
    _warn_of_another_target(folder, settings, target_folder)
    return Draft(name, config, folder, origin)


def _has_mtp_layer(settings: Settings, target: ModelConfig, folder: Path) -> bool:
    """Goes by the tensors: many fine-tunes and quantized copies keep only the config's field."""
    if not target.num_mtp_layers or settings.load_format == "dummy":
        return bool(target.num_mtp_layers)
    origin = hub.Origin(settings.model_path, settings.revision)
    names = indexed_tensor_names(folder) or tensor_names(
        fetch_weights(origin, _METADATA, settings.download_dir)
    )
    projection = draft_config.own_mtp_config(target).projection
    return any(name.endswith(projection) for name in names)


def _no_draft(name: str, settings: Settings) -> ConfigError:
    return ConfigError(
        f"{name} on {settings.model_path} needs --speculative-draft-model-path: the bundled head "
        f"is EAGLE3 for {DEFAULT_MODEL}, `outrider train-draft` makes others, and NGRAM needs none"
    )


def _named_target(folder: Path) -> str | None:
    path = folder / "config.json"
    return draft_config.named_target(read_fields(path)) if path.exists() else None


def _how_it_was_given(folder: Path, settings: Settings) -> str:
    """Words for an error. A `speculators` checkpoint may have been given as --model-path."""
    if _named_target(folder) == settings.model_path:
        return (
            f"{settings.speculative_draft_model_path} is a draft: "
            f"give only its target, as --model-path {settings.model_path}"
        )
    return "--speculative-draft-model-path is given"


def _warn_of_another_target(folder: Path, settings: Settings, target_folder: Path) -> None:
    """Only warns, because a copy or a fine-tune of the named target may have any name."""
    if not (named := _named_target(folder)) or named == settings.model_path:
        return
    # Owners differ between mirrors, and the hub's cache has folders named models--OWNER--NAME.
    parts = (*Path(settings.model_path).parts, *target_folder.parts)
    if Path(named).name.lower() not in {part.rpartition("--")[2].lower() for part in parts}:
        draft, served = settings.speculative_draft_model_path, settings.model_path
        logger.warning("The draft %s was made for %s, and the target is %s", draft, named, served)


def _plugin_aux_layers(plugin: Any, target: ModelConfig) -> tuple[int, ...]:
    if not (isinstance(plugin.taps, Sequence) and all(isinstance(t, int) for t in plugin.taps)):
        raise ConfigError(f"{plugin.__name__}.taps must be a tuple of ints, as in (FINAL_HIDDEN,)")
    aux_layers = tuple(plugin.taps)
    if not all(FINAL_HIDDEN <= layer <= target.num_layers for layer in aux_layers):
        raise ConfigError(
            f"{plugin.__name__}.taps {aux_layers} lie outside "
            f"the target's {target.num_layers} layers"
        )
    return aux_layers


def _detect(origin: hub.Origin | None, folder: Path, settings: Settings) -> str:
    """Goes by the tensor names unless the config says EAGLE-3: many configs just say Llama."""
    raw, named = read_fields(folder / "config.json"), settings.speculative_algorithm
    if algorithm := block_algorithm(raw):
        return algorithm
    draft_config.refuse_other_kinds(raw, folder)
    if draft_config.says_eagle3(raw):
        return "EAGLE3"
    if draft_config.is_assistant(raw):
        return "NEXTN"
    if settings.load_format == "dummy":
        likely = "EAGLE" if raw.get("num_hidden_layers") == 1 else "STANDALONE"
        has_mtp = any(map(text_fields(raw).get, _MTP_FIELDS))
        return named or ("NEXTN" if has_mtp else likely)
    assert origin
    return _detect_by_tensors(fetch_weights(origin, _METADATA, settings.download_dir), named)


def _detect_by_tensors(folder: Path, named: str | None) -> str:
    names = tensor_names(folder)
    if any(name.endswith((".eh_proj.weight", "mtp.fc.weight")) for name in names):
        # A whole model with an MTP layer can serve as either kind of draft.
        return named if named == "STANDALONE" and "norm.weight" in names else "NEXTN"
    if any(name.startswith("midlayer.") or ".hidden_norm." in name for name in names):
        return "EAGLE3"
    # Either norm is enough, so that the right loader reports the other one as missing.
    has_norms = not names.isdisjoint({"norm.weight", "layers.0.input_layernorm.weight"})
    return "STANDALONE" if has_norms and "fc.weight" not in names else "EAGLE"


def _read_config(
    algorithm: str, folder: Path, target: ModelConfig, tokenizer_folder: Path
) -> DraftConfig:
    if algorithm in BLOCK_ALGORITHMS:
        return read_block_config(folder, target)
    if algorithm == "STANDALONE":
        return draft_config.read_standalone_config(folder, target, tokenizer_folder)
    if algorithm == "EAGLE":
        return draft_config.read_eagle_config(folder, target)
    if draft_config.is_assistant(read_fields(folder / "config.json")):
        return draft_config.read_assistant_config(folder, target)
    if algorithm == "NEXTN":
        return draft_config.read_mtp_config(folder, target)
    return draft_config.read_eagle3_config(folder, target)


def _with_overrides(draft: Draft, settings: Settings) -> Draft:
    model = draft.config.model
    if theta := settings.speculative_draft_rope_theta:
        if model is None:
            raise ConfigError(f"--speculative-draft-rope-theta does not apply to {draft.algorithm}")
        model = replace(model, rope=model.rope | {"rope_theta": theta})
        draft = replace(draft, config=replace(draft.config, model=model))
    if window := settings.speculative_draft_window_size:
        if model is None or model.mla:
            drafter = "a draft model with MLA" if model else draft.algorithm
            raise ConfigError(f"--speculative-draft-window-size does not apply to {drafter}")
        draft = replace(draft, window=window)
    if token_map := settings.speculative_token_map:
        if model is None or draft.algorithm in ("EAGLE3", *BLOCK_ALGORITHMS):
            logger.warning("%s ignores --speculative-token-map", draft.algorithm)
        else:
            draft = replace(draft, token_map=_find_token_map(token_map, settings.download_dir))
    return draft


def _find_token_map(name: str, download_dir: str | None) -> str:
    """Returns a name that finds the same file on any node. `a/b/c` may be local or on the hub."""
    missing = f"--speculative-token-map: there is no file {name}"
    if hub.is_local(name) or name.count("/") != 2 or os.path.isdir(os.path.dirname(name)):
        if not os.path.isfile(path := os.path.abspath(os.path.expanduser(name))):
            raise ConfigError(missing)
        return path
    try:
        hub.fetch_file(name, download_dir)
    except ConfigError as error:
        raise ConfigError(f"{missing} on this machine, nor on the hub ({error})") from None
    return name
