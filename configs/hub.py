"""From a model's name to a folder on this machine."""

import json
import os
from pathlib import Path
from typing import Any

from huggingface_hub import close_session, errors, get_token, snapshot_download

from .errors import ConfigError

METADATA_FILES = ["*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt"]
# Not `*.safetensors`: some repositories hold a second copy of the weights in another layout.
WEIGHT_FILES = ["model*.safetensors"]


def fetch(name: str, patterns: list[str], revision: str | None, download_dir: str | None) -> Path:
    """The folder `name`, or the hub repository `name` with the files that match downloaded."""
    path = os.path.expanduser(name)  # unlike pathlib, these never raise
    if os.path.isdir(path):
        return Path(path).resolve()
    if os.path.exists(path):
        raise ConfigError(f"{name} is a file; give the folder that holds it")
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise ConfigError(f"the folder {name} does not exist")

    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                cache_dir=download_dir,
                allow_patterns=patterns,
                ignore_patterns=["*/*"],
            )
        )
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


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise ConfigError(f"{path.parent} has no {path.name}") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return values
