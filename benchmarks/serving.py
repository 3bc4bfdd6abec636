"""What serving adds to the engine on the Llama-3.1-8B shape: the start-up, and HTTP.

On a GPU, from the repository root: python benchmarks/serving.py
"""

import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.word_tokenizer import save_word_tokenizer

from outrider.cli.bench.offline import bench_locally
from outrider.cli.bench.report import table
from outrider.cli.bench.serving import bench_remotely
from outrider.configs.bench import BenchSettings
from outrider.configs.engine import resolve
from outrider.workers.model_loader import detect_hardware

SHAPE = Path("configs/shapes/llama-3.1-8b")
PORT = 30817
PROMPT_LENGTH, ANSWER_LENGTH = 128, 288


def add_tokenizer(folder: Path) -> list[str]:
    return save_word_tokenizer(shutil.copytree(SHAPE, folder))


@contextmanager
def server(*flags: str, **environment: str) -> Iterator[float]:
    """Gives the seconds that it took to be ready."""
    command = [sys.executable, "-m", "outrider.cli", "serve", "--port", str(PORT), *flags]
    start = time.perf_counter()
    with subprocess.Popen(
        command, env=os.environ | environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            for line in process.stderr:
                print(f"{time.perf_counter() - start:5.0f} s  {line}", end="")
                if "is ready" in line:
                    yield time.perf_counter() - start
                    return
            sys.exit("the server did not start")
        finally:
            process.terminate()


def cold_start(model: list[str], scratch: Path) -> None:
    caches = {"TRITON_CACHE_DIR": str(scratch / "kernels"), "XDG_CACHE_HOME": str(scratch)}
    flags = [f"--speculative-draft-model-path={SHAPE}-eagle3", "--max-total-tokens=8000"]
    with server(*model, *flags, **caches) as seconds:
        print(f"self-tuning, with no kernel and no step cost cached: ready in {seconds:.0f} s")


def http_cost(model: list[str], folder: Path, words: list[str]) -> None:
    flags = {"disable_radix_cache": True, "max_running_requests": 64, "max_total_tokens": 30_000}
    settings = BenchSettings(
        model_path=str(folder),
        load_format="dummy",
        concurrency=[1, 64],
        max_new_tokens=ANSWER_LENGTH,
        ignore_eos=True,
        **flags,
    )
    prompts = [" ".join(random.choices(words, k=PROMPT_LENGTH)) for _ in range(4)]
    rows = list(bench_locally(resolve(settings.for_engine(), detect_hardware()), prompts, settings))
    given = [f"--{k.replace('_', '-')}{'' if v is True else f'={v}'}" for k, v in flags.items()]
    with server(*model, *given):
        rows += bench_remotely(f"127.0.0.1:{PORT}", prompts, settings)
    print(table(rows))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "model")
        words = add_tokenizer(folder)
        model = [f"--model-path={folder}", "--load-format=dummy"]
        cold_start(model, Path(name))
        http_cost(model, folder, words)


if __name__ == "__main__":
    main()
