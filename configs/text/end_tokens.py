"""The tokens that end an answer. A checkpoint may name them in any of several files."""

import contextlib
from pathlib import Path
from typing import Any

import msgspec

from outrider.configs.checkpoint.hub import read_json
from outrider.configs.models.schema import read_eos_field

_HARMONY_ENDS = {"<|return|>", "<|call|>"}  # gpt-oss's first configs leave out the second


class _AddedToken(msgspec.Struct):
    id: int
    content: str


class _TokenizerFile(msgspec.Struct):
    added_tokens: list[_AddedToken]
    model: msgspec.Raw  # the vocabulary and its merges, which are slow to parse


def read_eos_token_ids(
    folder: Path, tokenizer_folder: Path | None = None, overrides: dict[str, Any] | None = None
) -> frozenset[int]:
    token_ids = _tokenizer_eos(tokenizer_folder or folder)
    for name, fields in (("config.json", overrides), ("generation_config.json", None)):
        if (folder / name).exists():
            token_ids.update(read_eos_field(folder / name, fields))
    return frozenset(token_ids)


def _tokenizer_eos(folder: Path) -> set[int]:
    """Read from the tokenizer's files, because the ranks need it too, and load no tokenizer."""
    with contextlib.suppress(Exception):  # there is none, or loading it will say what is wrong
        eos = read_json(folder / "tokenizer_config.json")["eos_token"]
        text = eos["content"] if isinstance(eos, dict) else eos
        file = msgspec.json.decode((folder / "tokenizer.json").read_bytes(), type=_TokenizerFile)
        ids = {token.content: token.id for token in file.added_tokens}
        if text not in ids:
            return {msgspec.json.decode(file.model)["vocab"][text]}
        return {ids[end] for end in (_HARMONY_ENDS if text in _HARMONY_ENDS else [text])}
    return set()
