"""Print each node's versions, devices and free disk, and measure an all-reduce among them."""

import argparse

from ..configs.settings import Settings
from .flags import add_flags, read_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, Settings)  # so that a launch line works with one word changed


def run(arguments: argparse.Namespace) -> None:
    settings = read_flags(arguments, Settings)
    from ..cluster.hosting.environment import Inheritance
    from ..cluster.hosting.joining import join_head
    from ..cluster.hosting.processes import interrupt_on_signals
    from ..cluster.hosting.session import ray_session
    from ..workers.loading import detect_hardware

    interrupt_on_signals()
    num_gpus = detect_hardware().num_gpus
    if settings.node_rank:
        join_head(settings, num_gpus, num_cpus=1)
        return
    inheritance = Inheritance.capture()
    with ray_session(settings, num_gpus, num_cpus=1):
        from ..cluster.hosting.doctor import examine

        for line in examine(settings, inheritance):
            print(line, flush=True)
