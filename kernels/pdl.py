"""Programmatic dependent launch (PDL): from Hopper on, a kernel starts before the previous ends.

A decode step is hundreds of kernels of a few microseconds each, so the gaps between them count.
A kernel launched with PDL must call `pdl_wait` before it touches anything but weights, or what the
previous kernel had itself waited for before it called `pdl_trigger`.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from outrider.kernels.dispatch import is_nvidia


@cache
def _supports_pdl(device: torch.device) -> bool:
    return is_nvidia(device) and torch.cuda.get_device_capability(device)[0] >= 9


def pdl_options(x: Tensor) -> dict[str, bool]:
    """Launch options for a kernel on x's device that takes USE_PDL."""
    # AMD's backend refuses `launch_pdl`, even if it is false.
    return {"USE_PDL": True, "launch_pdl": True} if _supports_pdl(x.device) else {"USE_PDL": False}


@triton.jit
def pdl_trigger(USE_PDL: tl.constexpr) -> None:
    """cudaTriggerProgrammaticLaunchCompletion: lets the next kernel start."""
    if USE_PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(USE_PDL: tl.constexpr) -> None:
    """cudaGridDependencySynchronize: blocks until the previous kernel has ended."""
    if USE_PDL:
        gdc_wait()


@triton.jit
def pdl_leave(USE_PDL: tl.constexpr) -> None:
    """Ends a program that has no work. The next kernel waits for this one alone, so one stays."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        pdl_wait(USE_PDL)


@triton.jit
def pdl_prefetch(pointers: tl.tensor, USE_PDL: tl.constexpr) -> None:
    """Starts reading each pointer's 128 bytes into the L2 cache. It is safe before `pdl_wait`."""
    if USE_PDL:
        PTX: tl.constexpr = "prefetch.global.L2 [$1]; mov.u32 $0, 0;"
        tl.inline_asm_elementwise(PTX, "=r,l", [pointers.to(tl.int64)], tl.int32, False, 1)


@triton.jit
def pdl_prefetch_bytes(pointers: tl.tensor, num_bytes: tl.tensor) -> None:
    """The same for longer ranges, only where PDL runs. Addresses and sizes are multiples of 16."""
    PTX: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
    tl.inline_asm_elementwise(PTX, "=r,l,r", [pointers.to(tl.int64), num_bytes], tl.int32, False, 1)


@triton.jit
def pdl_trigger_and_wait(USE_PDL: tl.constexpr) -> None:
    """Opens a kernel that has nothing to do before its inputs are ready."""
    pdl_trigger(USE_PDL)
    pdl_wait(USE_PDL)
