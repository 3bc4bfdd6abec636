"""Command-line flags from the fields of a settings class."""

import argparse
from pathlib import Path
from typing import Literal, TypeVar, get_args, get_origin

from pydantic.fields import FieldInfo

from ..configs.settings import ALIASES, ModelSettings, read_settings_file

S = TypeVar("S", bound=ModelSettings)


def add_flags(parser: argparse.ArgumentParser, settings: type[ModelSettings]) -> None:
    """Values stay strings here, so that a flag and a config file get the same checks."""
    parser.add_argument(
        "--config", type=Path, metavar="FILE", help="YAML with these names, or a preset; flags win"
    )
    for name, field in settings.model_fields.items():
        names = [name, *(alias for alias, meant in ALIASES.items() if meant == name)]
        flags = ["--" + spelling.replace("_", "-") for spelling in names]
        if field.annotation is bool:
            parser.add_argument(*flags, action="store_const", const=True, help=field.description)
            continue
        has_default = not field.is_required() and field.default is not None
        default = f" (default: {field.default})" if has_default else ""
        parser.add_argument(*flags, metavar=_metavar(field), help=f"{field.description}{default}")


def read_flags(arguments: argparse.Namespace, settings: type[S]) -> S:
    values = read_settings_file(arguments.config) if arguments.config else {}
    given = {name: getattr(arguments, name) for name in settings.model_fields}
    return settings.parse(values | {name: v for name, v in given.items() if v is not None})


def _metavar(field: FieldInfo) -> str:
    kinds = (field.annotation, *get_args(field.annotation))
    for kind in kinds:
        if get_origin(kind) is Literal:
            return "{" + ",".join(get_args(kind)) + "}"
    return "N" if int in kinds else "X" if float in kinds else "NAME"
