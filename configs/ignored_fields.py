"""Request fields that are accepted and ignored: clients send them, and they change no output."""

from collections.abc import Container
from typing import Any

_MAX_FIELDS = 256  # pydantic would build an error for each unknown one
_BOOKKEEPING = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
    "safety_identifier",
    "include_obfuscation",
    "prompt_cache_retention",
    "request_id",
    "log_metrics",
    "client_metadata",
    "prompt_cache_options",
    "cache_control",
    "verbosity",
}
# Features that are not served, with the values that leave them off.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "return_routed_experts": (False,),
    "suffix": ("",),
    "spaces_between_special_tokens": (True, False),
    "stream_reasoning": (True,),
    "background": (False,),
    "mcp_servers": ([],),
    "echo": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "functions": ([],),
    "return_hidden_states": (False,),
    "return_token_ids": (False,),
    "include_reasoning": (True,),
    "modalities": (["text"],),
}


def drop_ignored_fields(
    fields: Any, nullable: str | None = None, declared: Container[str] = ()
) -> Any:
    """Drops nulls and ignored fields, so that any other unknown field can be an error.

    A field that one route ignores may mean something on another, which has `declared` it.
    """
    if not isinstance(fields, dict):
        return fields
    if len(fields) > _MAX_FIELDS:
        raise ValueError(f"it has {len(fields)} fields, and most are unknown")
    return {k: v for k, v in fields.items() if k == nullable or not _is_ignored(k, v, declared)}


def _is_ignored(name: str, value: Any, declared: Container[str]) -> bool:
    is_harmless = name in _BOOKKEEPING or value in _NEUTRAL_VALUES.get(name, ())
    return value is None or (is_harmless and name not in declared)
