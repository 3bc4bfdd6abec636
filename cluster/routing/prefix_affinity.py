"""Prefix-aware routing: a prompt prefers where it is cached, unless that is much busier."""

from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Generic, TypeVar

from outrider.cluster.scheduler.kv_cache.prefix_cache import further_page_hashes

Destination = TypeVar("Destination", bound=Hashable)  # a replica, or an attention group

Route = tuple[Destination, list[bytes]]  # and the hashes of prefixes that went there

_BLOCK_SIZE = 64
# Penalties for computing cached tokens again, in requests of load.
_PENALTY_PER_BLOCK = 2
_ANSWER_PENALTY = 10  # the answer that followed a prompt is cached too, and has no blocks here
_MAX_PENALTY = 16
_MAX_KEYS = 2**18


class PrefixAffinity(Generic[Destination]):
    """Estimates what is cached from where earlier prompts went, and never asks a cache."""

    def __init__(self, keeps_new_routes: bool = False) -> None:
        self._new_routes: list[Route[Destination]] | None = [] if keeps_new_routes else None
        # By the hash of a prefix, least recently used first.
        self._sent_to: OrderedDict[bytes, tuple[Destination, ...]] = OrderedDict()
        self._num_matches = Counter[bytes]()  # prompts whose longest known prefix it was

    def choose(
        self, prompt: Sequence[int], loads: Mapping[Destination, int], salt: bytes = b""
    ) -> Destination:
        if len(loads) == 1:
            return next(iter(loads))
        keys = list(further_page_hashes([], prompt, _BLOCK_SIZE, salt))
        cached = dict.fromkeys(loads, 0)
        cached |= {d: n for n, key in enumerate(keys, 1) for d in self._sent_to.get(key, ())}
        most, penalties = max(cached[destination] for destination in loads), {}
        if most:
            # A system prompt is computed once for many prompts, and a chat's history for one.
            self._num_matches[keys[most - 1]] += 1
            num_users = self._num_matches[keys[most - 1]]
            penalties = {d: _penalty(most - cached[d], num_users) for d in loads}
        chosen = min(loads, key=lambda d: loads[d] + penalties.get(d, 0))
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
            self._num_matches.pop(self._sent_to.popitem(last=False)[0], None)
        return new_keys

    def take_new_routes(self) -> list[Route[Destination]]:
        """What `choose` has recorded since the last call, for another router to record too."""
        assert self._new_routes is not None
        routes, self._new_routes = self._new_routes, []
        return routes


def _penalty(num_missing_blocks: int, num_users: int) -> float:
    if not num_missing_blocks:
        return 0
    cost = _ANSWER_PENALTY + _PENALTY_PER_BLOCK * num_missing_blocks
    return min(cost / num_users, _MAX_PENALTY)
