"""Applies `--hf-overrides` to the fields of a config.json."""

from typing import Any

_TEXT = "text_config"
_ROPE_FIELDS = ("rope_scaling", "rope_parameters")  # transformers' older and newer name
_KEPT_ROPE_FIELDS = ("rope_theta", "partial_rotary_factor")


def apply_overrides(raw: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Each override replaces a whole field. Only a multimodal config's text model is merged into.

    The text model is all that is served, so an override reaches it with or without `text_config`.
    """
    if not overrides or not isinstance(overrides.get(_TEXT, {}), dict):
        return raw | overrides  # the schema reports a `text_config` of the wrong type
    if not isinstance(text := raw.get(_TEXT), dict):
        return _replace_fields(raw, _flatten(overrides))
    return raw | overrides | {_TEXT: _replace_fields(text, _flatten(overrides))}


def new_fields(raw: dict[str, Any], overrides: dict[str, Any]) -> set[str]:
    """The names that `overrides` sets and the config lacks."""
    return _flatten(overrides).keys() - _flatten(raw).keys()


def without_field(overrides: dict[str, Any], name: str) -> dict[str, Any]:
    return {key: value for key, value in _flatten(overrides).items() if key != name}


def _flatten(fields: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in fields.items() if k != _TEXT} | (fields.get(_TEXT) or {})


def _replace_fields(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A RoPE override works under either name, and new scaling keeps the model's RoPE base."""
    fields = dict(fields)
    for name in _ROPE_FIELDS:
        rope = fields.get(name)
        if not isinstance(rope, dict) or "full_attention" in rope:  # one for each kind of layer
            continue
        fields |= {key: rope[key] for key in _KEPT_ROPE_FIELDS if key in rope}
        fields[name] = {key: v for key, v in rope.items() if key not in _KEPT_ROPE_FIELDS}
        if not overrides.keys().isdisjoint(_ROPE_FIELDS):
            del fields[name]
    return fields | overrides
