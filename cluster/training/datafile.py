"""A `--data` file, read a record at a time: chat JSON Lines, ShareGPT, or bare prompts."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ...configs.errors import ConfigError
from ..chat import Message, normalize

_SHAREGPT_ROLES = {
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "function_call"), "assistant"),
    "human": "user",
    "observation": "tool",
}
_BLOCK = 2**16
_MAX_RECORD = 2**26  # characters; past it, an array's item is broken and not just cut off
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_UNDECODED = re.compile("[\udc80-\udcff]")


class Record(NamedTuple):
    line: int
    messages: list[Message]  # a bare prompt is one of the user's


def read_records(path: Path) -> Iterator[Record]:
    line = 1
    try:
        with _open(path) as file:
            for line, value in _values(file, path):
                yield Record(line, _messages(value))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path}, after line {line}: it is neither UTF-8 nor UTF-16") from None
    except _BadLine as error:
        raise ConfigError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    except ValueError as error:
        raise ConfigError(f"{path}, line {line}: {error}") from None


class _BadLine(Exception):
    """Its arguments are the number and the cause."""


def _open(path: Path) -> TextIO:
    with path.open("rb") as file:
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    # Bad bytes are kept for now, so that their line can be named.
    return path.open(encoding="utf-16" if is_wide else "utf-8-sig", errors="surrogateescape")


def _values(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """Each record's first line and its JSON value. In a text file, that is the line itself."""
    start = file.read(_BLOCK).lstrip()
    file.seek(0)
    is_json = path.suffix in (".json", ".jsonl") or (path.suffix != ".txt" and start[:1] in "[{")
    if is_json and re.match(r'\[\s*[{"\]]', start):
        yield from _array_items(file)
        return
    for number, text in enumerate(file, 1):
        if _UNDECODED.search(text):
            raise _BadLine(number, "it is not UTF-8")
        try:
            if text.strip():
                yield number, json.loads(text) if is_json else text.strip()
        except (json.JSONDecodeError, RecursionError) as error:
            raise _BadLine(number, f"it is not JSON ({getattr(error, 'msg', error)})") from None


def _array_items(file: TextIO) -> Iterator[tuple[int, Any]]:
    """ShareGPT comes as one array of gigabytes."""
    before, _, text = file.read(_BLOCK).partition("[")
    decoder, line = json.JSONDecoder(), 1 + before.count("\n")
    while True:
        gap = _BETWEEN_ITEMS.match(text)
        assert gap
        line, text = line + gap[0].count("\n"), text[gap.end() :]
        if text.startswith("]"):
            if (text[1:] + file.read(_BLOCK)).strip():
                raise _BadLine(line, "something follows the array")
            return
        try:
            value, end = decoder.raw_decode(text)
        except json.JSONDecodeError as error:
            if len(text) > _MAX_RECORD or not (more := file.read(max(len(text), _BLOCK))):
                raise _BadLine(line + error.lineno - 1, f"it is not JSON ({error.msg})") from None
            text += more
            continue
        if _UNDECODED.search(text, 0, end):
            raise _BadLine(line, "it is not UTF-8")
        yield line, value
        line, text = line + text.count("\n", 0, end), text[end:]


def _messages(value: Any) -> list[Message]:
    match value:
        case {"messages": messages} | {"conversations": messages} if isinstance(messages, list):
            # Public dumps hold empty conversations, which teach nothing and do no harm.
            return normalize([_from_sharegpt(m) for m in messages]) if messages else []
        case str(prompt) | {"prompt": str(prompt)} | {"turns": [str(prompt), *_]} if prompt:
            return [{"role": "user", "content": prompt}]
    raise ValueError("expected `messages`, `conversations`, a `prompt`, or a string")


def _from_sharegpt(message: Any) -> Any:
    match message:
        case {"from": str(speaker), "value": content}:
            return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": content}
    return message
