"""Errors that are shown to the user as one line, without a traceback."""

from pydantic import ValidationError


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
        # A location also names the branch of a union that was tried, as in `list[int]`.
        name = ".".join(
            str(p) for p in problem["loc"] if p not in ("str", "int") and "[" not in str(p)
        )
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = "unknown or not supported"
        causes.append(f"{name}: {message}" if name else message)
    return "; ".join(list(dict.fromkeys(causes))[:4])
