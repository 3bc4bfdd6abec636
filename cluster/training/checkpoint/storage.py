"""Checked reads of checkpoint files, which say what to do about a damaged one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from outrider.configs.errors import ConfigError


def damage_error(folder: Path, cause: str) -> ConfigError:
    return ConfigError(f"{folder} is damaged ({cause}): restore it, or delete it to start again")


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turns any failure to read `path` into a message that says what to do."""
    try:
        yield
    except Exception as error:  # json, safetensors and numpy each raise their own types
        raise ConfigError(
            f"{path} is damaged ({error}): restore it, or delete {path.parent} to start again"
        ) from None


def verify_checksum(checksum: int, recorded: int | None) -> None:
    """Call it inside `reporting_damage`. Older checkpoints record no checksum."""
    if recorded not in (checksum, None):
        raise ValueError("its checksum differs")
