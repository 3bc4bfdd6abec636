"""Resolves a model's name, a path or a Hugging Face repository, to a local folder."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import close_session, errors, get_token

from outrider.configs.checkpoint.download import Selector, download
from outrider.configs.errors import ConfigError

METADATA_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt"]
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint comes from: a folder, or a repository on the hub."""

    name: str
    revision: str | None = None

    def pinned(self, folder: Path) -> "Origin":
        """Returns an absolute path or a fixed commit, so that every node gets `folder`'s files."""
        if os.path.isdir(path := os.path.expanduser(self.name)):
            return Origin(os.path.abspath(path))
        return Origin(self.name, folder.name)  # a snapshot is named after its commit


def fetch(
    origin: Origin, patterns: list[str], download_dir: str | None, select: Selector | None = None
) -> Path:
    """Returns a local folder as it is, or downloads a repository's files that match `patterns`."""
    name, revision = origin.name, origin.revision
    path = os.path.expanduser(name)  # unlike pathlib, these never raise
    if os.path.isdir(path):
        return Path(path).resolve()
    if os.path.exists(path):
        raise ConfigError(f"{name} is a file; give the folder that holds it")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ConfigError(f"the folder {name} does not exist")

    try:
        return download(name, revision, patterns, download_dir, select)
    except ConfigError:  # from `select`
        raise
    except errors.GatedRepoError:
        remedy = "your HF_TOKEN has no access" if get_token() else "HF_TOKEN is not set"
        raise ConfigError(
            f"{name} is gated, and {remedy}: accept its terms at https://huggingface.co/{name}"
        ) from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{name} has no revision {revision!r}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise ConfigError(
            f"{name} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        ) from None
    except Exception as error:  # the hub's HTTP library has its own types
        cause = " ".join(str(error.__cause__ or error).split())
        raise ConfigError(f"{name} is not a folder, and its download failed: {cause}") from None
    finally:
        close_session()  # a server should hold no connection to the outside


def locate(
    origin: Origin, patterns: list[str], download_dir: str | None, pin: bool
) -> tuple[Origin, Path]:
    """Fetches the files, and returns the origin (pinned, if `pin`) and the folder."""
    folder = fetch(origin, patterns, download_dir)
    return origin.pinned(folder) if pin else origin, folder


def is_local(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name)) or name.startswith((".", "/", "~"))


def fetch_file(name: str, download_dir: str | None) -> Path:
    """Returns the path of a local file, or downloads `REPOSITORY/FILE` from the hub."""
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if not is_local(name) and name.count("/") == 2:
        repository, _, file = name.rpartition("/")
        path = fetch(Origin(repository), [file], download_dir) / file
    if not path.is_file():
        raise ConfigError(f"there is no file {name}")
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes(), object_hook=_decode_float)
    except FileNotFoundError:
        raise ConfigError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return values


def _decode_float(fields: dict[str, Any]) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields
