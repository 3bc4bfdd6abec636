"""The config of a block drafter: DFlash, DFlash 2 or DSpark, from any of their trainers.

The trainers differ in how they number the target's layers, in which slot predicts which token, and
in where a sliding window ends. A wrong reading changes no output, and only loses speed.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import ModelConfig
from outrider.configs.models.schema import Count, Index, Positive, read_fields, validate_fields
from outrider.configs.speculative.draft_config import DraftConfig, check_equal, draft_names
from outrider.configs.speculative.head_layers import read_head_layers, without_nulls
from outrider.configs.speculative.tree_shape import MAX_TOPK, MAX_TREE_SLOTS

BLOCK_ALGORITHMS = ("DFLASH", "DSPARK")
_DSPARK_NAMES = {"dspark", "DSparkDraftModel", "DSparkSpeculator", "Qwen3DSparkModel"}
_DFLASH_2_NAMES = {"dflash2", "DFlash2DraftModel"}
_DFLASH_NAMES = {"dflash", "DFlashDraftModel", "DFlashSpeculator", *_DFLASH_2_NAMES}


class MarkovConfig(NamedTuple):
    """DSpark's low-rank bias on a slot's logits, from the token before it."""

    rank: int
    kind: Literal["vanilla", "gated", "rnn"]


class DFlash2Config(NamedTuple):
    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True, kw_only=True)
class BlockConfig(DraftConfig):
    model: ModelConfig
    block_size: int  # slots: the root, and then mask tokens
    mask_token_id: int
    draft_vocab_size: int
    is_shifted: bool  # each slot predicts the next position's token. If not, slot 0 predicts none
    is_causal: tuple[bool, ...]  # within the block, for each layer
    has_fixed_window: bool = False  # all slots have the root's window, and not each its own
    embedding_scale: float = 1
    logit_scale: float = 1
    logit_softcap: float | None = None
    markov: MarkovConfig | None = None
    dflash_2: DFlash2Config | None = None

    @property
    def num_guesses(self) -> int:
        return self.block_size - (not self.is_shifted)


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True)

    block_size: Annotated[int, Field(ge=2, le=MAX_TREE_SLOTS)] = 16
    mask_token_id: Index
    draft_vocab_size: Annotated[int, Field(ge=MAX_TOPK)] | None = None
    target_layer_ids: list[int] = []  # by their outputs
    aux_hidden_state_layer_ids: list[int] = []  # by their inputs
    sample_from_anchor: bool | None = None
    projector_type: Literal["dspark", None] = None
    attention_mode: Literal["gqa"] = "gqa"
    layer_types: list[str] = []
    sliding_window: Count | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool | None = None
    input_embedding_scale: Positive = 1
    output_multiplier: Positive = 1
    final_logit_softcapping: Annotated[float, Field(ge=0)] = 0
    markov_rank: Index = 256
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    conv_kernel_size: Count = 2
    conv_group_size: Count = 16
    selector_rank: Count = 256
    selector_top_k: Count = 16


def block_algorithm(raw: dict[str, Any]) -> str | None:
    """Which block drafter a config.json is for, if any."""
    if names := {*draft_names(raw)} & (_DSPARK_NAMES | _DFLASH_NAMES):
        own = raw.get("dflash_config") or {}
        return (
            "DSPARK" if names & _DSPARK_NAMES or own.get("projector_type") == "dspark" else "DFLASH"
        )
    return None


def read_block_config(folder: Path, target: ModelConfig) -> BlockConfig:
    raw = read_fields(path := folder / "config.json")
    layer, own = raw.get("transformer_layer_config"), raw.get("dflash_config")
    merged = {
        name: x for part in (layer, raw, own) for name, x in without_nulls(part or {}).items()
    }
    fields = validate_fields(_Fields, merged, path)
    model = _read_layers(raw, fields, folder, target)
    if fields.mask_token_id >= target.vocab_size:
        raise ConfigError(f"the draft {folder} has a mask_token_id that the target lacks")
    is_dspark, is_dflash_2 = block_algorithm(raw) == "DSPARK", {*draft_names(raw)} & _DFLASH_2_NAMES
    dflash_2 = DFlash2Config(*(getattr(fields, name) for name in DFlash2Config._fields))
    if is_dflash_2 and model.hidden_size % dflash_2.conv_group_size:
        raise ConfigError(
            f"the draft {folder} has a conv_group_size that does not divide its width"
        )

    everywhere = fields.causal if fields.is_causal is None else fields.is_causal
    # Only speculators' checkpoints have `layer`, and its DFlash 2 has the other default.
    non_causal = fields.sliding_window_non_causal
    in_windows = not (bool(layer and is_dflash_2) if non_causal is None else non_causal)
    markov = MarkovConfig(fields.markov_rank, fields.markov_head_type)
    return BlockConfig(
        model=model,
        aux_layers=_aux_layers(fields, model.num_layers, folder, target),
        block_size=fields.block_size,
        mask_token_id=fields.mask_token_id,
        draft_vocab_size=fields.draft_vocab_size or target.vocab_size,
        is_shifted=is_dspark if fields.sample_from_anchor is None else fields.sample_from_anchor,
        is_causal=tuple(
            bool(window) and in_windows if everywhere is None else everywhere
            for window in model.windows
        ),
        has_fixed_window=bool(layer),
        embedding_scale=fields.input_embedding_scale,
        logit_scale=fields.output_multiplier,
        logit_softcap=fields.final_logit_softcapping or None,
        markov=markov if is_dspark and markov.rank else None,
        dflash_2=dflash_2 if is_dflash_2 else None,
    )


def _read_layers(
    raw: dict[str, Any], fields: _Fields, folder: Path, target: ModelConfig
) -> ModelConfig:
    """They are Qwen3's, whatever the target is."""
    model = read_head_layers(raw, folder, target)
    check_equal(folder, "hidden_size", model.hidden_size, target.hidden_size)
    check_equal(folder, "vocab_size", model.vocab_size, target.vocab_size)
    is_windowed = {n for n, kind in enumerate(fields.layer_types) if kind == "sliding_attention"}
    windows = (fields.sliding_window if n in is_windowed else None for n in range(model.num_layers))
    return replace(model, qk_norm=True, windows=tuple(windows))


def _aux_layers(
    fields: _Fields, num_draft_layers: int, folder: Path, target: ModelConfig
) -> tuple[int, ...]:
    """In the config's order, which is that of the columns of `fc`."""
    count, last = num_draft_layers, target.num_layers - 3
    spread = (round(1 + n * (last - 1) / (count - 1)) for n in range(count))
    by_output = fields.target_layer_ids or (spread if count > 1 else [target.num_layers // 2])
    layers = tuple(fields.aux_hidden_state_layer_ids or (index + 1 for index in by_output))
    if not all(0 <= layer <= target.num_layers for layer in layers):
        raise ConfigError(
            f"the draft {folder} was made for another model: "
            f"the layers that it reads lie outside the target's {target.num_layers}"
        )
    return layers
