"""Drafts from earlier requests' outputs, as in suffix decoding.

The host indexes finished outputs by their n-grams. It sees a request's tokens two steps late, so
it only finds the excerpts that the request is likely to be repeating, and sends those as the row's
prediction. The n-gram search on the device then matches the newest tokens against them.
"""

from bisect import bisect_right
from collections import deque
from itertools import repeat
from typing import NamedTuple

from outrider.workers.messages import PREDICTION_LEAD

_KEY_SIZES = (8, 4)  # a longer match is likelier to go on
_EXCERPT_SIZE = 128
_NUM_EXCERPTS = 4  # that a request keeps, so that it can return to one after a detour
_MIN_AHEAD = 48  # of a match, in an excerpt that counts as having it: the device is that far on


class _Output(NamedTuple):
    salt: bytes
    tokens: list[int]  # after the last few of its prompt


class Excerpt(NamedTuple):
    source: list[int]
    start: int

    def covers(self, source: list[int], position: int) -> bool:
        needed = min(position + _MIN_AHEAD, len(source))
        return source is self.source and self.start <= position <= needed <= self.end

    @property
    def end(self) -> int:
        return self.start + _EXCERPT_SIZE


class _Generation:
    """Outputs laid end to end, and the latest place of each n-gram in them."""

    def __init__(self) -> None:
        self.num_tokens = 0
        self._outputs: list[_Output] = []
        self._starts: list[int] = []
        self._ends: dict[int, int] = {}  # by the hash of a salt and an n-gram

    def add(self, output: _Output) -> None:
        first, tokens = self.num_tokens, output.tokens
        self._outputs.append(output)
        self._starts.append(first)
        self.num_tokens += len(tokens)
        for size in _KEY_SIZES:
            ngrams = zip(repeat(output.salt), *(tokens[n:] for n in range(size)), strict=False)
            ends = range(first + size, self.num_tokens)  # the last n-gram has nothing after it
            self._ends.update(zip(map(hash, ngrams), ends, strict=False))

    def find(self, salt: bytes, ngram: list[int]) -> tuple[list[int], int] | None:
        """An output that has the n-gram, and the position after it."""
        if (end := self._ends.get(hash((salt, *ngram)))) is None:
            return None
        index = bisect_right(self._starts, end) - 1
        output = self._outputs[index]
        # Hashes can be made to collide, so it is the salt itself that keeps clients apart.
        return (output.tokens, end - self._starts[index]) if output.salt == salt else None


class SuffixCache:
    """Holds up to `max_tokens`, in two generations. When the newer is full, the older goes."""

    def __init__(self, max_tokens: int) -> None:
        self._generation_size = max_tokens // 2
        self._generations = deque([_Generation()], maxlen=2)  # the newer first

    @property
    def num_tokens(self) -> int:
        return sum(generation.num_tokens for generation in self._generations)

    def clear(self) -> None:
        self._generations = deque([_Generation()], maxlen=2)

    def add(self, salt: bytes, tokens: list[int], num_prompt: int) -> None:
        kept = tokens[max(num_prompt - PREDICTION_LEAD, 0) :][: self._generation_size]
        if self._generations[0].num_tokens + len(kept) > self._generation_size:
            self._generations.appendleft(_Generation())
        self._generations[0].add(_Output(salt, kept))

    def follow(self, salt: bytes, tokens: list[int], excerpts: list[Excerpt]) -> list[int] | None:
        """Updates a request's `excerpts` for its tokens so far. Returns their text if it is new."""
        for size in _KEY_SIZES:
            for generation in self._generations:
                if not (found := generation.find(salt, tokens[-size:])):
                    continue
                source, position = found
                if any(excerpt.covers(source, position) for excerpt in excerpts):
                    return None
                newest = Excerpt(source, max(position - PREDICTION_LEAD, 0))
                excerpts[:] = [newest, *excerpts[: _NUM_EXCERPTS - 1]]
                return [token for e in excerpts for token in e.source[e.start : e.end]]
        return None
