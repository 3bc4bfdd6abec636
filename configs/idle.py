"""Request fields that ask for nothing. Clients send them as a matter of course."""

from typing import Any

_BOOKKEEPING = {
    "user",
    "metadata",
    "store",
    "service_tier",
    "prompt_cache_key",
    "safety_identifier",
    "parallel_tool_calls",
    "include_obfuscation",
}
# Features that are not served, with the values that leave them off.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "min_new_tokens": (0,),
    "n": (1,),
    "best_of": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "return_logprob": (False,),
    "logprob_start_len": (-1, 0),
    "top_logprobs_num": (0,),
    "return_text_in_logprobs": (False,),
    "return_hidden_states": (False,),
    "return_routed_experts": (False,),
    "echo": (False,),
    "suffix": ("",),
    "no_stop_trim": (False,),
    "include_stop_str_in_output": (False,),
    "spaces_between_special_tokens": (True, False),
    "continuous_usage_stats": (False,),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}


def drop_idle_fields(fields: Any, nullable: str | None = None) -> Any:
    """Leaves out nulls and whatever asks for nothing. Any other unknown field is then an error."""
    if not isinstance(fields, dict):
        return fields
    return {name: v for name, v in fields.items() if name == nullable or not _is_idle(name, v)}


def _is_idle(name: str, value: Any) -> bool:
    if value is None or name in _BOOKKEEPING:
        return True
    # 0 == False, but `logprobs: 0` asks for the chosen token's.
    return any(
        value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
        for neutral in _NEUTRAL_VALUES.get(name, ())
    )
