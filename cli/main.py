"""The entry point. Commands import torch and Ray only when they run, so `--help` is quick."""

import argparse
import sys
from collections.abc import Sequence
from importlib.metadata import version
from types import ModuleType
from typing import NoReturn


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Without the usage text, which would bury the cause.
        self.exit(2, f"outrider: error: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt:
        return 130


def parse_command(argv: Sequence[str]) -> tuple[ModuleType, argparse.Namespace]:
    """Returns the command's module, and the arguments for its `run`."""
    from outrider.cli import doctor, generate, serve, train_draft
    from outrider.cli.bench import command as bench
    from outrider.cli.launch_line import parse_words

    commands = {
        "serve": serve,
        "generate": generate,
        "bench": bench,
        "train-draft": train_draft,
        "doctor": doctor,
    }
    parser = _Parser(prog="outrider", description="LLM serving made for speculative decoding.")
    parser.add_argument("--version", action="version", version=f"outrider {version('outrider')}")
    choices = parser.add_subparsers(dest="command", required=True)
    for name, module in commands.items():
        choices.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
    name = parser.parse_args(argv[:1]).command
    command_parser = choices.choices[name]
    commands[name].add_arguments(command_parser)
    return commands[name], parse_words(command_parser, argv[1:])


def _run(argv: Sequence[str]) -> int:
    from outrider.configs.errors import OutriderError

    command, arguments = parse_command(argv)
    try:
        command.run(arguments)
    except OutriderError as error:
        print(f"outrider: error: {error}", file=sys.stderr)
        return 2 if arguments.unknown_flags else 1
    return 0
