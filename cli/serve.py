"""Serve a model over HTTP, with OpenAI's routes and SGLang's."""

import argparse

from ..configs.settings import Settings
from .flags import add_flags, read_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Settings)


def run(arguments: argparse.Namespace) -> None:
    settings = read_flags(arguments, Settings)
    from ..cluster.server import serve

    serve(settings)
