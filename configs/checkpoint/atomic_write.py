"""Writes a file so that it is whole or absent, whenever the process is killed."""

import os
from pathlib import Path

from outrider.configs.errors import OutriderError


def write_atomically(path: Path, content: bytes, writer: str = "") -> None:
    """With several writers, each needs a `writer` name of its own."""
    partial = path.with_name(f".{path.name}{writer}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OutriderError(f"cannot write {path}: {error.strerror}") from None
