"""Counts the tokens of an output that are reasoning, for `usage`."""

from collections.abc import Callable, Sequence

from outrider.cluster.frontend.parsers.reasoning import ReasoningState
from outrider.configs.text.tool_formats import END_THINK, THINK


class ReasoningCounter:
    """Counts up to and including the closing tag. It reads bytes: a tag may be several tokens."""

    def __init__(self, state: ReasoningState, token_bytes: Callable[[int], bytes]) -> None:
        self._state, self._token_bytes = state, token_bytes
        self._start, self._end = THINK.encode(), END_THINK.encode()
        self._num_read = self._count = 0
        self._recent = b""  # what may be the beginning of a tag

    def count(self, output: Sequence[int]) -> int:
        """Takes the whole output so far, and reads only what is new."""
        while self._state != "off" and self._num_read < len(output):
            text = self._recent + self._token_bytes(output[self._num_read])
            self._num_read += 1
            if self._state == "possible":
                self._recent = text = text.lstrip()
                if text.startswith(self._start):
                    self._state = "open"
                elif not self._start.startswith(text):
                    self._state = "off"
            if self._state == "open":
                self._count, self._recent = self._num_read, text[-len(self._end) :]
                if self._end in text:
                    self._state = "off"
        return self._count
