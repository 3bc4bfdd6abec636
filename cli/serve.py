"""Serve a model over HTTP, with OpenAI's routes and SGLang's."""

import argparse
import socket

from ..cluster.embedded import embedded_ray, interrupt_on_signals
from ..configs.engine import resolve
from ..configs.errors import ConfigError
from ..configs.settings import Settings
from .flags import add_flags, read_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Settings)


def run(arguments: argparse.Namespace) -> None:
    settings = read_flags(arguments, Settings)
    _check_address(settings.host, settings.port)
    interrupt_on_signals()
    import torch

    from ..cluster.tokenizer import Tokenizer
    from ..workers.loading import detect_hardware

    config = resolve(settings, detect_hardware())
    Tokenizer(
        config.folder, settings.trust_remote_code
    )  # if it is broken, say so before Ray starts
    with embedded_ray(num_gpus=int(config.device == "cuda")):
        from ..cluster.server import run_server

        run_server(config, torch.get_num_threads())


def _check_address(host: str, port: int) -> None:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host, port))
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host} port {port}: {error.strerror}; change --host or --port"
        ) from None
