"""An output's reasoning in tokens: their count for `usage`, and a budget that limits them."""

from collections.abc import Callable, Sequence

from outrider.cluster.frontend.parsers.reasoning import ReasoningState
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.ipc.messages import ThinkingBudget
from outrider.configs.text.reasoning_formats import ReasoningFormat

_BLANKS = (" ", "\n", "\n\n", "\n\n\n", "\n\n\n\n")  # that models write before they think


def thinking_budget(num_tokens: int, is_open: bool, tokenizer: Tokenizer) -> ThinkingBudget | None:
    """None if the tags are not tokens. `is_open` says that the prompt has opened the reasoning."""
    fmt = tokenizer.reasoning_format
    end = tokenizer.added_token(fmt.end)
    if end is None or tokenizer.added_token(fmt.tags[0]) is None:
        return None
    if is_open:
        return ThinkingBudget(num_tokens, end)
    start, *blanks = (tokenizer.encode(s, add_special_tokens=False) for s in (fmt.start, *_BLANKS))
    return ThinkingBudget(num_tokens, end, tuple(start), frozenset().union(*blanks))


class ReasoningCounter:
    """Counts up to and including the closing tag. It reads bytes: a tag may be several tokens."""

    def __init__(
        self, state: ReasoningState, fmt: ReasoningFormat, token_bytes: Callable[[int], bytes]
    ) -> None:
        self._state, self._token_bytes = state, token_bytes
        self._start, self._end = fmt.start.encode(), fmt.end.encode()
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
