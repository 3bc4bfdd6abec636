"""More room for KV on the Llama-3.1-8B shape: the host cache, and an FP8 KV cache.

On a GPU, from the repository root: python benchmarks/kv_capacity.py results.jsonl [PART ...]

The parts are `host`, and the KV types `auto` and `fp8`, whose pools fill an empty GPU.
"""

import multiprocessing
import random
import statistics
import sys
import time
from multiprocessing.synchronize import Event
from pathlib import Path

import numpy as np
from harness.results import record

from outrider.cli.bench.offline import answer
from outrider.cli.bench.runs import random_run
from outrider.cli.bench.timing import Row, summarize
from outrider.cluster.core.inproc_client import InprocClient
from outrider.configs.bench import BenchSettings
from outrider.configs.cache_kind import CacheKind
from outrider.configs.engine import resolve
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.settings import Settings
from outrider.configs.workload import Workload
from outrider.workers.model_loader import detect_hardware

SHAPE = "configs/shapes/llama-3.1-8b"
PREFIX_LENGTH = 16_000
WORKLOAD = Workload("rag", 16)
PARTS = ("host", "auto", "fp8")
PART_SECONDS = 120


def start(**flags: object) -> InprocClient:
    settings = Settings.parse({"model_path": SHAPE, "load_format": "dummy"} | flags)
    return InprocClient(resolve(settings, detect_hardware()))


def first_token(client: InprocClient, prompt: list[int]) -> tuple[float, int]:
    """Returns the milliseconds, and the number of cached tokens."""
    state = client.input_processor.process(prompt, SamplingParams(max_new_tokens=1, temperature=0))
    before = time.perf_counter()
    client.add_request(state)
    while not client.core.is_idle:
        client.step()
    return 1000 * (time.perf_counter() - before), state.num_cached_tokens


def host_cache() -> Row:
    """The GPU's pool holds one prefix, so two take turns in it, and each comes from the host."""
    client = start(
        speculative_draft_model_path=f"{SHAPE}-eagle3",
        speculative_num_steps=3,
        speculative_eagle_topk=1,
        speculative_num_draft_tokens=4,
        max_running_requests=1,
        max_total_tokens=PREFIX_LENGTH + 64,
        enable_hierarchical_cache=True,
        hicache_ratio=2.1,
    )
    vocabulary = range(client.config.model.vocab_size)
    first, second = (random.choices(vocabulary, k=PREFIX_LENGTH + 1) for _ in range(2))
    first_token(client, first)  # warms up
    client.reset()
    prefill, _ = first_token(client, first)  # with nothing to evict
    first_token(client, second)
    # The first return also copies the prefix that it evicts. After that, the host has both.
    (swap, *returns), cached = zip(
        *(first_token(client, prompt) for prompt in [first, second] * 3), strict=True
    )
    return {
        "prefix tokens": PREFIX_LENGTH,
        "fewest cached tokens": min(cached),
        "prefill, ms": prefill,
        "return, ms": statistics.median(returns),
        "share of the prefill": statistics.median(returns) / prefill,
        "return that evicts as much to the host, ms": swap,
        "hit on the device, ms": first_token(client, second)[0],
    }


def pool(kv_cache_dtype: str) -> Row:
    client = start(kv_cache_dtype=kv_cache_dtype, max_running_requests=WORKLOAD.num_streams)
    vocabulary, settings = range(client.config.model.vocab_size), BenchSettings(temperature=1.0)
    run = random_run(WORKLOAD, settings, vocabulary)
    answer(client, run.prompts[:1], 1, settings.model_copy(update={"max_new_tokens": 2}))
    client.reset()
    timings = answer(client, run.prompts, run.concurrency, run.settings)
    # A request's mean includes the others' prefill. The median pause is a step without any.
    step = np.median([pause for timing in timings for pause in np.diff(timing.arrivals)])
    num_pages = client.executor.capacity.num_pages[CacheKind.FULL]
    num_tokens = num_pages * client.config.settings.page_size
    summary = summarize(run.concurrency, timings)
    return {"KV tokens": num_tokens, **summary, "decode step, ms": 1000 * float(step)}


def run_part(part: str, results: Path, turn: Event) -> None:
    turn.wait()
    record(results, {"part": part} | (host_cache() if part == "host" else pool(part)))


def main(results: str, *parts: str) -> None:
    """Each part has a process, to return its memory. All import at once, and then take turns."""
    context, processes = multiprocessing.get_context("spawn"), []
    for part in parts or PARTS:
        turn = context.Event()
        process = context.Process(target=run_part, args=(part, Path(results), turn), daemon=True)
        process.start()
        processes.append((part, process, turn))
    for part, process, turn in processes:
        turn.set()
        process.join(PART_SECONDS)
        if (status := process.exitcode) != 0:
            process.kill()
            process.join()
            record(Path(results), {"part": part, "error": f"status {status or 'timed out'}"})


if __name__ == "__main__":
    main(*sys.argv[1:])
