"""Train a drafter for a model, on your data or on data that the model generates."""

import argparse
import logging
from contextlib import closing

from outrider.cli.flags import add_flags, read_flags
from outrider.cluster.serve.bootstrap.processes import interrupt_on_signals
from outrider.configs.engine import resolve
from outrider.configs.training import TrainingSettings

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, TrainingSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = read_flags(arguments, TrainingSettings)
    from outrider.cluster.serve.bootstrap.env import WorkerEnv
    from outrider.cluster.serve.bootstrap.head import ray_session
    from outrider.cluster.serve.bootstrap.worker_node import join_head
    from outrider.cluster.training.run import TrainingRun, open_output_dir
    from outrider.cluster.training.worker import TrainingWorker
    from outrider.workers.distributed.groups import Groups
    from outrider.workers.model_loader import detect_hardware

    hardware, engine_settings = detect_hardware(), settings.for_engine()
    resources = hardware.ray_resources(settings.device, settings.num_ranks // settings.nnodes)
    if settings.node_rank:
        hardware.choose_device(settings.device)  # node 0 cannot see why this node has no GPU
        join_head(engine_settings, *resources)
        return
    with closing(open_output_dir(settings)) as output:
        try:
            training = None
            if not settings.ray_address:
                # Download now: starting a Ray head cuts this process off from any proxy.
                training = TrainingRun(settings, resolve(engine_settings, hardware), output)
            if training and settings.num_ranks == 1 and not settings.is_on_a_cluster:
                training.complete(TrainingWorker(training.config, Groups()))
                return
            interrupt_on_signals()
            worker_env = WorkerEnv.capture_from_shell()
            with ray_session(engine_settings, *resources):
                from outrider.cluster.serve.app import cluster_hardware
                from outrider.cluster.serve.training_group import ray_training_group

                if training is None:
                    config = resolve(engine_settings, cluster_hardware(engine_settings))
                    training = TrainingRun(settings, config, output)
                with ray_training_group(training.config, worker_env) as group:
                    training.complete(group)
        except KeyboardInterrupt:
            logger.info("Stopped. The same command goes on from the last checkpoint")
            raise
