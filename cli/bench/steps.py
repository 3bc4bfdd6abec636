"""Decode step latency by tree shape and batch size, beside its memory-bandwidth floor."""

import gc
import random
import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

from tqdm import tqdm

from outrider.cli.bench.timing import Row
from outrider.cluster.core.inproc_client import InprocClient
from outrider.configs.bench import BenchSettings
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.speculative.shape_selection import for_drafter, max_tuned_nodes
from outrider.configs.speculative.tree_shape import TreeShape, TreeShapeSet
from outrider.workers.profiling import roofline

_WARMUP_STEPS = 32


def bench_steps(config: EngineConfig, settings: BenchSettings) -> Iterator[Row]:
    given = [for_drafter(s, settings, config.model, config.draft) for s in settings.shapes or ()]
    shapes = given or list(config.tree_shapes.max_rows)
    if config.draft is None and any(shape.depth for shape in shapes):
        raise ConfigError("--shapes needs --speculative-draft-model-path")
    if config.topology.has_dedicated_draft:
        raise ConfigError("a dedicated draft has no one step to time: give --prompts")
    num_devices = config.topology.tp_size if config.device == "cuda" else 1
    bandwidth = roofline.read_bandwidth(config.device) * num_devices
    batch_sizes = dict.fromkeys(shapes, settings.concurrency)
    if settings.shapes is None and not config.tree_shapes.is_fixed:
        # Only the batches that self-tuning would run.
        for shape in shapes:
            if shape.depth:
                limit = max_tuned_nodes(config.model, config.device) // shape.size
                batch_sizes[shape] = [n for n in settings.concurrency if n <= limit]
    total = sum(map(len, batch_sizes.values())) * settings.repeats
    with tqdm(total=total, unit="run", leave=False) as bar:
        for shape in filter(batch_sizes.get, shapes):
            own = settings.model_copy(update={"concurrency": batch_sizes[shape]})
            yield from _bench_shape(config, shape, own, bandwidth, bar)
            gc.collect()  # or the next shape's weights would load beside this one's


def _bench_shape(
    config: EngineConfig, shape: TreeShape, settings: BenchSettings, bandwidth: float, bar: tqdm
) -> Iterator[Row]:
    max_rows = max(settings.concurrency)
    client = InprocClient(
        replace(config, tree_shapes=TreeShapeSet({shape: max_rows}), max_running_requests=max_rows)
    )
    for batch_size in settings.concurrency:
        runs = []
        for _ in range(settings.repeats):
            runs.append(time_steps(client, batch_size, settings))
            bar.update()
        prefill, step, length = (statistics.median(column) for column in zip(*runs, strict=True))
        memory = roofline.memory_in_use(config)
        floor = roofline.step_bytes(config, shape, batch_size, int(length)) / bandwidth
        yield {
            "shape": str(shape) if shape.depth else "plain",
            "batch": batch_size,
            "step, ms": 1000 * step,
            "floor, ms": 1000 * floor,
            "over floor": step / floor,
            "prefill, ms": 1000 * prefill,
            "bandwidth, GB/s": bandwidth / 1e9,
            "peak memory, GiB": memory and memory / 2**30,
        }


def time_steps(
    client: InprocClient, batch_size: int, settings: BenchSettings
) -> tuple[float, float, float]:
    """Returns the batch's prefill seconds, the seconds per step, and the mean context length."""
    client.reset()
    rng, vocabulary = random.Random(0), range(client.config.model.vocab_size)
    params = SamplingParams(
        max_new_tokens=None, temperature=settings.temperature, top_p=settings.top_p, ignore_eos=True
    )
    states = [
        client.input_processor.process(rng.choices(vocabulary, k=settings.prompt_length), params)
        for _ in range(batch_size)
    ]

    def advance() -> None:
        client.step()
        counts, in_flight = client.core.coordinator.counts(), client.core.coordinator.in_flight
        is_prefilling = any(batch.prefills for batches in in_flight for batch in batches)
        if counts.num_preemptions or not (is_prefilling or counts.num_running == batch_size):
            raise ConfigError(
                f"{batch_size} requests do not fit the context or the KV pool for so long: "
                "lower --concurrency, --prompt-length or --num-steps"
            )

    def run(num_steps: int) -> float:
        start = time.perf_counter()
        for _ in range(num_steps):
            advance()
        return time.perf_counter() - start

    start = time.perf_counter()
    for state in states:
        client.add_request(state)
    while not all(state.tokens for state in states):
        advance()
    prefill = time.perf_counter() - start
    run(min(_WARMUP_STEPS, settings.num_steps))
    num_before = len(states[0].tokens)
    step = run(settings.num_steps) / settings.num_steps
    length = settings.prompt_length + (num_before + len(states[0].tokens)) / 2

    for state in states:
        client.core.abort_request(state.request.id)
    while not client.core.is_idle:  # or the next run would wait for these steps
        client.step()
    return prefill, step, length
