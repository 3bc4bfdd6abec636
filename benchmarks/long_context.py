"""Long contexts on the Llama-3.1-8B shape, each beside a limit measured in the same run.

On a GPU, from the repository root: python benchmarks/long_context.py [KV_CACHE_DTYPE]
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from triton.testing import do_bench_cudagraph

from outrider.cluster.core.inproc_client import InprocClient
from outrider.cluster.frontend.output_processor import RequestState
from outrider.configs.engine import resolve
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.settings import Settings
from outrider.kernels.attention.metadata import AttentionMetadata, PageTable
from outrider.kernels.attention.options import AttentionOptions
from outrider.kernels.attention.paged import paged_attention
from outrider.workers.model_loader import detect_hardware
from outrider.workers.profiling.roofline import read_bandwidth

SHAPE = "configs/shapes/llama-3.1-8b"
TREE_SIZE = 8
NUM_STEPS = 32


def seconds(work: Callable[[], object]) -> float:
    return do_bench_cudagraph(work, return_mode="median") / 1000


def random(*size: int) -> torch.Tensor:
    return torch.randn(size, dtype=torch.bfloat16, device="cuda")


def tree_attention(length: int, bandwidth: float) -> None:
    def int32(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device="cuda")

    num_pages = length // 16 + 1
    table = PageTable(torch.randperm(num_pages, dtype=torch.int32, device="cuda")[None], 16)
    chain = (2 << torch.arange(TREE_SIZE, device="cuda")) - 1
    tree = AttentionMetadata(table, int32(0), int32(0, TREE_SIZE), int32(length), TREE_SIZE, chain)
    # Several layers, so that none is still in the L2 cache when its turn comes again.
    layers, queries = random(8, 2, 16 * num_pages, 8, 128), random(TREE_SIZE, 32, 128)
    options, out = AttentionOptions(128**-0.5), torch.empty_like(queries)
    each = seconds(lambda: [paged_attention(queries, kv, tree, options, out) for kv in layers])
    each /= len(layers)
    share = layers[0].nbytes / each / bandwidth
    print(f"tree attention over {length} keys: {each * 1e6:.1f} us, {share:.0%} of the bandwidth")


def start(
    client: InprocClient, length: int, num_new: int, prefix: Sequence[int] = ()
) -> RequestState:
    prompt = [*prefix, *torch.randint(256, (length,)).tolist()]
    completion = client.input_processor.process(
        prompt, SamplingParams(max_new_tokens=num_new, temperature=0, ignore_eos=True)
    )
    client.add_request(completion)
    return completion


def prefill(client: InprocClient, length: int) -> None:
    a, b = random(8192, 8192), random(8192, 8192)
    peak = 2 * 8192**3 / seconds(lambda: a @ b)
    timings = []
    for _ in range(5):
        start(client, length, 1)
        before = time.perf_counter()
        client.step()
        timings.append(time.perf_counter() - before)
    model, elapsed = client.config.model, statistics.median(timings)
    queries, keys = model.num_heads * model.head_dim, model.num_kv_heads * model.head_dim
    weights = model.hidden_size * (2 * queries + 2 * keys + 3 * model.intermediate_size)
    rate = model.num_layers * length * (2 * weights + 2 * length * queries) / elapsed
    print(
        f"prefill of {length}: {elapsed * 1e3:.0f} ms, "
        f"{rate / peak:.0%} of {peak / 1e12:.0f} TFLOP/s"
    )


def stream_beside_prefill(client: InprocClient, length: int) -> None:
    stream = start(client, 128, 4096)
    while len(stream.tokens) < 16:
        client.step()
    long, arrivals = start(client, length, 1), [time.perf_counter()]
    while not long.finish_reason:
        if stream in client.step():
            arrivals.append(time.perf_counter())
    wait = max(after - before for before, after in pairwise(arrivals))
    total = arrivals[-1] - arrivals[0]
    print(f"prefill of {length}: {total:.2f} s, while a stream waits {wait * 1e3:.0f} ms at most")


def decode(client: InprocClient, num_rows: int, num_shared: int, num_own: int) -> None:
    prefix = torch.randint(256, (num_shared,)).tolist()
    states = [start(client, num_own, 1024, prefix) for _ in range(num_rows)]
    while not all(len(state.tokens) > 4 for state in states):
        client.step()
    before = time.perf_counter()
    for _ in range(NUM_STEPS):
        client.step()
    step = (time.perf_counter() - before) / NUM_STEPS
    assert client.core.coordinator.counts().num_running == num_rows
    print(f"{num_rows} x ({num_shared} shared + {num_own} own tokens): {step * 1e3:.2f} ms a step")
    for state in states:
        client.core.abort_request(state.request.id)
    while not client.core.is_idle:
        client.step()


def main(kv_cache_dtype: str = "auto") -> None:
    bandwidth = read_bandwidth("cuda")
    print(f"{torch.cuda.get_device_name()}, reading {bandwidth / 1e9:.0f} GB/s")
    for length in (8192, 32768):
        tree_attention(length, bandwidth)
    flags = {"model_path": SHAPE, "load_format": "dummy", "kv_cache_dtype": kv_cache_dtype}
    limits = {"max_running_requests": 64, "max_total_tokens": 150_000}
    client = InprocClient(resolve(Settings.parse(flags | limits), detect_hardware()))
    for load in ((8, 0, 128), (64, 0, 128), (16, 0, 8192), (64, 16_000, 256)):
        decode(client, *load)
    prefill(client, 4096)
    stream_beside_prefill(client, 32768)


if __name__ == "__main__":
    main(*sys.argv[1:])
