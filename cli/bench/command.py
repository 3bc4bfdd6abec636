"""Measure decode step latency or, with --prompts or --workloads, throughput and latency."""

import argparse
import json
import os
from collections.abc import Iterator
from pathlib import Path

from outrider.cli.bench.prompts import read_prompts
from outrider.cli.bench.timing import Row
from outrider.cli.flags import add_flags, read_flags
from outrider.configs.bench import BenchSettings
from outrider.configs.engine import resolve
from outrider.configs.errors import ConfigError, as_flag
from outrider.configs.settings import Settings
from outrider.configs.topology import require_one_local_replica

_PROMPT_FLAGS = {"num_prompts", "max_new_tokens", "ignore_eos", "with_transformers"}
_STEP_FLAGS = {"shapes", "prompt_length", "num_steps", "repeats"}
_IN_PROCESS_FLAGS = set(Settings.model_fields) - {"served_model_name"} | {"with_transformers"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, BenchSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = read_flags(arguments, BenchSettings)
    _check_flags(settings)
    from outrider.cli.bench.report import plot, table

    subject, measurements = _start(settings)
    given = settings.model_dump(mode="json", exclude_unset=True)
    output, rows = Path(settings.output), []
    try:
        for row in measurements:
            rows.append(row)
    finally:
        if rows:  # what was measured is kept, even if the rest fails or is interrupted
            print(f"{subject}\n\n{table(rows)}")
            report = {"subject": subject, "settings": given, "results": rows}
            output.write_text(json.dumps(report, indent=2) + "\n")
            y = "tokens/s" if settings.prompts or settings.workloads else "step, ms"
            plot(rows, y, subject, output.with_suffix(".png"))


def _check_flags(settings: BenchSettings) -> None:
    def refuse(names: set[str], why: str) -> None:
        for name in sorted(names & settings.model_fields_set):
            raise ConfigError(f"{as_flag(name)} {why}")

    if settings.prompts is None:
        refuse(_PROMPT_FLAGS, "needs --prompts")
    if settings.workloads:
        refuse({"prompts", "concurrency"}, "does not go with --workloads, which sets its own")
    if settings.prompts or settings.workloads:
        refuse(_STEP_FLAGS, "is for measuring steps, and not for --prompts or --workloads")
    else:
        refuse({"url"}, "needs --prompts or --workloads")
    if settings.url:
        refuse(_IN_PROCESS_FLAGS, "has no effect on the server at --url")
    if settings.prompts and settings.load_format == "dummy":
        raise ConfigError("random weights give a step's cost and no speed: use --workloads")
    output = Path(settings.output)
    if output.suffix != ".json" or output.is_dir() or not os.access(output.parent, os.W_OK):
        raise ConfigError(
            f"--output must be a .json file in a folder that can be written: {output}"
        )
    if settings.prompts and output.resolve() == Path(settings.prompts).resolve():
        raise ConfigError(f"--output would overwrite the prompts in {output}")


def _start(settings: BenchSettings) -> tuple[str, Iterator[Row]]:
    """Returns the report's title, and an iterator that takes the measurements."""
    prompts = read_prompts(Path(settings.prompts)) if settings.prompts else []
    prompts = prompts[: settings.num_prompts]
    if settings.url:
        from outrider.cli.bench.serving import bench_remotely

        return settings.url, bench_remotely(settings.url, prompts, settings)

    from outrider.cli.bench.offline import bench_locally
    from outrider.cli.bench.steps import bench_steps
    from outrider.workers.model_loader import detect_hardware
    from outrider.workers.profiling.roofline import device_name

    require_one_local_replica(settings)
    config = resolve(settings.for_engine(), detect_hardware())
    subject = f"{Path(config.model_name).name}, {config.dtype}, {device_name(config.device)}"
    if settings.load_format == "dummy":
        subject += ", random weights"
    if config.topology.world_size > 1:
        subject += f", {config.topology.world_size} ranks"
    if prompts or settings.workloads:
        return subject, bench_locally(config, prompts, settings)
    return subject, bench_steps(config, settings)
