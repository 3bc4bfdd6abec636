"""vLLM's flags that mean something that Outrider's flags say in another way."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter

from outrider.configs.compat.aliases import field_name
from outrider.configs.errors import UnsupportedError
from outrider.configs.flag_values import Count, read_object, read_scalar, read_switch

_read_count = TypeAdapter(Count).validate_python
_METHODS = {"draft_model": "STANDALONE", "ngram_gpu": "NGRAM"}
_GENERATION_CONFIGS = {"auto": "model", "vllm": "openai"}
_DEFAULT_MASTER_PORT = 29501
_NUM_TOKENS = "speculative_config.num_speculative_tokens"
# vLLM's limits are for each data-parallel rank, and Outrider's attention groups share theirs.
_PER_GROUP_LIMITS = {
    "max_num_seqs": "max_running_requests",
    "max_num_batched_tokens": "chunked_prefill_size",
}


def _method(name: Any) -> dict[str, Any]:
    name = str(name).lower()
    is_mtp = name.endswith("_mtp")  # vLLM has a name for each family, and treats them all alike
    return {"speculative_algorithm": "NEXTN" if is_mtp else _METHODS.get(name, name)}


def _draft_model(name: Any) -> dict[str, Any]:
    if name in ("ngram", "[ngram]"):
        return {"speculative_algorithm": "NGRAM"}
    return {"speculative_draft_model_path": name}


def _generation_config(source: Any) -> dict[str, Any]:
    if str(source) in _GENERATION_CONFIGS:
        return {"sampling_defaults": _GENERATION_CONFIGS[source]}
    if "/" in str(source):
        raise UnsupportedError("folder for sampling defaults (use --override-generation-config)")
    raise ValueError("must be auto or vllm")


# Each returns Outrider's flags for a value. The last four are combined with others in `finish`.
CONVERTERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "speculative_config.method": _method,
    "speculative_config.model": _draft_model,
    _NUM_TOKENS: lambda count: {"speculative_num_steps": count},
    "generation_config": _generation_config,
    "rope_scaling": lambda rope: {"hf_overrides": {"rope_scaling": read_object(rope)}},
    "rope_theta": lambda theta: {"hf_overrides": {"rope_theta": read_scalar(theta)}},
    "enable_expert_parallel": lambda is_on: {"enable_expert_parallel": read_switch(is_on)},
    "headless": lambda is_on: {"headless": read_switch(is_on)},
    "master_addr": lambda host: {"master_addr": host},
    "master_port": lambda port: {"master_port": port},
}
SWITCHES = ("enable_expert_parallel", "headless")


def finish(values: dict[str, Any], spellings: dict[str, str]) -> None:
    """Applies the flags whose meaning depends on others. `spellings` are the names as given."""
    if field_name(spellings.get("speculative_num_steps")) == _NUM_TOKENS:
        values.setdefault("speculative_eagle_topk", 1)  # vLLM drafts a chain
        if str(values["speculative_num_steps"]) == "1":  # which SGLang gives for any whole block
            values.setdefault("speculative_num_draft_tokens", 2)
    if str(values.get("context_length")) in ("auto", "-1"):
        del values["context_length"]  # by default, a request may be as long as the KV cache allows
    port = values.pop("master_port", _DEFAULT_MASTER_PORT)
    if host := values.pop("master_addr", None):
        values["dist_init_addr"] = f"{host}:{port}"
    if values.pop("enable_expert_parallel", False):
        with suppress(ValueError):  # a value of the wrong type is reported later
            _spread_experts(values, spellings)
    if values.pop("headless", False) and str(values.get("node_rank", 0)) == "0":
        raise ValueError("--headless needs a --node-rank above 0: node 0 runs the API server")


def _spread_experts(values: dict[str, Any], spellings: dict[str, str]) -> None:
    """vLLM spreads the experts over TP x DP ranks, and gives each DP rank its own requests."""
    tp_size, dp_size = (_read_count(values.get(name, 1)) for name in ("tp_size", "dp_size"))
    has_groups = read_switch(values.get("enable_dp_attention", False)) or values.get("attn_dp_size")
    if dp_size > 1 and not has_groups:
        tp_size *= dp_size
        values |= {"tp_size": tp_size, "attn_dp_size": dp_size}
        del values["dp_size"]
        for name, field in _PER_GROUP_LIMITS.items():
            if spellings.get(field) == name and values[field] is not None:
                values[field] = _read_count(values[field]) * dp_size
    values.setdefault("ep_size", tp_size)
