"""The notation of the tables of other engines' flags.

`--a` is a switch, `--b=` takes a value, and `--c=...` takes several. `--d=1|2` takes a value, and
lists those that ask for what Outrider does anyway. In `--e=a|b/c|d`, the other values that it has
follow the slash, and any but those four is a mistake.
"""

from typing import Literal, NamedTuple

from outrider.configs.compat.aliases import spelling

Arity = Literal["switch", "one", "several"]


class PeerFlag(NamedTuple):
    heading: str  # what its table lists it under
    arity: Arity
    harmless: tuple[str, ...]
    others: tuple[str, ...]


def read_table(table: dict[str, str]) -> dict[str, PeerFlag]:
    flags = {}
    for heading, words in table.items():
        for word in words.split():
            flag, takes_value, values = word.partition("=")
            arity: Arity = "several" if values == "..." else "one" if takes_value else "switch"
            harmless, _, others = values.removeprefix("...").partition("/")
            flags[spelling(flag)] = PeerFlag(heading, arity, _choices(harmless), _choices(others))
    return flags


def _choices(text: str) -> tuple[str, ...]:
    return tuple(text.split("|")) if text else ()
