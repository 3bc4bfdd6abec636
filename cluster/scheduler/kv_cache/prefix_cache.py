"""The prefix cache: an index from the hash of a token prefix to the KV page that ends it."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence


def further_page_hashes(
    known: Sequence[bytes], tokens: Sequence[int], page_size: int, salt: bytes
) -> Iterator[bytes]:
    """The hash of every page after the `known` ones that `tokens` determines.

    A hash covers the page's whole prefix and the token after the page, because the drafter's KV at
    position i depends on token i + 1. That also leaves a prompt at least one token to compute.
    """
    page_hash = known[-1] if known else salt
    for start in range(len(known) * page_size, len(tokens) - page_size, page_size):
        content = array("i", tokens[start : start + page_size + 1]).tobytes()
        page_hash = hashlib.blake2b(page_hash + content, digest_size=16).digest()
        yield page_hash


class PrefixCache:
    def __init__(self) -> None:
        self.page_by_hash: dict[bytes, int] = {}
        self.hash_by_page: dict[int, bytes] = {}

    def insert(self, page: int, page_hash: bytes) -> None:
        """Offers a page whose KV is final. If an equal one came first, this one stays private."""
        if page_hash not in self.page_by_hash:
            self.page_by_hash[page_hash] = page
            self.hash_by_page[page] = page_hash

    def remove(self, page: int) -> None:
        del self.page_by_hash[self.hash_by_page.pop(page)]
