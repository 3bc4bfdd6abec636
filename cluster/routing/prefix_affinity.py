"""Prefix-aware routing: a prompt prefers where it is cached, unless that is much busier."""

from collections import OrderedDict
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from outrider.cluster.scheduler.kv_cache.prefix_cache import further_page_hashes

Destination = TypeVar("Destination", bound=Hashable)  # a replica, or an attention group

Route = tuple[Destination, list[bytes]]  # and the hashes of prefixes that went there

_BLOCK_SIZE = 64
_PENALTY_PER_BLOCK = 2  # for computing it again, in requests of load
_MAX_PENALTY = 16
_MAX_KEYS = 2**18


class PrefixAffinity(Generic[Destination]):
    """Estimates what is cached from where earlier prompts went, and never asks a cache."""

    def __init__(self, keeps_new_routes: bool = False) -> None:
        self._new_routes: list[Route[Destination]] | None = [] if keeps_new_routes else None
        # By the hash of a prefix, least recently used first.
        self._sent_to: OrderedDict[bytes, tuple[Destination, ...]] = OrderedDict()

    def choose(
        self, prompt: Sequence[int], loads: Mapping[Destination, int], salt: bytes = b""
    ) -> Destination:
        if len(loads) == 1:
            return next(iter(loads))
        keys = list(further_page_hashes([], prompt, _BLOCK_SIZE, salt))
        cached = dict.fromkeys(loads, 0)
        cached |= {d: n for n, key in enumerate(keys, 1) for d in self._sent_to.get(key, ())}
        # Only what one has beyond another counts, so a shared system prompt decides nothing.
        most = max(cached[destination] for destination in loads)
        penalties = {d: min(_PENALTY_PER_BLOCK * (most - cached[d]), _MAX_PENALTY) for d in loads}
        chosen = min(loads, key=lambda d: loads[d] + penalties[d])
        if (new_keys := self.record(chosen, keys, loads)) and self._new_routes is not None:
            self._new_routes.append((chosen, new_keys))
        return chosen

    def record(
        self, destination: Destination, keys: list[bytes], existing: Container[Destination]
    ) -> list[bytes]:
        """Returns the keys that are new there."""
        new_keys = []
        for key in keys:
            earlier = self._sent_to.pop(key, ())
            if destination not in earlier:
                earlier = (destination, *filter(existing.__contains__, earlier))
                new_keys.append(key)
            self._sent_to[key] = earlier
        while len(self._sent_to) > _MAX_KEYS:
            self._sent_to.popitem(last=False)
        return new_keys

    def take_new_routes(self) -> list[Route[Destination]]:
        """What `choose` has recorded since the last call, for another router to record too."""
        assert self._new_routes is not None
        routes, self._new_routes = self._new_routes, []
        return routes
