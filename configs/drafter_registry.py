"""The speculative algorithms that `--speculative-algorithm` can name."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from outrider.configs.errors import ConfigError

ENTRY_POINT_GROUP = "outrider.drafters"
NONE = "NONE"


@dataclass(frozen=True)
class Algorithm:
    name: str
    aliases: tuple[str, ...] = ()
    plugin: type | EntryPoint | None = None  # None if it is built in

    def load_plugin(self) -> type | None:
        if not isinstance(self.plugin, EntryPoint):
            return self.plugin
        try:
            return _checked(self.plugin.load())
        except Exception as error:  # another package's import can raise anything
            raise ConfigError(f"cannot load {self.plugin.value} for {self.name}: {error}") from None


_BUILT_IN = (
    Algorithm("DFLASH"),
    Algorithm("DSPARK"),
    Algorithm("EAGLE"),
    Algorithm("EAGLE3"),
    Algorithm("NEXTN", aliases=("MTP",)),
    Algorithm("NGRAM"),
    Algorithm("STANDALONE"),
)
# Process-wide. Ranks do not read it: they get the drafter class in their config.
_registered: dict[str, Algorithm] = {}


def register_speculative_algorithm(
    name: str, drafter: type, *, aliases: Iterable[str] = (), override: bool = False
) -> None:
    """Registers a `Drafter` subclass under `name` and `aliases`, which are case-insensitive."""
    names = [name, *([aliases] if isinstance(aliases, str) else aliases)]
    if not all(isinstance(n, str) and n.strip() and n.upper() != NONE for n in names):
        raise ConfigError(f"an algorithm needs names other than {NONE}, and got {names}")
    names = [n.upper() for n in names]
    if not override and (taken := [n for n in names if n in _by_name()]):
        raise ConfigError(f"the algorithm {taken[0]} exists already: pass override=True")
    _registered.pop(names[0], None)  # the latest comes last, and wins
    _registered[names[0]] = Algorithm(names[0], tuple(names[1:]), _checked(drafter))


def list_speculative_algorithms() -> list[str]:
    """Returns every algorithm's name and aliases."""
    return sorted(_by_name())


def find_algorithm(name: str) -> Algorithm:
    if algorithm := _by_name().get(name.upper()):
        return algorithm
    known = ", ".join([NONE, *list_speculative_algorithms()])
    raise ConfigError(f"{name} is not a known algorithm; these are: {known}")


def _by_name() -> dict[str, Algorithm]:
    installed = [Algorithm(e.name.upper(), plugin=e) for e in entry_points(group=ENTRY_POINT_GROUP)]
    # Later ones win, so merely installing a package replaces no built-in algorithm.
    found: dict[str, Algorithm] = {}
    for each in (*installed, *_BUILT_IN, *_registered.values()):
        names = [each.name, *each.aliases]
        # An override takes the old aliases too, so that a name and its alias never differ.
        names += [alias for alias, earlier in found.items() if earlier.name in names]
        found |= dict.fromkeys(names, each)
    return found


def _checked(drafter: Any) -> type:
    members = ("taps", "kv_layout", "catch_up", "propose")  # configs/ cannot import `Drafter`
    if not (isinstance(drafter, type) and all(hasattr(drafter, name) for name in members)):
        raise ConfigError(f"{drafter!r} is not a subclass of Drafter")
    if inspect.isabstract(drafter):
        missing = ", ".join(sorted(vars(drafter)["__abstractmethods__"]))
        raise ConfigError(f"{drafter.__name__} does not define {missing}")
    return drafter
