"""An EAGLE-3 head's config.json, checked against its target."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import ConfigError
from .fields import read_fields
from .model import ModelConfig, parse_model_config

BUNDLED_HEAD = Path(__file__).parent / "heads" / "smollm2-135m-instruct"
_ARCHITECTURES = ("LlamaForCausalLMEagle3", "Eagle3LlamaForCausalLM", "LlamaForCausalLM")
# These change the computation and add no tensor, so ignoring one would only lose acceptance.
_UNSUPPORTED_SWITCHES = ("norm_before_residual", "norm_output")


@dataclass(frozen=True)
class Eagle3Config:
    layer: ModelConfig
    draft_vocab_size: int
    taps: tuple[int, ...]  # stream k is the residual stream that enters target layer k


def default_taps(num_layers: int) -> tuple[int, ...]:
    """EAGLE-3's low, middle and high streams, kept in range for very shallow targets."""
    return tuple(sorted((min(2, num_layers), num_layers // 2, max(num_layers - 3, 0))))


def read_eagle3_config(folder: Path, target: ModelConfig) -> Eagle3Config:
    raw = read_fields(folder / "config.json")
    architecture = (raw.get("architectures") or _ARCHITECTURES)[0]
    if architecture not in _ARCHITECTURES:
        raise ConfigError(
            f"the draft's architecture {architecture} is not supported; "
            f"EAGLE3 reads these: {', '.join(_ARCHITECTURES)}"
        )
    for switch in _UNSUPPORTED_SWITCHES:
        if raw.get(switch) or (raw.get("eagle_config") or {}).get(switch):
            raise ConfigError(f"the draft {folder} sets {switch}, which is not supported")
    if (raw.get("eagle_config") or {}).get("use_aux_hidden_state") is False:
        raise ConfigError(
            f"the draft {folder} turns use_aux_hidden_state off, which is not supported"
        )

    layer = parse_model_config(raw, "llama", folder)
    if layer.num_layers != 1:
        raise ConfigError(
            f"{folder} is not a one-layer EAGLE3 head: its num_hidden_layers is {layer.num_layers}"
        )
    target_hidden_size = raw.get("target_hidden_size") or layer.hidden_size
    for field, drafts, targets in (
        ("hidden_size", target_hidden_size, target.hidden_size),
        ("vocab_size", layer.vocab_size, target.vocab_size),
    ):
        if drafts != targets:
            raise ConfigError(
                f"the draft {folder} was made for another model: "
                f"its {field} is {drafts} and the target's is {targets}"
            )
    taps = _taps(raw, target.num_layers)
    if not all(0 <= tap <= target.num_layers for tap in taps):
        raise ConfigError(
            f"the draft {folder} was made for another model: its "
            f"eagle_aux_hidden_state_layer_ids lie outside the target's {target.num_layers} layers"
        )
    return Eagle3Config(layer, raw.get("draft_vocab_size") or layer.vocab_size, taps)


def _taps(raw: dict[str, Any], num_layers: int) -> tuple[int, ...]:
    key = "eagle_aux_hidden_state_layer_ids"
    # These two name the layer whose output is read; the last names the stream itself.
    if layers := (raw.get("eagle_config") or {}).get(key) or raw.get("target_layer_ids"):
        return tuple(sorted(layer + 1 for layer in layers))
    return tuple(sorted(raw.get(key) or default_taps(num_layers)))
