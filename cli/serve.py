"""Serve a model over HTTP, with OpenAI's routes and SGLang's."""

import argparse
import contextlib

from outrider.cli.dry_run import describe_launch
from outrider.cli.flags import add_flags, read_flags
from outrider.cluster.metrics.log_format import take_over_library_logs
from outrider.cluster.serve.bootstrap.processes import interrupt_on_signals
from outrider.configs.engine import EngineConfig, Hardware, resolve
from outrider.configs.settings import Settings
from outrider.configs.topology import max_ranks_per_node
from outrider.workers.start_up_log import phase


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="check the flags and print what would run, with no download and no device",
    )
    add_flags(parser, Settings)


def run(arguments: argparse.Namespace) -> None:
    settings = read_flags(arguments, Settings)
    if not settings.node_rank:
        settings.check_api_key()
    if arguments.dry_run:
        print(describe_launch(settings))
        return
    interrupt_on_signals()
    from outrider.cluster.serve.bootstrap.head import claim_port

    with contextlib.ExitStack() as stack:
        if not (settings.ray_address or settings.node_rank):
            stack.enter_context(claim_port(settings.host, settings.port))
            settings.check_tls_files()
        _serve(settings)


def _serve(settings: Settings) -> None:
    from outrider.cluster.serve.bootstrap.env import WorkerEnv
    from outrider.cluster.serve.bootstrap.head import ray_session
    from outrider.cluster.serve.bootstrap.worker_node import join_head

    with phase("Loading torch"):
        take_over_library_logs(settings.log_format)
        from outrider.workers.model_loader import detect_hardware

        hardware = detect_hardware()
    num_gpus, num_cpus = hardware.ray_resources(settings.device, max_ranks_per_node(settings))
    if settings.node_rank:
        hardware.choose_device(settings.device)  # node 0 cannot see why this node has no GPU
        join_head(settings, num_gpus, num_cpus)
        return

    worker_env = WorkerEnv.capture_from_shell()
    session = ray_session(settings, num_gpus, num_cpus)
    # Resolving may download, so it comes before our own Ray head replaces the user's proxy.
    config = None if settings.ray_address else _resolve(settings, hardware)
    with session:
        from outrider.cluster.serve.app import cluster_hardware
        from outrider.cluster.serve.launch import run_server

        run_server(config or _resolve(settings, cluster_hardware(settings)), worker_env)


def _resolve(settings: Settings, hardware: Hardware) -> EngineConfig:
    with phase("Checking the model, and downloading any files that are missing"):
        from outrider.cluster.frontend.tokenizer import Tokenizer

        config = resolve(settings, hardware)
        Tokenizer.of(config)  # a broken tokenizer fails now, and not in a replica
    return config
