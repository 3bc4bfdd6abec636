"""The prefix cache's second tier: copies of evicted pages, in the ranks' host memory.

A rank runs a plan's offloads, then its loads, and then its step. So a page is saved before it is
reused, and a host page that the plan loads must not be overwritten by the same plan.
"""

from collections import OrderedDict
from collections.abc import Iterable

from outrider.cluster.ipc.stats import PageCounts
from outrider.workers.messages import HostCopies


class HostCache:
    def __init__(self, num_pages: int) -> None:
        self._num_pages = num_pages
        self._pages: OrderedDict[bytes, int] = OrderedDict()  # by hash, the next to go first
        self._loading: dict[bytes, int] = {}  # those that the next plan reads
        self.copies = HostCopies({}, {})  # for the next plan

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._pages or page_hash in self._loading

    def counts(self) -> PageCounts:
        num_used = len(self._pages) + len(self._loading)
        return PageCounts(self._num_pages, self._num_pages - num_used, num_used)

    def offload(self, page: int, page_hash: bytes) -> None:
        """Saves a page that is being evicted, unless it is here already."""
        if page_hash in self._pages:
            self._pages.move_to_end(page_hash)
        elif page_hash not in self._loading and len(self._loading) < self._num_pages:
            # Only a flush frees host pages, and it frees all. So the used ones are the first.
            host_page = len(self._pages) + len(self._loading)
            if host_page == self._num_pages:
                _, host_page = self._pages.popitem(last=False)
            self._pages[page_hash] = host_page
            self.copies.offloads[host_page] = page

    def hold(self, hashes: Iterable[bytes]) -> None:
        """Keeps these for `load`, since finding them device pages may offload others."""
        self._loading |= {h: self._pages.pop(h) for h in hashes if h not in self._loading}

    def load(self, page_hash: bytes, page: int) -> None:
        self.copies.loads[page] = self._loading[page_hash]

    def take_copies(self) -> HostCopies:
        for page_hash, host_page in self._loading.items():  # the device has them, so they go first
            self._pages[page_hash] = host_page
            self._pages.move_to_end(page_hash, last=False)
        copies, self.copies, self._loading = self.copies, HostCopies({}, {}), {}
        return copies

    def flush(self) -> None:
        assert not self._loading, "a load goes out with the step that admits its request"
        self._pages.clear()
