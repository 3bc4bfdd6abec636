"""`outrider serve --dry-run`: the checks that need no download and no device, and a summary."""

import json
import os
import shlex
from pathlib import Path
from typing import Any

from outrider.cluster.ipc.transport import host_and_port
from outrider.configs.drafter_registry import NONE, find_algorithm
from outrider.configs.engine import check_kv_cache_dtype
from outrider.configs.errors import ConfigError, as_flag
from outrider.configs.models.model_config import find_family, text_fields
from outrider.configs.models.quantization import parse_quantization, quantization_fields
from outrider.configs.models.schema import check_model_fields, read_fields
from outrider.configs.settings import Settings
from outrider.configs.speculative.block_config import BLOCK_ALGORITHMS
from outrider.configs.speculative.draft_config import named_target
from outrider.configs.speculative.shape_selection import fixed_block_shape, fixed_shape
from outrider.configs.speculative.tree_shape import MAX_TREE_SLOTS
from outrider.configs.text.chat_template import read_chat_template
from outrider.configs.topology import Topology, plan_topology

# The flags whose value is always a path, unless it is a template's text.
_FILE_FIELDS = ("chat_template", "ssl_certfile", "ssl_keyfile")
_SELF_TUNING = "a self-tuning tree shape"


def describe_launch(settings: Settings) -> str:
    """The line in Outrider's own flags, without its keys, and then what it would start."""
    check_kv_cache_dtype(settings, settings.dtype)
    _check_draft_path(settings)
    has_draft = settings.speculative_algorithm not in (NONE, "NGRAM")
    scheme = "https" if settings.ssl_certfile else "http"
    rows = {
        "model": _check_model(settings),
        "speculation": _speculation(settings),
        "layout": _layout(plan_topology(settings, has_draft)),
        "address": f"{scheme}://{host_and_port(settings.host, settings.port)}, "
        f"{'with' if settings.api_key else 'without'} an API key",
        "not checked": ", ".join(["the devices", "the weights", *_check_files(settings)]),
    }
    if settings.node_rank:
        rows["address"] = f"none: this node joins {settings.dist_init_addr}"
    given = settings.model_dump(mode="json", exclude_unset=True)
    words = [word for name, value in given.items() for word in _as_words(name, value)]
    lines = (f"{label:<12} {text}" for label, text in rows.items())
    return "\n".join([shlex.join(["outrider", "serve", *words]), "", *lines])


def _as_words(name: str, value: Any) -> list[str]:
    flag = as_flag(name)
    if isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list):
        return [flag, *value] if value else []
    text = json.dumps(value) if isinstance(value, dict) else str(value)
    return [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _check_model(settings: Settings) -> str:
    """Reads a folder's config.json as far as it can without transformers, which loads torch."""
    folder = Path(os.path.expanduser(settings.model_path))
    if not os.path.isdir(folder):
        return f"{settings.model_path} (no folder here, so its architecture is not checked)"
    raw = read_fields(folder / "config.json", settings.hf_overrides)
    if target := named_target(raw):
        return f"{target}, with {settings.model_path} as its draft"
    family, fields = find_family(raw, folder), text_fields(raw)
    check_model_fields(fields, family, folder)
    try:
        fp8, four_bit = parse_quantization(quantization_fields(fields, folder))
    except ValueError as error:
        raise ConfigError(f"{folder}: {error}") from None
    return f"{settings.model_path} ({family}{', FP8' * bool(fp8)}{', 4-bit' * bool(four_bit)})"


def _check_draft_path(settings: Settings) -> None:
    """Only what is sure: EAGLE and NEXTN may use the target's own layer."""
    algorithm, path = settings.speculative_algorithm, settings.speculative_draft_model_path
    if (
        algorithm not in ("NGRAM", "STANDALONE", "EAGLE3", *BLOCK_ALGORITHMS)
        or find_algorithm(algorithm).plugin
    ):
        return
    if algorithm == "NGRAM":
        if path:
            raise ConfigError("NGRAM has no model, but --speculative-draft-model-path is given")
    elif not path and (algorithm == "STANDALONE" or not _may_have_a_head(settings.model_path)):
        raise ConfigError(
            f"{algorithm} on {settings.model_path} needs --speculative-draft-model-path"
        )


def _may_have_a_head(model: str) -> bool:
    """A repository may be the default model, or a `speculators` checkpoint, which is a head."""
    folder = Path(os.path.expanduser(model))
    return not os.path.isdir(folder) or bool(named_target(read_fields(folder / "config.json")))


def _speculation(settings: Settings) -> str:
    algorithm, draft = settings.speculative_algorithm, settings.speculative_draft_model_path
    if algorithm == NONE:
        return "off"
    shape = _tree_shape(settings)
    if settings.speculative_online_training:
        shape += " and online training"
    if not (algorithm or draft):
        return f"the model's MTP layer or bundled head if it has one, with {shape}"
    return f"{algorithm or 'the draft'}{f' from {draft}' if draft else ''}, with {shape}"


def _tree_shape(settings: Settings) -> str:
    algorithm = settings.speculative_algorithm
    if algorithm in BLOCK_ALGORITHMS:
        return _block_shape(settings)
    if settings.shape_flags == (None, None, None):
        return _SELF_TUNING
    if algorithm or not settings.speculative_draft_model_path:
        return f"the tree shape {fixed_shape(settings, algorithm == 'NGRAM')}"
    # Only its files tell which kind the draft is, and the flags mean other shapes for a block.
    of_block = f"for a block drafter {_block_shape(settings)}"
    try:
        return f"the tree shape {fixed_shape(settings, False)}, or {of_block}"
    except ConfigError:
        return f"no valid tree shape, except {of_block}"


def _block_shape(settings: Settings) -> str:
    fixed = fixed_block_shape(settings, MAX_TREE_SLOTS - 1, MAX_TREE_SLOTS)
    return f"the tree shape {fixed}, cut to the depth of its block" if fixed else _SELF_TUNING


def _layout(topology: Topology) -> str:
    replicas = sorted({topology.min_replicas, topology.max_replicas})
    sizes = {
        "replicas": " to ".join(map(str, replicas)),
        "ranks per replica": topology.world_size,
        "nodes per replica": topology.num_nodes,
        "attention groups": topology.attn_dp_size,
        "expert-parallel size": topology.ep_size,
    }
    return ", ".join(f"{name}: {size}" for name, size in sizes.items())


def _check_files(settings: Settings) -> list[str]:
    """Returns those that are missing, which is no error: the line may be for another machine."""
    missing = {
        field: f"{path} (missing here)"
        for field in _FILE_FIELDS
        if (path := getattr(settings, field)) and "{" not in path and ("/" in path or "." in path)
        if not os.path.exists(os.path.expanduser(path))
    }
    if settings.chat_template and "chat_template" not in missing:
        read_chat_template(settings.chat_template)
    if missing.keys() <= {"chat_template"}:
        settings.check_tls_files()
    return list(missing.values())
