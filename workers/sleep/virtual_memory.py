"""GPU memory that can be unmapped and mapped again at the same addresses, so CUDA graphs survive.

It is a pluggable allocator for torch, over the CUDA driver's virtual memory management.
"""

import ctypes
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver

_Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
_Free = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the GPU has no room")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the CUDA driver answered {status.name}")
    return values[0] if values else None


class VirtualMemory:
    def __init__(self, keeps_contents: bool) -> None:
        """With `keeps_contents` they wait in host memory. Otherwise they come back as zeros."""
        self._keeps_contents = keeps_contents
        self._sizes: dict[int, int] = {}  # of the segments that torch holds, by address
        self._unmapped: dict[int, np.ndarray | None] = {}  # with their contents
        self._properties, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = torch.cuda.current_device()
        self._callbacks = (_Allocate(self._allocate), _Free(self._free))
        addresses = (ctypes.cast(each, ctypes.c_void_p).value or 0 for each in self._callbacks)
        self.allocator = torch._C._cuda_customAllocator(*addresses)
        # Never collected: torch may free a segment long after the engine has gone.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    @property
    def host_bytes_to_unmap(self) -> int:
        return sum(self._mapped.values()) if self._keeps_contents else 0

    def unmap(self) -> None:
        torch.cuda.synchronize()
        for address, size in self._mapped.items():
            contents = np.empty(size, np.uint8) if self._keeps_contents else None
            if contents is not None:
                _checked(driver.cuMemcpyDtoH(contents.ctypes.data, address, size))
            _checked(driver.cuMemUnmap(address, size))
            self._unmapped[address] = contents

    def remap(self) -> None:
        """After an `OutOfMemoryError`, another call goes on with the rest."""
        for address, contents in list(self._unmapped.items()):
            self._map(address, size := self._sizes[address])
            del self._unmapped[address]
            if contents is None:
                _checked(driver.cuMemsetD8(address, 0, size))
            else:
                _checked(driver.cuMemcpyHtoD(address, contents.ctypes.data, size))
        torch.cuda.synchronize()

    @property
    def _mapped(self) -> dict[int, int]:
        return {at: size for at, size in self._sizes.items() if at not in self._unmapped}

    def _map(self, address: int, size: int) -> None:
        handle = _checked(driver.cuMemCreate(size, self._properties, 0))
        _checked(driver.cuMemMap(address, size, 0, handle, 0))
        _checked(driver.cuMemRelease(handle))  # the mapping alone now holds the memory
        _checked(driver.cuMemSetAccess(address, size, [self._access], 1))

    def _allocate(self, size: int, *_: int) -> int | None:
        """torch asks for multiples of 2 MiB, which is the driver's granularity."""
        address = int(_checked(driver.cuMemAddressReserve(size, 0, 0, 0)))
        with suppress(torch.OutOfMemoryError):
            self._map(address, size)
            self._sizes[address] = size
            return address
        _checked(driver.cuMemAddressFree(address, size))
        return None

    def _free(self, address: int, *_: int) -> None:
        size = self._sizes.pop(address)
        if address not in self._unmapped:
            _checked(driver.cuCtxSynchronize())  # as cudaFree would
            _checked(driver.cuMemUnmap(address, size))
        self._unmapped.pop(address, None)
        _checked(driver.cuMemAddressFree(address, size))
