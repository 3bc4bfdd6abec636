"""Errors whose message is meant for the user, with no traceback."""

from pydantic import ValidationError


class OutriderError(Exception):
    """Base of every error that names its own cause."""


class ConfigError(OutriderError, ValueError):
    """A flag, a config file or a checkpoint cannot be used."""


class RequestError(OutriderError, ValueError):
    """One request cannot be served; others are unaffected."""


def explain(error: ValidationError, *, as_flags: bool = False) -> str:
    """One line that names each bad field, as a command-line flag if `as_flags`."""
    causes = []
    for problem in error.errors():
        # A location also names the branch of a union that was tried, as in `list[int]`.
        name = ".".join(
            str(p) for p in problem["loc"] if p not in ("str", "int") and "[" not in str(p)
        )
        if as_flags and name:
            name = "--" + name.replace("_", "-")
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            message = "unknown or not supported"
        causes.append(f"{name}: {message}" if name else message)
    return "; ".join(list(dict.fromkeys(causes))[:4])
