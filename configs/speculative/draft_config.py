"""Reads a draft's config.json, in any publisher's format, and checks that it fits the target."""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from outrider.configs.checkpoint.hub import read_json
from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import (
    ModelConfig,
    parse_checkpoint_config,
    read_model_config,
    text_fields,
)
from outrider.configs.models.schema import read_fields
from outrider.configs.speculative.head_layers import (
    has_specforge_architecture,
    read_head_layers,
    without_nulls,
)
from outrider.configs.speculative.tree_shape import MAX_TOPK

logger = logging.getLogger(__name__)

# Aux layer k is the residual that enters target layer k. This one is the final norm's output.
FINAL_HIDDEN = -1
_AUX_KEY = "eagle_aux_hidden_state_layer_ids"
# By family. The others store their MTP layer as one more decoder layer.
MTP_PROJECTIONS = {
    "nemotron_h": "mtp.layers.0.eh_proj.weight",
    **dict.fromkeys(("qwen3_5_moe_text", "qwen3_5_text", "qwen3_next"), "mtp.fc.weight"),
}
# Drafts that resemble a supported kind in their config, but have other layers or heads.
_OTHER_KINDS = re.compile(
    "dflash|dspark|domino|xpress|lilicorr|peagle|medusa|mlpspeculator|eagle3deepseek", re.I
)


@dataclass(frozen=True)
class DraftConfig:
    model: ModelConfig | None = None  # the drafter's own layers, if it has any
    aux_layers: tuple[int, ...] = ()  # the target layers whose hidden states it reads


@dataclass(frozen=True, kw_only=True)
class Eagle3Config(DraftConfig):
    model: ModelConfig
    draft_vocab_size: int
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool | None = None  # its meaning and its default depend on the trainer
    has_specforge_architecture: bool = False


@dataclass(frozen=True, kw_only=True)
class MTPConfig(DraftConfig):
    model: ModelConfig
    layer: int  # the MTP layer's index, in a checkpoint that numbers it with the other layers

    @property
    def projection(self) -> str:
        """The name of its input projection, by which a checkpoint is known to have the layer."""
        return MTP_PROJECTIONS.get(self.model.family, f"layers.{self.layer}.eh_proj.weight")


@dataclass(frozen=True, kw_only=True)
class AssistantConfig(DraftConfig):
    """Gemma 4's MTP layers, which are a checkpoint of their own."""

    model: ModelConfig
    clusters: tuple[int, int] | None  # of the vocabulary: their number, and how many are searched


def default_aux_layers(num_layers: int) -> tuple[int, ...]:
    """EAGLE-3's low, middle and high layers, kept in range for very shallow targets."""
    return tuple(sorted((min(2, num_layers), num_layers // 2, max(num_layers - 3, 0))))


def says_eagle3(raw: dict[str, Any]) -> bool:
    return bool(raw.get("draft_vocab_size")) or any("eagle3" in n.lower() for n in draft_names(raw))


def is_assistant(raw: dict[str, Any]) -> bool:
    return raw.get("model_type") == "gemma4_assistant"


def refuse_other_kinds(raw: dict[str, Any], folder: Path) -> None:
    if name := next(filter(_OTHER_KINDS.search, draft_names(raw)), None):
        raise ConfigError(f"the draft {folder} is a {name}, which is not supported")


def draft_names(raw: dict[str, Any]) -> list[str]:
    return [*(raw.get("architectures") or []), raw.get("speculators_model_type") or ""]


def named_target(raw: dict[str, Any]) -> str | None:
    """The target model that a `speculators` checkpoint names."""
    return ((raw.get("speculators_config") or {}).get("verifier") or {}).get("name_or_path")


def read_eagle3_config(folder: Path, target: ModelConfig) -> Eagle3Config:
    raw = read_fields(folder / "config.json")
    flat = raw | without_nulls(raw.get("eagle_config") or {})
    model = _head_model_config(raw, folder, target)
    reads_aux = flat.get("use_aux_hidden_state") is not False
    aux_layers = _aux_layers(raw, folder, target) if reads_aux else (FINAL_HIDDEN,)
    draft_vocab_size = raw.get("draft_vocab_size") or model.vocab_size
    if draft_vocab_size < MAX_TOPK:  # a node's children would repeat, and siblings must differ
        raise ConfigError(
            f"the draft {folder} has a draft_vocab_size of {draft_vocab_size}; "
            f"the least is {MAX_TOPK}"
        )
    # As in vLLM, which these checkpoints are made for.
    norms_residual = flat.get("norm_before_residual", "transformer_layer_config" in raw)
    return Eagle3Config(
        model=model,
        aux_layers=aux_layers,
        draft_vocab_size=draft_vocab_size,
        norm_before_residual=bool(norms_residual),
        norm_before_fc=bool(flat.get("norm_before_fc")),
        fc_norm=bool(flat.get("fc_norm") or flat.get("use_aux_norm")),
        norm_output=flat.get("norm_output"),
        has_specforge_architecture=has_specforge_architecture(raw),
    )


def read_eagle_config(folder: Path, target: ModelConfig) -> DraftConfig:
    raw = read_fields(folder / "config.json") | {"target_hidden_size": None}  # EAGLE-1 has none
    return DraftConfig(_head_model_config(raw, folder, target), (FINAL_HIDDEN,))


def own_mtp_config(model: ModelConfig) -> MTPConfig:
    """The config of a model's first MTP layer, which every draft step reuses."""
    moe = model.moe and replace(model.moe, layers=(0,))
    layer = replace(model, windows=(None,), moe=moe, recurrent=None, mlp_only_layers=None)
    return MTPConfig(model=layer, aux_layers=(FINAL_HIDDEN,), layer=model.num_layers)


def read_mtp_config(folder: Path, target: ModelConfig) -> MTPConfig:
    """Reads a whole model's config, or that of an exported MTP layer."""
    raw = text_fields(read_fields(folder / "config.json"))
    check_equal(folder, "model_type", raw.get("model_type") or target.family, target.family)
    model = parse_checkpoint_config(raw, target.family, folder)
    check_equal(folder, "hidden_size", model.hidden_size, target.hidden_size)
    check_equal(folder, "vocab_size", model.vocab_size, target.vocab_size)
    config = own_mtp_config(model)
    return replace(config, layer=0) if model.num_layers == 1 else config


def read_assistant_config(folder: Path, target: ModelConfig) -> AssistantConfig:
    raw = read_fields(folder / "config.json")
    check_equal(folder, "model_type", "gemma4_text", target.family)
    fields = text_fields(raw)
    all_shared = {"num_kv_shared_layers": fields.get("num_hidden_layers", 0)}
    model = parse_checkpoint_config(fields | all_shared, target.family, folder)
    check_equal(folder, "backbone_hidden_size", raw.get("backbone_hidden_size"), target.hidden_size)
    check_equal(folder, "vocab_size", model.vocab_size, target.vocab_size)
    check_equal(folder, "sliding_window", {*model.windows} - {None}, {*target.windows} - {None})
    for window in {*model.windows}:
        own, targets = model.of_layer(window), target.of_layer(window)
        check_equal(folder, "head_dim", own.head_dim, targets.head_dim)
        check_equal(folder, "num_key_value_heads", own.num_kv_heads, targets.num_kv_heads)
    count, top_k = raw.get("num_centroids", 2048), raw.get("centroid_intermediate_top_k", 32)
    clusters = (count, top_k) if raw.get("use_ordered_embeddings") else None
    if clusters and (model.vocab_size % count or top_k > count):
        raise ConfigError(f"the draft {folder} cannot search {top_k} of {count} equal clusters")
    return AssistantConfig(model=model, aux_layers=(FINAL_HIDDEN,), clusters=clusters)


def read_standalone_config(
    folder: Path, target: ModelConfig, tokenizer_folder: Path
) -> DraftConfig:
    model = read_model_config(folder)
    if model.recurrent or model.mlp_only_layers is not None:
        raise ConfigError(
            f"the draft {folder} has recurrent layers, which only a target may have: "
            "use the target's MTP layer, or an EAGLE-3 head"
        )
    if model.gemma4:
        raise ConfigError(f"the draft {folder} is a Gemma 4: use the target's assistant instead")
    ours, our_added = _read_vocabulary(folder)
    theirs, their_added = _read_vocabulary(tokenizer_folder)
    if not (ours and theirs):  # tokenizers are the better check, since vocab_size is often padded
        check_equal(folder, "vocab_size", model.vocab_size, target.vocab_size)
        return DraftConfig(model)
    if ours != theirs:
        raise ConfigError(f"the draft {folder} has another tokenizer.json than the target")
    needed = min(max([len(ours), *(id_ + 1 for id_ in our_added)]), target.vocab_size)
    if model.vocab_size < needed:
        raise ConfigError(
            f"the draft {folder} has a vocab_size of {model.vocab_size}, "
            f"and its tokenizer.json needs {needed}"
        )
    # Only a warning: models of one family often differ in a few, and still draft well.
    if others := [text for id_, text in their_added.items() if our_added.get(id_) != text]:
        logger.warning(
            "The draft %s lacks %d of the target's added_tokens, or has other ids for them: %s",
            folder,
            len(others),
            ", ".join(others[:4]),
        )
    return DraftConfig(model)


def _read_vocabulary(folder: Path) -> tuple[Any, dict[int, str]]:
    """The tokenizer's vocabulary, if there is one, and its added tokens by id."""
    path = folder / "tokenizer.json"
    raw = read_json(path) if path.exists() else {}
    try:
        added = {int(token["id"]): str(token["content"]) for token in raw.get("added_tokens") or []}
        return (raw.get("model") or {}).get("vocab"), added
    except (AttributeError, KeyError, TypeError, ValueError):
        raise ConfigError(f"{path} is not a tokenizer") from None


def _head_model_config(raw: dict[str, Any], folder: Path, target: ModelConfig) -> ModelConfig:
    model = read_head_layers(raw, folder, target)
    field = "target_hidden_size" if raw.get("target_hidden_size") else "hidden_size"
    hidden_size = raw.get("target_hidden_size") or model.hidden_size
    check_equal(folder, field, hidden_size, target.hidden_size)
    check_equal(folder, "vocab_size", model.vocab_size, target.vocab_size)
    return model


def _aux_layers(raw: dict[str, Any], folder: Path, target: ModelConfig) -> tuple[int, ...]:
    # The offset is 1 where a field names layers by their output, and not by their input.
    for field, ids, offset in (
        (f"eagle_config.{_AUX_KEY}", (raw.get("eagle_config") or {}).get(_AUX_KEY), 1),
        ("target_layer_ids", raw.get("target_layer_ids"), 1),
        (_AUX_KEY, raw.get(_AUX_KEY), 0),
    ):
        if ids:
            if not all(0 <= id_ + offset <= target.num_layers for id_ in ids):
                raise ConfigError(
                    f"the draft {folder} was made for another model: its {field} {ids} "
                    f"lie outside the target's {target.num_layers} layers"
                )
            return tuple(sorted(id_ + offset for id_ in ids))
    return default_aux_layers(target.num_layers)


def check_equal(folder: Path, field: str, draft_value: object, target_value: object) -> None:
    if draft_value != target_value:
        raise ConfigError(
            f"the draft {folder} was made for another model: "
            f"its {field} is {draft_value} and the target's is {target_value}"
        )
