"""A cache group's pages in host memory, and the copies between them and the device.

The copies are queued on the step's own stream, which orders them with the steps around them.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from outrider.configs.cache_kind import CacheKind
from outrider.workers.batch.request_table import host_tensor
from outrider.workers.messages import Capacity

_BLOCK_BYTES = 2**30  # torch rounds pinned memory up to a power of two
_STAGING_BYTES = 2**26


def staging_bytes(page_bytes: int) -> int:
    """The device memory that a copy takes while it runs."""
    return 2 * max(page_bytes, _STAGING_BYTES)


def host_pools(
    by_page: Mapping[CacheKind, Sequence[tuple[Tensor, int]]], capacity: Capacity
) -> dict[CacheKind, "HostPool"]:
    """A pool for each group of which this rank holds a part."""
    pools = {}
    for kind, count in capacity.num_host_pages.items():
        num_pages = capacity.num_pages[kind] + 1  # with the scratch page
        if own := [_as_pages(x, dim, num_pages) for x, dim in by_page.get(kind, ()) if x.numel()]:
            pools[kind] = HostPool(own, count)
    return pools


def _as_pages(tensor: Tensor, page_dim: int, num_pages: int) -> Tensor:
    """A view of a cache's bytes: [num_pages, num_parts, part_bytes], such as a part per layer."""
    num_parts = tensor.shape[:page_dim].numel()
    return tensor.view(torch.uint8).view(num_parts, num_pages, -1).transpose(0, 1)


class HostPool:
    def __init__(self, tensors: Sequence[Tensor], num_pages: int) -> None:
        """A host page has the same page of each tensor, end to end."""
        self._tensors, self._device = tensors, tensors[0].device
        self._sizes = [tensor[0].numel() for tensor in tensors]
        self._page_bytes = page_bytes = sum(self._sizes)
        self._block_size = size = max(_BLOCK_BYTES // page_bytes, 1)
        counts = (min(size, num_pages - start) for start in range(0, num_pages, size))
        pin = self._device.type == "cuda"
        self._blocks = [
            torch.empty(count, page_bytes, dtype=torch.uint8, pin_memory=pin) for count in counts
        ]

    def offload(self, page_by_host_page: Mapping[int, int]) -> None:
        pairs = [(page, host_page) for host_page, page in page_by_host_page.items()]
        for pages, host_pages in self._batches(pairs):
            parts = [tensor.index_select(0, pages).flatten(1) for tensor in self._tensors]
            for host_page, staged in zip(host_pages, torch.cat(parts, dim=1), strict=True):
                host_page.copy_(staged, non_blocking=True)

    def load(self, host_page_by_page: Mapping[int, int]) -> None:
        for pages, host_pages in self._batches(list(host_page_by_page.items())):
            staging = self._tensors[0].new_empty(len(pages), self._page_bytes)
            for staged, host_page in zip(staging, host_pages, strict=True):
                staged.copy_(host_page, non_blocking=True)
            for tensor, part in zip(self._tensors, staging.split(self._sizes, dim=1), strict=True):
                tensor.index_copy_(0, pages, part.unflatten(1, tensor.shape[1:]))

    def _batches(self, pairs: list[tuple[int, int]]) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """Device page numbers and their host pages, as many at a time as the staging holds."""
        size = max(_STAGING_BYTES // self._page_bytes, 1)
        for start in range(0, len(pairs), size):
            pages, host_pages = zip(*pairs[start : start + size], strict=True)
            places = (divmod(host_page, self._block_size) for host_page in host_pages)
            indices = host_tensor(pages, torch.int64, self._device)
            yield (
                indices.to(self._device, non_blocking=True),
                [self._blocks[block][row] for block, row in places],
            )
