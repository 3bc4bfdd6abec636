"""The time from one long prompt to its first token, with random weights.

From the repository root: python benchmarks/prefill.py configs/shapes/llama-3.1-8b 30000 [fp8]
"""

import random
import sys
import time

from outrider.cluster.core.inproc_client import InprocClient
from outrider.configs.engine import resolve
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.settings import Settings
from outrider.workers.model_loader import detect_hardware


def seconds_to_prefill(client: InprocClient, length: int) -> float:
    client.reset()
    prompt = random.choices(range(client.config.model.vocab_size), k=length)
    state = client.input_processor.process(prompt, SamplingParams(max_new_tokens=1, temperature=0))
    start = time.perf_counter()
    client.add_request(state)
    while not client.core.is_idle:
        client.step()
    return time.perf_counter() - start


def main(shape: str, length: int, quantization: str | None = None) -> None:
    flags = {"model_path": shape, "load_format": "dummy", "quantization": quantization}
    flags |= {"speculative_algorithm": "NONE"}
    # A long prompt runs in no CUDA graph, so capturing them would only slow the start.
    limits = {"max_running_requests": 2, "max_total_tokens": 2 * length, "disable_cuda_graph": True}
    client = InprocClient(resolve(Settings.parse(flags | limits), detect_hardware()))
    *_, seconds = (seconds_to_prefill(client, length) for _ in range(3))  # two to warm up
    print(f"{length} tokens: {seconds * 1000:.0f} ms")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), *sys.argv[3:])
