"""Makes command-line flags from the fields of a settings class, and reads them back."""

import argparse
import inspect
import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from outrider.cluster.metrics.log_format import configure_logging
from outrider.configs.compat.aliases import ALIASES, field_name, spelling
from outrider.configs.compat.table import Arity
from outrider.configs.compat.translation import KEYED_FLAGS, PEER_FLAGS, is_object, suggest_flag
from outrider.configs.errors import as_flag
from outrider.configs.settings import CommonSettings, Settings, read_settings_file

S = TypeVar("S", bound=CommonSettings)
_EPILOG = """SGLang's and vLLM's flags work too, with dashes or underscores. A count may end in k or
m (32k is 32,000), or in K or M (32K is 32,768). --flag.key VALUE sets one key of a JSON flag."""
# Of the flags that only other engines have, `--help` lists these, as (group, value, meaning).
_DOCUMENTED = {
    "speculative_config": (
        "speculative decoding",
        "JSON",
        "vLLM's form of these flags: method, model, revision and num_speculative_tokens",
    ),
    "enable_expert_parallel": (
        "parallelism and nodes",
        None,
        "as in vLLM: spread the experts over TP x DP ranks, with DP attention",
    ),
}


class StoreFlag(argparse.Action):
    """Adds to `flags` the name as it was given and its text, so that YAML gets the same checks."""

    def __call__(self, parser: Any, namespace: Any, values: Any, flag: str | None = None) -> None:
        if isinstance(values, list) and len(values) < 2:
            values = values[0] if values else True
        namespace.flags = _override(namespace.flags, {spelling(flag): values})


def add_flags(
    parser: argparse.ArgumentParser, settings: type[CommonSettings], takes_model: bool = True
) -> None:
    """Without `takes_model`, a bare word is the command's own, so no flag takes several."""
    parser.set_defaults(flags={}, model=None, unknown_flags=[])
    parser.usage = f"%(prog)s {'[MODEL]' if takes_model else '[PROMPT ...]'} [flags]"
    parser.epilog = _EPILOG if settings.takes_peer_flags else None
    if takes_model:
        parser.add_argument("model", nargs="?", metavar="MODEL", help="same as --model-path")
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML or a preset; flags override it"
    )
    nargs = {"switch": 0, "one": None, "several": "+" if takes_model else None}
    groups: dict[str | None, Any] = {None: parser}
    for name, arity in _arities(settings).items():
        title, metavar, meaning = _describe(settings, name)
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        names = [name, *(alias for alias, target in ALIASES.items() if target == name)]
        # A dotted flag is added when a line has it.
        if not (names := [each for each in names if "." not in each]):
            continue
        shared: dict[str, Any] = {"action": StoreFlag, "dest": argparse.SUPPRESS}
        groups[title].add_argument(
            *map(as_flag, names), nargs=nargs[arity], metavar=metavar, help=meaning, **shared
        )
        if arity == "switch":
            negations = (as_flag(f"no_{each}") for each in names)
            parser.add_argument(*negations, nargs=0, help=argparse.SUPPRESS, **shared)


def read_flags(arguments: argparse.Namespace, settings: type[S]) -> S:
    values = read_settings_file(arguments.config) if arguments.config else {}
    values = _override(values, arguments.flags)
    known = {*_arities(settings), *vars(arguments)} - {"flags", "unknown_flags"}
    mistakes = [
        f"unrecognized arguments: {flag}{suggest_flag(flag, known)}"
        for flag in arguments.unknown_flags
    ]
    if not mistakes:  # or else the bare word may be an unknown flag's value
        mistakes += _check_model(arguments, values)
        values = _override(values, {"model_path": arguments.model} if arguments.model else {})
    configure_logging("cli", log_format=values.get("log_format", "text"))  # parsing logs notices
    parsed = settings.parse(values, mistakes)
    if isinstance(parsed, Settings):
        configure_logging("cli", parsed.log_level, parsed.log_format)
    return parsed


def _check_model(arguments: argparse.Namespace, values: dict[str, Any]) -> list[str]:
    """Neither a stray word nor a missing one may change which model is served."""
    if arguments.model is not None:
        if "model_path" in map(field_name, arguments.flags):
            return ["the model is given twice: by --model-path, and by a word that has no flag"]
        return [] if arguments.model else ["the model's name is empty"]
    if "model_path" in map(field_name, values):
        return []
    return [
        f"{as_flag(name)} takes all the words after it, so name the model before it"
        for name, value in arguments.flags.items()
        if isinstance(value, list) and may_be_a_model(value[-1])
    ]


def may_be_a_model(word: str) -> bool:
    return os.path.isdir(word) or ("/" in word and "://" not in word)


def _override(values: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Keeps the order in which flags were given, since two names may set the same field."""
    return {name: value for name, value in values.items() if name not in later} | later


def _arities(settings: type[CommonSettings]) -> dict[str, Arity]:
    arities: dict[str, Arity] = {}
    for name, field in settings.model_fields.items():
        is_list = any(get_origin(kind) is list for kind in _kinds(field))
        is_list &= name in Settings.model_fields  # a benchmark's lists are one word each
        arities[name] = "switch" if field.annotation is bool else "several" if is_list else "one"
    if settings.takes_peer_flags:
        arities.update(dict.fromkeys(sorted(KEYED_FLAGS), "one"))
        arities.update(PEER_FLAGS)
    return arities


def _describe(settings: type[CommonSettings], name: str) -> tuple[str | None, str | None, str]:
    """A flag's group, value and meaning, for `--help`."""
    if not (field := settings.model_fields.get(name)):
        return _DOCUMENTED.get(name, (None, None, argparse.SUPPRESS))
    owner: type[BaseModel] = next(
        base for base in reversed(settings.__mro__) if name in inspect.get_annotations(base)
    )
    has_default = not (field.is_required() or field.default_factory)
    has_default &= field.default is not None and field.annotation is not bool
    default = f" (default: {field.default})" if has_default else ""
    title = owner.model_config.get("title", "HTTP server")
    return title, _metavar(field), f"{field.description}{default}"


def _metavar(field: FieldInfo) -> str:
    kinds = _kinds(field)
    for kind in kinds:
        if get_origin(kind) is Literal:
            return "{" + ",".join(get_args(kind)) + "}"
    if is_object(field):
        return "JSON"
    return "N" if int in kinds else "X" if float in kinds else "NAME"


def _kinds(field: FieldInfo) -> tuple[Any, ...]:
    """A field's type, and the members of its union, without their constraints."""
    kinds = (field.annotation, *get_args(field.annotation))
    return tuple(get_args(kind)[0] if get_origin(kind) is Annotated else kind for kind in kinds)
