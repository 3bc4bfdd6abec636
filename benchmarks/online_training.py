"""What online training gains and costs on German traffic, which the bundled head is poor at.

From the repository root: python benchmarks/online_training.py COMMAND [--ENGINE-FLAG VALUE ...]

    learn OUT.json           the accept length on unseen prompts, as busy traffic goes on
    plot OUT.png A.json ...  those runs in one figure
    cost                     the tokens/s of that traffic, with training and without
    speed FOLDER             one stream's tokens/s with a saved head, against plain decoding
    same                     whether float32 tokens are the same before, during and after training
"""

import argparse
import json
import math
import random
import sys
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count, islice, product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from acceptance import accept_length
from matplotlib.figure import Figure

from outrider import Engine
from outrider.cli.bench.report import table
from outrider.cluster.frontend.generate_args import GenerateArgs
from outrider.cluster.scheduler.speculation import online_training as planning
from outrider.cluster.scheduler.speculation.recorder import Recorder
from outrider.configs.checkpoint import hub
from outrider.configs.settings import DEFAULT_MODEL

Chat = list[dict[str, str]]
Flags = dict[str, Any]

CHATS = tomllib.loads(Path("benchmarks/german_chats.toml").read_text("utf-8"))
CONTINUED: Flags = {"add_generation_prompt": False, "continue_final_message": True}
# A fixed tree with no n-gram branch, so that only the head changes the accept length.
FLAGS: Flags = {
    "model_path": DEFAULT_MODEL,
    "max_total_tokens": 32_768,
    "speculative_num_steps": 5,
    "speculative_eagle_topk": 4,
    "speculative_num_draft_tokens": 16,
    "speculative_ngram_merge": "off",
}
FIRST_TRAFFIC_SEED = 10**6  # the unseen prompts get the seeds below it
WARMUP_STEPS = 3  # of training, before its cost is timed
WANTED_SWAPS, MAX_ROUNDS = 2, 40  # of the check that tokens stay the same


def chats(name: str) -> list[Chat]:
    """Every combination of a set's parts, shuffled."""
    parts = CHATS[name]
    combinations = [*product(parts["topics"].split(), parts["requests"], parts["openings"])]
    random.Random(0).shuffle(combinations)
    return [
        [
            {"role": "user", "content": request.format(topic)},
            {"role": "assistant", "content": opening.format(topic)},
        ]
        for topic, request, opening in combinations
    ]


def seeded(options: argparse.Namespace, seed: int) -> Flags:
    """With one seed for all, answers would share their noise, and a head could learn that."""
    length = options.max_new_tokens
    return {"temperature": options.temperature, "max_new_tokens": length, "sampling_seed": seed}


def traffic_requests(options: argparse.Namespace) -> Iterator[tuple[Chat, Flags]]:
    own = chats("traffic")
    return ((own[n % len(own)], seeded(options, FIRST_TRAFFIC_SEED + n)) for n in count())


def unseen_requests(options: argparse.Namespace) -> list[tuple[Chat, Flags]]:
    return [(chat, seeded(options, n)) for n, chat in enumerate(chats("unseen")[: options.prompts])]


def answer(engine: Engine, requests: list[tuple[Chat, Flags]]) -> list[dict]:
    return engine.chat([chat for chat, _ in requests], [own for _, own in requests], **CONTINUED)


class Traffic:
    """Streams that each send their next request when the last one ends."""

    def __init__(self, engine: Engine, options: argparse.Namespace) -> None:
        self._client, self._requests = engine._client, traffic_requests(options)
        self._num_streams, self._lengths = options.streams, dict[str, int]()
        self.num_tokens, self.num_requests, self.seconds = 0, 0, 0.0

    def run(self, seconds: float, can_end: Callable[[], bool] = lambda: True) -> float:
        """Returns the tokens/s. The open requests go on in the next call."""
        start, before = time.monotonic(), self.num_tokens
        while (elapsed := time.monotonic() - start) < seconds or not can_end():
            while len(self._lengths) < self._num_streams:
                self._send()
            for state in self._client.step():
                self.num_tokens += len(state.tokens) - self._lengths.pop(state.request.id)
                if state.finish_reason:
                    self.num_requests += 1
                else:
                    self._lengths[state.request.id] = len(state.tokens)
        self.seconds += elapsed
        return (self.num_tokens - before) / elapsed

    def abort(self) -> None:
        self._client.settle()
        self._lengths.clear()

    def _send(self) -> None:
        chat, params = next(self._requests)
        arguments = GenerateArgs.parse([chat], False, params, {})
        (state,) = arguments.preprocess(self._client.input_processor, CONTINUED)
        self._client.add_request(state)
        self._lengths[state.request.id] = 0


def learner(options: argparse.Namespace, flags: Flags) -> Engine:
    own = {"speculative_online_training": True, "max_running_requests": options.streams}
    flags = FLAGS | own | flags
    if options.new:  # by its folder, the default model does not get the bundled head
        origin = hub.Origin(flags["model_path"])
        flags["model_path"] = str(hub.fetch(origin, ["*.json", "*.safetensors"], None))
    return Engine(**flags)


@contextmanager
def without_training(engine: Engine) -> Iterator[None]:
    """Inside, no new request is recorded, no training step runs, and no time is earned for one."""
    core = engine._client.core
    with patch.object(core, "training", None), patch.object(Recorder, "start", skip):
        yield
    core.training.start_serving()


def skip(*_: object) -> None:
    pass


def standard_error(results: list[dict]) -> float:
    """Of the accept length, as a ratio of two sums over prompts."""
    steps = np.array([result["meta_info"]["spec_verify_ct"] for result in results])
    tokens = np.array([len(result["output_ids"]) for result in results])
    return float(np.linalg.norm(tokens - accept_length(results) * steps) / steps.sum())


def learn(options: argparse.Namespace, flags: Flags) -> None:
    with learner(options, flags) as engine:
        traffic, unseen, points = Traffic(engine, options), unseen_requests(options), []
        for number in range(options.points + 1):
            if number:
                traffic.run(options.seconds * number / options.points - traffic.seconds)
            with without_training(engine):
                traffic.abort()
                results = answer(engine, unseen)
            stats = engine.train_draft(seconds=0)
            points.append(
                {"seconds": traffic.seconds, "requests": traffic.num_requests}
                | {"tokens": traffic.num_tokens, "training steps": stats["steps"]}
                | {"swaps": stats["swaps"], "held-out chains": stats["accept_length"]}
                | {"accept length": accept_length(results), "error": standard_error(results)}
            )
            # After each point, so that a run that is cut short keeps them.
            run = {"command": sys.argv[1:], "points": points}
            options.output.write_text(json.dumps(run, indent=1))
            print(json.dumps(points[-1]), file=sys.stderr, flush=True)
    print(table(points))
    print(f"Gain: {points[-1]['accept length'] / points[0]['accept length'] - 1:+.1%}")


def plot(options: argparse.Namespace, _: Flags) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for path in options.runs:
        points = json.loads(path.read_text())["points"]
        columns = ([p[name] for p in points] for name in ("seconds", "accept length", "error"))
        axes.errorbar(*columns, marker="o", capsize=3, label=path.stem.replace("_", " "))
    axes.set(xlabel="seconds of traffic", ylabel="tokens a step on unseen prompts", ylim=(1, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(options.output, dpi=120)


def cost(options: argparse.Namespace, flags: Flags) -> None:
    """Engines with the flag and without take turns. The first never swaps, so they draft alike."""
    shared = {name: x for name, x in flags.items() if "online_training" not in name}
    with (
        learner(options, flags) as engine,
        learner(options, shared | {"speculative_online_training": False}) as baseline,
        patch.object(planning, "_MIN_GAIN", math.inf),
    ):
        traffic, training, rows = Traffic(engine, options), engine._client.core.training, []
        untrained = Traffic(baseline, options)
        untrained.run(options.seconds)
        while training.planner.stats.num_steps < WARMUP_STEPS:
            traffic.run(options.seconds, lambda: training.has_work)
            traffic.abort()
            engine.train_draft(options.seconds / 4)

        def has_repaid() -> bool:
            """A turn starts and ends just before a training step, so it has whole periods."""
            return training.is_due

        traffic.run(options.seconds / 4, has_repaid)
        for _ in range(options.turns):
            began, steps = traffic.seconds, training.planner.stats.num_steps
            rate = traffic.run(options.seconds, has_repaid)
            seconds, steps = traffic.seconds - began, training.planner.stats.num_steps - steps
            row = {"tokens/s, training": rate, "tokens/s, not": untrained.run(seconds)}
            training.start_serving()  # the other engine's turn earns no time
            rows.append({"seconds": seconds, "training steps": steps} | row)
    print(table(rows))
    on, off = (sum(row[name] * row["seconds"] for row in rows) for name in [*rows[0]][2:])
    print(f"Training costs {1 - on / off:.1%} of the tokens/s")


def speed(options: argparse.Namespace, flags: Flags) -> None:
    tree = FLAGS | {"max_running_requests": 1} | flags
    plain = {name: x for name, x in tree.items() if not name.startswith("speculative")}
    head = tree | {"speculative_draft_model_path": str(options.folder)}
    cases = {
        "plain": plain | {"speculative_algorithm": "NONE"},
        "head": head,
        "head and n-gram": head | {"speculative_ngram_merge": "on"},
        "n-gram": plain | {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 16},
    }
    rows, plain_rates = [], dict[float, float]()
    for name, own in cases.items():
        with Engine(**own) as engine:
            answer(engine, [*islice(traffic_requests(options), 2)])
            for temperature in (options.temperature, 0.0):
                changed = {"temperature": temperature}
                requests = [(chat, params | changed) for chat, params in unseen_requests(options)]
                engine.flush_cache()
                start = time.monotonic()
                results = answer(engine, requests)
                rate = sum(len(r["output_ids"]) for r in results) / (time.monotonic() - start)
                rows.append(
                    {"drafter": name, "temperature": temperature, "tokens/s": rate}
                    | {"times plain": rate / plain_rates.setdefault(temperature, rate)}
                    | {"accept length": None if name == "plain" else accept_length(results)}
                )
                print(json.dumps(rows[-1]), file=sys.stderr, flush=True)
    print(table(rows))


def same(options: argparse.Namespace, flags: Flags) -> None:
    """The same requests go in every round, among others, while the drafter trains and swaps."""
    own = {"dtype": "float32", "speculative_online_training_share": 0.5}
    with learner(options, own | flags) as engine:
        traffic, planner, rows = traffic_requests(options), engine._client.core.training.planner, []
        probes = [*islice(traffic, options.prompts)]
        with without_training(engine):
            expected = [result["output_ids"] for result in answer(engine, probes)]

        def check(when: str, others: list[tuple[Chat, Flags]]) -> None:
            pairs = zip(answer(engine, others + probes)[len(others) :], expected, strict=True)
            stats = planner.stats.as_json()
            rows.append(
                {"when": when, "training steps": stats["steps"], "swaps": stats["swaps"]}
                | {"same answers": sum(result["output_ids"] == ids for result, ids in pairs)}
            )

        for _ in range(MAX_ROUNDS):
            check("during", [*islice(traffic, 2 * options.streams)])
            if rows[-1]["swaps"] >= WANTED_SWAPS:
                break
        with without_training(engine):
            check("after", [])
    print(f"Of {len(probes)} answers, against those before training:\n{table(rows)}")
    if not rows[-1]["swaps"] or any(row["same answers"] < len(probes) for row in rows):
        sys.exit("An answer changed, or no drafter was swapped in")


def parse_command() -> tuple[argparse.Namespace, Flags]:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    commands = parser.add_subparsers(required=True)

    def add(run: Callable[..., None], **defaults: float) -> argparse.ArgumentParser:
        own = commands.add_parser(run.__name__, allow_abbrev=False)
        own.set_defaults(run=run, new=False)
        for name, value in defaults.items():
            flag = f"--{name.replace('_', '-')}"
            own.add_argument(flag, type=type(value), default=value, help="default: %(default)s")
        if run in (learn, same):
            own.add_argument("--new", action="store_true", help="start from no head")
        return own

    sampling = {"temperature": 0.7, "max_new_tokens": 128}
    learning = add(learn, **sampling, streams=64, seconds=600.0, points=10, prompts=256)
    learning.add_argument("output", type=Path)
    plotting = add(plot)
    plotting.add_argument("output", type=Path)
    plotting.add_argument("runs", type=Path, nargs="+")
    add(cost, **sampling, streams=64, seconds=1.0, turns=5)
    add(speed, **sampling, prompts=16).add_argument("folder", type=Path)
    add(same, **sampling, streams=64, prompts=32)

    options, words = parser.parse_known_args()
    names, values = words[::2], words[1::2]
    if len(names) != len(values) or not all(name.startswith("--") for name in names):
        parser.error("engine flags come last, and each needs a value")
    return options, {n[2:].replace("-", "_"): x for n, x in zip(names, values, strict=True)}


if __name__ == "__main__":
    options, flags = parse_command()
    options.run(options, flags)
