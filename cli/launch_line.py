"""Parses a command's words in any of the spellings that SGLang and vLLM take."""

import argparse
import re
from collections.abc import Sequence

from outrider.cli.flags import StoreFlag, may_be_a_model
from outrider.configs.compat.aliases import COMMAND_LINE_ALIASES, field_name
from outrider.configs.compat.translation import KEYED_FLAGS, PEER_FLAGS
from outrider.configs.settings import Settings

# A flag's name, the keys of a dotted flag, and a value after an equals sign.
_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)((?:\.[\w-]+)*)(=.*)?", re.DOTALL)
_KNOWN = {*Settings.model_fields, *PEER_FLAGS, *KEYED_FLAGS}


def parse_words(parser: argparse.ArgumentParser, words: Sequence[str]) -> argparse.Namespace:
    """Unknown flags are left in `unknown_flags`, to be reported with the line's other mistakes."""
    words, dotted = list(words), set()
    for place, word in enumerate(words[: words.index("--") if "--" in words else None]):
        if not (match := _FLAG.fullmatch(word)):
            continue
        flag, keys, value = match[1].replace("_", "-"), match[2], match[3] or ""
        flag = COMMAND_LINE_ALIASES.get(flag, flag)
        if " " in value and field_name(flag) not in _KNOWN:
            continue  # it may be a prompt
        words[place] = flag + keys + value
        dotted |= {flag + keys} if keys else set()
    for flag in dotted:
        parser.add_argument(flag, action=StoreFlag, dest=argparse.SUPPRESS, help=argparse.SUPPRESS)

    arguments, rest = parser.parse_known_args(words)
    _refuse_a_second_key(parser, words, arguments.model, rest)
    # argparse takes any word with a space for a positional, even an unknown flag with its JSON.
    unknown = map(_FLAG.fullmatch, [arguments.model or "", *rest])
    arguments.unknown_flags = [match[1] for match in unknown if match]
    if rest and not arguments.unknown_flags:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    return arguments


def _refuse_a_second_key(
    parser: argparse.ArgumentParser, words: list[str], model: str | None, rest: list[str]
) -> None:
    """vLLM takes several. An error must not quote one, and the hub must not be asked for one."""
    strays = {word for word in rest if not _FLAG.fullmatch(word)}
    if model and (strays or not (may_be_a_model(model) or _FLAG.fullmatch(model))):
        strays.add(model)
    if any(
        flag == "--api-key" and word in strays for flag, word in zip(words, words[2:], strict=False)
    ):
        parser.error(
            "--api-key takes one key: Outrider has no list of keys. "
            "If the word after the key is the model, put it first"
        )
