"""Errors that are shown to the user as one line, without a traceback."""

import re

from pydantic import ValidationError

# A location also names the branch of a union that was tried: a type, or one of our classes.
_UNION_BRANCH = re.compile(r"(constrained-)?(str|int|float|bool)|.*\[.*|([A-Z][a-z]+)+")


class OutriderError(Exception):
    """The base class. The message must name the cause."""


class ConfigError(OutriderError, ValueError):
    """A flag, a config file or a checkpoint cannot be used."""


class UnsupportedError(ConfigError):
    """The flags are all valid, but ask for a feature that Outrider lacks."""


class RequestError(OutriderError, ValueError):
    """One request cannot be served; others are unaffected."""


def as_flag(field: str) -> str:
    """The keys of a JSON flag, which follow a dot, keep their underscores."""
    name, dot, keys = field.partition(".")
    return "--" + name.replace("_", "-") + dot + keys


def explain(error: ValidationError) -> str:
    """Formats a validation error as one line."""
    causes = []
    for problem in error.errors():
        *parents, last = map(str, problem["loc"] or [""])
        path = [part for part in parents if not _UNION_BRANCH.fullmatch(part)]
        is_unknown = problem["type"] == "extra_forbidden"  # then it is the user's own word
        if is_unknown or not _UNION_BRANCH.fullmatch(last):
            path.append(last)
        name = ".".join(path)
        message = problem["msg"].removeprefix("Value error, ")
        if is_unknown:
            message = "unknown or not supported"
        causes.append(f"{name}: {message}" if name else message)
    return "; ".join(list(dict.fromkeys(causes))[:4])
