"""Self-tuning beside each fixed shape, plain decoding and a useless draft, on the default model.

On a GPU, from the repository root: python benchmarks/self_tuning.py mt.jsonl
"""

import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from outrider.cli.bench.offline import answer, encode_all
from outrider.cli.bench.prompts import read_prompts
from outrider.cli.bench.report import table
from outrider.cli.bench.runs import repeated
from outrider.cli.bench.timing import summarize
from outrider.cluster.core.inproc_client import InprocClient
from outrider.cluster.scheduler.speculation.tuner import TreeShapeTuner
from outrider.configs.bench import BenchSettings
from outrider.configs.engine import resolve
from outrider.configs.speculative.resolve import BUNDLED_HEAD
from outrider.configs.speculative.tree_shape import TreeShapeSet
from outrider.workers.model_loader import detect_hardware

SETTINGS = BenchSettings(disable_radix_cache=True, max_total_tokens=120_000)
STREAMS = (1, 8, 64, 256)
REPEATS = 3


def start(**flags: str) -> InprocClient:
    return InprocClient(resolve(SETTINGS.for_engine().model_copy(update=flags), detect_hardware()))


def start_with_useless_draft() -> InprocClient:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(BUNDLED_HEAD / "config.json", folder)
        tensors = load_file(BUNDLED_HEAD / "model.safetensors")
        head = tensors["lm_head.weight"]
        shuffled = {"lm_head.weight": head[torch.randperm(len(head))]}
        save_file(tensors | shuffled, Path(folder, "model.safetensors"))
        return start(speculative_draft_model_path=folder, speculative_ngram_merge="off")


def main(path: Path) -> None:
    tuned = start()
    cases = {
        "self-tuning": (tuned, None),
        "no speculation": (start(speculative_algorithm="NONE"), None),
        "self-tuning, useless draft": (start_with_useless_draft(), None),
    } | {str(shape): (tuned, shape) for shape in list(tuned.config.tree_shapes.max_rows)[2:]}
    prompts = encode_all(tuned.input_processor, read_prompts(path))

    rows = {name: {"streams": name} | dict.fromkeys(map(str, STREAMS)) for name in cases}
    for streams in STREAMS:
        speeds = defaultdict(list)
        for name, (client, shape) in list(cases.items()) * REPEATS:
            if shape and client.config.tree_shapes.max_rows[shape] < streams:
                continue
            client.reset()
            if shape:
                client.core.coordinator.tuner = TreeShapeTuner(TreeShapeSet({shape: streams}), [])
            # With several streams, few prompts would make the last answer's length count too much.
            work = repeated(prompts, streams) if streams > 1 else prompts[::4]
            timings = answer(client, work, streams, SETTINGS)
            speeds[name].append(summarize(streams, timings)["tokens/s"])
            rows[name][str(streams)] = statistics.median(speeds[name])
    print(table(list(rows.values())))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
