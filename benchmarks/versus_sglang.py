"""Outrider beside SGLang on one GPU: the same flags, client and traffic, at temperature 1.

From the repository root, where PYTHON is a command that can import SGLang:

    python benchmarks/versus_sglang.py checkpoints FOLDER
    python benchmarks/versus_sglang.py run results.jsonl --peer PYTHON --checkpoints FOLDER
    python benchmarks/versus_sglang.py chart results.jsonl versus.png

Servers start together, as many as fit the GPU, and none is timed until all are warm.
"""

import argparse
import asyncio
import random
import shlex
import signal
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from harness import versus_cases, versus_report
from harness.random_checkpoint import INDEX, save_random_checkpoint
from harness.results import read_results, record
from harness.server_process import OUTRIDER, ServerProcess
from harness.versus_cases import CASES, save_model

from outrider.cli.bench.runs import Run, random_run
from outrider.cli.bench.serving import TOKEN_IDS, connect, measure, server_info
from outrider.cli.bench.timing import Row
from outrider.configs.bench import BenchSettings
from outrider.configs.workload import KINDS, Workload

FIRST_PORT = 30820
SETTINGS = BenchSettings(temperature=1.0, ignore_eos=True)
WARM_UPS = ((32, 512), (1, 1024), (1, 8192))  # streams, and their prompts' tokens
FEW_TOKENS = 16


@dataclass
class Contestant:
    engine: str
    case: str
    server: ServerProcess
    labels: Row  # of each of its results


def fresh_run(num_streams: int, prompt_length: int, num_new: int) -> Run:
    prompts = [random.choices(TOKEN_IDS, k=prompt_length) for _ in range(num_streams)]
    return Run(num_streams, prompts, SETTINGS.model_copy(update={"max_new_tokens": num_new}), "")


async def time_step(url: str, num_streams: int) -> Row:
    """A decode step after `chat`'s prompts. Prefill cancels out between a long and a short run."""
    sizes, seconds = KINDS["chat"], []
    for num_new in (FEW_TOKENS, FEW_TOKENS, FEW_TOKENS + sizes.num_new_tokens):  # one warms up
        row = await measure(url, fresh_run(num_streams, sizes.num_own_tokens, num_new))
        seconds.append(num_streams / row["requests/s"])
    step = (seconds[2] - seconds[1]) / sizes.num_new_tokens
    return {"tokens/s": num_streams / step, "between tokens, ms": 1000 * step}


async def time_workload(contestant: Contestant, name: str) -> Row:
    url = contestant.server.url
    if name.startswith("step-"):
        return await time_step(url, int(name.removeprefix("step-")))
    row = await measure(url, random_run(Workload.parse(name), SETTINGS, TOKEN_IDS))
    row["workload"] = name  # with its streams
    if not CASES[contestant.case].speculates:
        return row | {"tokens a step": None}
    async with connect(url) as session:
        for state in (await server_info(session)).get("internal_states", ()):  # SGLang's
            row["tokens a step, since its start"] = state.get("avg_spec_accept_length")
    return row


async def warm_up(contestant: Contestant) -> Row:
    server, case = contestant.server, CASES[contestant.case]
    seconds = await server.wait_until_ready()
    for num_streams, length in WARM_UPS:
        run = fresh_run(min(num_streams, case.max_requests), length, FEW_TOKENS)
        await measure(server.url, run)
    async with connect(server.url) as session:
        info = await server_info(session)
    # Beside another server, a pool may come out smaller than was asked for.
    num_tokens = info.get("max_total_num_tokens") or info.get("max_total_tokens")
    return {"ready in, s": seconds, "KV tokens": num_tokens}


async def attempt(contestant: Contestant, workload: str | None, args: argparse.Namespace) -> None:
    """Records a workload's result, or the start-up's. A failure ends only this server."""
    labels = {"case": contestant.case, "workload": workload, "engine": contestant.engine}
    try:
        async with asyncio.timeout(args.timeout if workload else args.start_timeout):
            row = await (time_workload(contestant, workload) if workload else warm_up(contestant))
    except Exception as error:
        row = {"error": contestant.server.give_up(error)}
    record(args.results, labels | row | contestant.labels)


async def compare(contestants: Sequence[Contestant], args: argparse.Namespace) -> None:
    await asyncio.gather(*(attempt(each, None, args) for each in contestants))
    for case in dict.fromkeys(each.case for each in contestants):
        for workload in workloads_of(case, args):
            for each in contestants:
                if each.case == case and each.server.is_running:
                    await attempt(each, workload, args)


def workloads_of(case: str, args: argparse.Namespace) -> list[str]:
    return [
        name for name in CASES[case].workloads if args.workloads is None or name in args.workloads
    ]


def start(engine: str, name: str, port: int, scratch: Path, args: argparse.Namespace) -> Contestant:
    case, labels = CASES[name], {"layers": args.num_layers}
    flags = versus_cases.shared_flags(case, args.depth)
    if case.has_experts and args.checkpoints:
        folder, labels["weights"] = args.checkpoints.absolute() / name, "shared"
    else:
        folder = scratch / name
        flags.append("--load-format=dummy")
    if case.speculates:
        labels["depth"] = args.depth
    flags.append(f"--model-path={folder}")
    if engine == "Outrider":
        command, environment = [*OUTRIDER, *flags, *versus_cases.outrider_flags(case)], {}
    else:
        command = [*shlex.split(args.peer), "-m", "sglang.launch_server", *flags]
        command += versus_cases.sglang_flags(case)
        environment = versus_cases.sglang_environment(case, folder)
    log = args.results.absolute().with_suffix(f".{name}.{engine.lower()}.log")
    return Contestant(engine, name, ServerProcess(command, port, log, environment), labels)


def waves(cases: Sequence[str], num_engines: int, gib: float) -> Iterator[list[str]]:
    """Groups the cases, in order, so that each group's servers fit the GPU together."""
    wave: list[str] = []
    for name in cases:
        if wave and num_engines * sum(CASES[each].gib for each in (*wave, name)) > gib:
            yield wave
            wave = []
        wave.append(name)
    yield wave


def run_cases(args: argparse.Namespace) -> None:
    engines, ports = versus_report.ENGINES[: 2 if args.peer else 1], count(FIRST_PORT)
    args.results.touch()  # so that a bad path fails before any start
    for name in args.cases:
        is_needed = CASES[name].has_experts and args.checkpoints
        if is_needed and not (args.checkpoints / name / INDEX).exists():
            raise SystemExit(f"{args.checkpoints} has no {name}: write it with `checkpoints`")
    cases = [name for name in args.cases if not args.workloads or workloads_of(name, args)]
    for wave in waves(cases, len(engines), args.gpu_gib):
        with ExitStack() as stack:
            scratch, contestants = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
            for name in wave:
                save_model(CASES[name], scratch / name, args.num_layers)
                for engine in engines:
                    contestants.append(start(engine, name, next(ports), scratch, args))
                    stack.callback(contestants[-1].server.stop)
            asyncio.run(compare(contestants, args))
    print(versus_report.summary(versus_report.pair_up(read_results(args.results))))


def write_checkpoints(args: argparse.Namespace) -> None:
    for name in args.cases:
        save_model(CASES[name], args.folder / name, num_layers=None)
        save_random_checkpoint(args.folder / name)
        print(f"wrote {args.folder / name}", flush=True)


def draw_chart(args: argparse.Namespace) -> None:
    results = [row for row in read_results(args.results) if row["case"] in args.cases]
    pairs = versus_report.pair_up(results)
    print(versus_report.summary(pairs))
    if not versus_report.ratios(pairs):
        raise SystemExit(f"{args.results} has no workload that both engines ran")
    versus_report.draw(pairs, args.picture)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)

    def add(name: str, command: Callable, cases: list[str], about: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=about)
        own.set_defaults(command=command)
        own.add_argument("--cases", nargs="+", choices=cases, default=cases)
        return own

    with_experts = [name for name, case in CASES.items() if case.has_experts]
    own = add("checkpoints", write_checkpoints, with_experts, "write random weights: 40 GB")
    own.add_argument("folder", type=Path)

    own = add("run", run_cases, list(CASES), "measure")
    own.add_argument("results", type=Path, help="JSON Lines, appended to; logs go beside it")
    own.add_argument("--peer", help="a Python command that has SGLang; without it, only Outrider")
    names = sorted({name for case in CASES.values() for name in case.workloads})
    own.add_argument("--workloads", nargs="*", choices=names, help="only these; none only starts")
    own.add_argument("--checkpoints", type=Path, help="models with experts load these weights")
    # At a set accept length, more nodes only cost. So the shortest chain that reaches it is best.
    own.add_argument("--depth", type=int, default=2, help="of the chain of draft tokens")
    own.add_argument("--num-layers", type=int, help="cut dummy models, to fill the compile caches")
    own.add_argument("--gpu-gib", type=float, default=79, help="what servers may take together")
    own.add_argument("--start-timeout", type=float, default=240, help="seconds")
    own.add_argument("--timeout", type=float, default=40, help="seconds for a workload")

    own = add("chart", draw_chart, list(CASES), "print the table, and draw the ratios")
    own.add_argument("results", type=Path)
    own.add_argument("picture", type=Path)
    return parser.parse_args()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped
    arguments = parse_arguments()
    arguments.command(arguments)
