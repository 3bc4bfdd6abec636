"""The entry point. Commands import torch and Ray only when they run, so `--help` is quick."""

import argparse
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..configs.errors import OutriderError
from . import bench, generate, serve, train_draft

_COMMANDS = {"serve": serve, "generate": generate, "bench": bench, "train-draft": train_draft}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Without the usage text, which would bury the cause.
        self.exit(2, f"outrider: error: {message} (see `{self.prog} --help`)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="outrider", description="LLM serving made for speculative decoding.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in _COMMANDS.items():
        summary = command.__doc__
        command.add_arguments(
            commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        )
    arguments = parser.parse_args(argv)

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("outrider").setLevel(logging.INFO)
    try:
        _COMMANDS[arguments.command].run(arguments)
    except OutriderError as error:
        print(f"outrider: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
