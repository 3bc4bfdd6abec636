"""Compiles kernels with no GPU, for sm_90 (H100) or gfx942 (MI300), and prints their resources.

    python -m tests.kernels.cross_compile TARGET
        every kernel, in its main variants
    python -m tests.kernels.cross_compile TARGET FOLDER [DTYPE] [fp8] [invariant]
        every variant that a model's steps launch

The interpreter accepts much that the compiler does not, and knows no limit on shared memory.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from outrider.configs.models.model_config import read_model_config
from outrider.kernels import dispatch, pdl
from outrider.kernels.attention.metadata import PageTable
from outrider.kernels.gemm import tiles
from outrider.workers.batch.forward_batch import ForwardBatch
from outrider.workers.distributed.groups import Groups
from outrider.workers.layers.load_context import LoadContext
from outrider.workers.models.decoder import Decoder
from outrider.workers.weights.random_weights import RandomWeights
from tests.kernels.main_variants import blank_metadata, i32, launch_main_variants, launch_penalties

TARGETS = {  # each with its shared memory
    "sm_90": (GPUTarget("cuda", 90, 32), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), 64 * 1024),
}
# Sequences, tokens in each, and whether they are trees.
STEPS = ((1, 1, True), (4, 8, True), (64, 1, True), (64, 8, True), (1, 8, False), (1, 4096, False))


def record_kernels(target, shared_bytes):
    """From now on every launch only compiles, and adds to the result."""
    compiled = {}

    def launcher(function, grid):
        def launch(*arguments, **options):
            kernel = function.run(*arguments, grid=grid, warmup=True, **options)
            compiled[kernel.hash] = kernel
            given = dict(zip(function.arg_names, arguments, strict=False)) | options
            for name, kind in kernel.src.signature.items():  # which only a real launch would find
                assert given.get(name, 0) is not None or kind == "constexpr", f"{name} is None"

        return launch

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.__getitem__ = launcher
    dispatch.Op.__call__ = lambda op, *arguments: op.kernel(*arguments)
    pdl._supports_pdl = lambda _: target.backend == "cuda"
    dispatch.shared_memory_bytes = tiles.shared_memory_bytes = lambda _: shared_bytes
    return compiled


def launch_model(folder, dtype="bfloat16", *options):
    config = read_model_config(Path(folder)).quantized("fp8" if "fp8" in options else None)
    windows = config.windows[
        : 6 if config.recurrent or config.gemma4 else 2
    ]  # enough for every kind of layer
    config, batch_invariant = replace(config, windows=windows), "invariant" in options
    weights = RandomWeights(torch.device("cpu"), getattr(torch, dtype))
    weights.device, weights.keeps_quantized = torch.device("meta"), True
    model = Decoder(LoadContext(config, weights, Groups(), 1, batch_invariant), 4096)

    for num_seqs, num_queries, is_tree in STEPS:
        num_tokens = num_seqs * num_queries
        batch = ForwardBatch.locate(num_tokens, blank_metadata(num_seqs, num_queries, is_tree))
        table, layouts = PageTable(i32(65, 256), 64), model.cache_layouts.items()
        caches = {kind: layout.pool(table, 256).view(batch) for kind, layout in layouts}
        hidden, _ = model(i32(num_tokens), caches)
    launch_penalties(model.lm_head.logits(hidden[:8]), config.vocab_size)


def resources(kernel):
    """Registers and bytes of stack, where spills go, for each thread."""
    if assembly := kernel.asm.get("amdgcn"):
        return (
            int(re.search(rf"{name}: (\d+)", assembly)[1]) for name in ("NumVgprs", "ScratchSize")
        )
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def missed_functions(compiled):
    """The `@triton.jit` functions under kernels/, helpers included, that were never compiled."""
    sources = "".join(path.read_text() for path in Path(pdl.__file__).parent.rglob("*.py"))
    names = re.findall(r"^@triton\.jit.*?^def (\w+)", sources, re.MULTILINE | re.DOTALL)
    assert len(names) == len(set(names)) == sources.count("@triton.jit")
    # The first IR is not inlined yet, and has each helper as module.name__argument_types.
    ir = "".join(kernel.asm["source"] for kernel in compiled.values())
    launched = {kernel.name for kernel in compiled.values()}
    return [name for name in names if name not in launched and f".{name}__" not in ir]


def main(name, *model):
    target, max_shared_bytes = TARGETS[name]
    compiled = record_kernels(target, max_shared_bytes)
    if model:
        launch_model(*model)
    else:
        launch_main_variants()
    if not model and name == "sm_90":  # some kernels are only for its large shared memory
        assert not (missed := missed_functions(compiled)), f"add to main_variants.py: {missed}"
    for kernel in compiled.values():
        shared, (registers, stack) = kernel.metadata.shared, resources(kernel)
        print(
            f"{kernel.name}: {shared} bytes shared, {registers} registers, {stack} bytes of stack"
        )
    assert all(kernel.metadata.shared <= max_shared_bytes for kernel in compiled.values())


if __name__ == "__main__":
    main(*sys.argv[1:])
