"""What sleep mode frees, and how long sleeping, waking and an update from tensors take.

On a GPU of its own, from the repository root: python benchmarks/sleep.py [SHAPE]
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from outrider import Engine

FLAGS = {"load_format": "dummy", "enable_sleep_mode": True, "max_running_requests": 8}


def gibibytes_in_use() -> float:
    free, total = torch.cuda.mem_get_info() if torch.cuda.is_available() else (0, 0)
    return (total - free) / 2**30


def seconds(work: Callable[..., object], *arguments: Any) -> float:
    wait = torch.get_device_module().synchronize
    wait()
    start = time.perf_counter()
    work(*arguments)
    wait()
    return time.perf_counter() - start


def main(shape: str = "configs/shapes/llama-3.1-8b") -> None:
    engine = Engine(model_path=shape, **FLAGS)

    def answer() -> list[int]:
        params = {"temperature": 0, "max_new_tokens": 16}
        return engine.generate(None, params, list(range(100, 200)))["output_ids"]

    first, awake = answer(), gibibytes_in_use()
    print(f"releasing: {seconds(engine.release_memory_occupation):.2f} s")
    print(f"in use: {awake:.1f} GiB, and asleep {gibibytes_in_use():.2f}")
    print(f"resuming the weights: {seconds(engine.resume_memory_occupation, ['weights']):.2f} s")
    print(f"resuming the rest: {seconds(engine.resume_memory_occupation):.2f} s")
    print(f"the same answer: {answer() == first}")

    engine.release_memory_occupation(["kv_cache"])  # to make room for the new weights
    worker = engine._client.executor.worker
    new = {
        name: torch.randn(size, device=worker.device, dtype=torch.bfloat16).mul_(0.02)
        for name, size in worker.weights._target.shapes.items()
    }
    print(f"an update from tensors: {seconds(engine.update_weights_from_tensor, new):.2f} s")
    del new
    engine.resume_memory_occupation()
    print(f"another answer: {answer() != first}")


if __name__ == "__main__":
    main(*sys.argv[1:])
