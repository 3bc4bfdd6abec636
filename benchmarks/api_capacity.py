"""The default model through 1, 2 and 4 API servers, beside the same engine in-process.

On a GPU, from the repository root: python benchmarks/api_capacity.py mt.jsonl results.jsonl

Each result has the share of a core that the busiest client and server process took, which shows
what the limit was.
"""

import argparse
import asyncio
import contextlib
import multiprocessing
import signal
import time
from collections.abc import Iterator, Sequence
from multiprocessing.pool import Pool
from pathlib import Path

import psutil
from harness.results import record
from harness.server_process import OUTRIDER, ServerProcess

from outrider.cli.bench.offline import answer, encode_all
from outrider.cli.bench.prompts import BenchPrompt, read_prompts
from outrider.cli.bench.runs import Run, random_run, repeated
from outrider.cli.bench.serving import TOKEN_IDS, connect, time_requests
from outrider.cli.bench.timing import Row, Timing, summarize
from outrider.cluster.core.inproc_client import InprocClient
from outrider.configs.bench import BenchSettings
from outrider.configs.engine import resolve
from outrider.configs.errors import as_flag
from outrider.configs.workload import Workload
from outrider.workers.model_loader import detect_hardware

FIRST_PORT = 30840
FLAGS = {"disable_radix_cache": True, "max_total_tokens": 120_000}
DECODINGS = {"speculative": {}, "plain": {"speculative_algorithm": "NONE"}}
SETTINGS = BenchSettings()
STREAMS = (1, 8, 64, 256)
SHORT_REQUESTS = Workload("burst", 256)
NUM_CLIENTS = 4
STREAMS_PER_CLIENT = 16  # at least
START_SECONDS, RUN_SECONDS = 180, 30


def plan(prompts: Sequence[BenchPrompt]) -> Iterator[Run]:
    for streams in STREAMS:
        # With several streams, few prompts would make the last answer's length count too much.
        yield Run(streams, repeated(prompts, streams) if streams > 1 else prompts[::4], SETTINGS)
    yield random_run(SHORT_REQUESTS, SETTINGS, TOKEN_IDS)


def warm_up_run(prompts: Sequence[BenchPrompt]) -> Run:
    """Whole answers, so that every API server has decoded the common tokens once."""
    return Run(max(STREAMS), repeated(prompts, max(STREAMS))[: max(STREAMS)], SETTINGS)


def in_process(client: InprocClient, run: Run) -> Row:
    prompts = run.prompts if run.kind else encode_all(client.input_processor, run.prompts)
    return summarize(run.concurrency, answer(client, prompts, run.concurrency, run.settings))


def send(url: str, run: Run) -> tuple[list[Timing], float]:
    """Runs in a client process. Also returns the CPU's seconds."""

    async def timings() -> list[Timing]:
        async with asyncio.timeout(RUN_SECONDS), connect(url) as session:
            return await time_requests(session, "default", run)

    before = time.process_time()
    return asyncio.run(timings()), time.process_time() - before


def cpu_seconds(processes: Sequence[psutil.Process]) -> dict[psutil.Process, float]:
    seconds = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds[process] = sum(process.cpu_times()[:2])
    return seconds


def over_http(clients: Pool, server: ServerProcess, run: Run) -> Row:
    """On Linux, all processes read the same clock, so their timings can be merged."""
    count = min(max(run.concurrency // STREAMS_PER_CLIENT, 1), NUM_CLIENTS)
    size, streams = -(-len(run.prompts) // count), run.concurrency // count
    parts = [
        (server.url, run._replace(concurrency=streams, prompts=run.prompts[at : at + size]))
        for at in range(0, len(run.prompts), size)
    ]
    before = cpu_seconds(server.processes())
    timings, client_seconds = zip(*clients.starmap(send, parts, chunksize=1), strict=True)
    used = {each: now - before[each] for each, now in cpu_seconds(list(before)).items()}
    row = summarize(run.concurrency, [timing for part in timings for timing in part])
    seconds, busiest = row["requests"] / row["requests/s"], sorted(used, key=used.get)[:-4:-1]
    # Ray names a process for its actor.
    loads = (
        f"{''.join(p.cmdline()[:1]).rpartition(':')[2]} {used[p] / seconds:.0%}" for p in busiest
    )
    return row | {"client's CPU": f"{max(client_seconds) / seconds:.0%}", "CPU": ", ".join(loads)}


def start_engine(decoding: str) -> InprocClient:
    settings = BenchSettings(**FLAGS, **DECODINGS[decoding]).for_engine()
    return InprocClient(resolve(settings, detect_hardware()))


def start_server(decoding: str, count: int, port: int, results: Path) -> ServerProcess:
    given = FLAGS | DECODINGS[decoding] | {"api_server_count": count}
    flags = [
        as_flag(name) + ("" if value is True else f"={value}") for name, value in given.items()
    ]
    log = results.absolute().with_suffix(f".{decoding}.{count}.log")
    return ServerProcess([*OUTRIDER, *flags], port, log, {})


def main(args: argparse.Namespace, stack: contextlib.ExitStack) -> None:
    prompts = read_prompts(args.prompts)
    # Forked before CUDA starts, which saves each client from importing torch.
    clients = stack.enter_context(multiprocessing.get_context("fork").Pool(NUM_CLIENTS))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    # Alone on the GPU, because self-tuning times its steps. The servers read those from its cache.
    engines, servers = {"speculative": start_engine("speculative")}, {}
    layouts = [("speculative", count) for count in args.api_servers]
    layouts += [("plain", max(args.api_servers))] * args.plain
    for port, layout in enumerate(layouts, FIRST_PORT):
        servers[layout] = start_server(*layout, port, args.results)
        stack.callback(servers[layout].stop)
    if args.plain:
        engines["plain"] = start_engine("plain")

    def note(decoding: str, count: int | None, run: Run | None, row: Row) -> None:
        traffic = run and (run.kind or "prompts")
        labels = {"decoding": decoding, "API servers": count or "in-process", "traffic": traffic}
        record(args.results, labels | row)

    for engine in engines.values():
        in_process(engine, warm_up_run(prompts))
    deadline = time.monotonic() + START_SECONDS
    for layout, server in servers.items():
        try:
            seconds = max(deadline - time.monotonic(), 1)
            asyncio.run(asyncio.wait_for(server.wait_until_ready(), seconds))
            over_http(clients, server, warm_up_run(prompts))
        except Exception as error:
            note(*layout, None, {"error": server.give_up(error)})

    for run in plan(prompts):
        for decoding, engine in engines.items():
            note(decoding, None, run, alone := in_process(engine, run))
            counts = [count for each, count in servers if each == decoding]
            # One API server is plenty for a few streams.
            for count in counts if run.concurrency > STREAMS_PER_CLIENT else counts[:1]:
                if not (server := servers[decoding, count]).is_running:
                    continue
                try:
                    row = over_http(clients, server, run)
                    row["of in-process"] = row["tokens/s"] / alone["tokens/s"]
                except Exception as error:
                    row = {"error": server.give_up(error)}
                note(decoding, count, run, row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", type=Path)
    parser.add_argument("results", type=Path, help="JSON Lines, appended to; logs go beside it")
    parser.add_argument("--api-servers", type=int, nargs="+", default=[1, 2, 4])
    parser.add_argument("--plain", action="store_true", help="also without speculation")
    with contextlib.ExitStack() as cleanup:
        main(parser.parse_args(), cleanup)
