"""Train an EAGLE-3 head for a chat model, on conversations that the model writes itself."""

import argparse
import logging
import os
import shlex
from pathlib import Path

from ..configs.engine import resolve
from ..configs.errors import ConfigError
from ..configs.settings import ModelSettings, Settings
from ..configs.training import TrainingSettings
from .flags import add_flags, read_flags

logger = logging.getLogger(__name__)

_CONVERSATIONS_AT_ONCE = {"cuda": 1024, "cpu": 64}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, TrainingSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = read_flags(arguments, TrainingSettings)
    folder = _prepare_output(Path(os.path.expanduser(settings.output)))
    from ..cluster.corpus import MAX_PROMPT_TOKENS, write_conversations
    from ..cluster.engine import Engine
    from ..cluster.tokenizer import Tokenizer
    from ..workers.loading import detect_hardware
    from ..workers.training.export import save_head
    from ..workers.training.trainer import train_head

    target = settings.model_dump(include=set(ModelSettings.model_fields))
    target["speculative_algorithm"] = "NONE"
    config = resolve(Settings.parse(target), detect_hardware())
    tokenizer = Tokenizer(config.folder, settings.trust_remote_code)
    logger.info("Writing %d prompts, and then their answers", settings.num_conversations)
    rows = _CONVERSATIONS_AT_ONCE[config.device]
    tokens = rows * (2 * MAX_PROMPT_TOKENS + settings.max_answer_tokens)
    with Engine(**target, max_running_requests=rows, max_total_tokens=tokens) as engine:
        conversations = write_conversations(engine, tokenizer, settings, config.context_length)

    num_tokens = sum(len(c.tokens) - c.prompt_length for c in conversations)
    logger.info("Training on %d conversations, %d answer tokens", len(conversations), num_tokens)
    head = train_head(config, conversations, settings)
    save_head(head, folder)
    accuracies = ", ".join(f"{accuracy:.1%}" for accuracy in head.accuracies)
    (folder / "README.md").write_text(
        f"# EAGLE-3 head for {settings.model_path}\n\n"
        f"Made by:\n\n```sh\n{_command(settings)}\n```\n\n"
        f"The model wrote the {len(conversations):,} training conversations itself ({num_tokens:,} "
        f"answer tokens).\nOn those held out, the head's first guess is the model's argmax this "
        f"often, by draft step:\n{accuracies}.\n"
    )
    logger.info("Wrote %s. Held-out accuracy by draft step: %s", folder, accuracies)


def _prepare_output(folder: Path) -> Path:
    """Checked first, so that neither the training nor an older head is lost."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot make --output {folder}: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise ConfigError(f"cannot write to --output {folder}")
    for name in ("config.json", "model.safetensors", "README.md"):
        if (folder / name).exists():
            raise ConfigError(f"--output {folder} already holds a {name}: choose another folder")
    return folder


def _command(settings: TrainingSettings) -> str:
    words = ["outrider", "train-draft"]
    for name, value in settings.model_dump(exclude_unset=True, exclude_none=True).items():
        if value is not False:
            words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return shlex.join(words)
