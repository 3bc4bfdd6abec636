"""Finds where a model's reasoning ends and its answer begins."""

from typing import Literal

from outrider.cluster.frontend.parsers.scanner import Parser, Scanner, discard
from outrider.configs.text.reasoning_formats import THINK_TAGS, ReasoningFormat

# Where the output starts: inside reasoning, where reasoning may begin, or where none can.
ReasoningState = Literal["open", "possible", "off"]


def reasoning_state_after(prompt_end: str, fmt: ReasoningFormat) -> ReasoningState:
    """A chat template may open the reasoning, or close it to switch it off."""
    if prompt_end.rstrip().endswith(fmt.start):
        return "open"
    return "off" if prompt_end.rstrip().endswith(fmt.end) else "possible"


def enter_reasoning(scanner: Scanner, state: ReasoningState, fmt: ReasoningFormat) -> Parser[bool]:
    """Moves past an opening tag. Returns whether the output starts with reasoning."""
    return state != "off" and ((yield from scanner.take(fmt.start)) or state == "open")


class ReasoningSplitter:
    """Splits a growing output where `MessageParser` starts its content, and drops nothing."""

    def __init__(self, state: ReasoningState, fmt: ReasoningFormat = THINK_TAGS) -> None:
        self._scanner, self._num_returned = Scanner(), 0
        self._is_reasoning = self._is_answering = False
        self._parser = self._find_answer(state, fmt)

    def feed(self, text: str, is_last: bool) -> tuple[str, str]:
        """Returns the new text that comes before the answer, and the answer's new text."""
        if self._is_answering:
            return "", text
        scanner = self._scanner
        scanner.text, scanner.is_complete = scanner.text + text, is_last
        next(self._parser, None)
        start = self._num_returned
        if self._is_answering:
            return scanner.text[start : scanner.position], scanner.text[scanner.position :]
        if self._is_reasoning:  # until then, the text may turn out to be the answer
            self._num_returned = len(scanner.text)
        return scanner.text[start : self._num_returned], ""

    def _find_answer(self, state: ReasoningState, fmt: ReasoningFormat) -> Parser[None]:
        self._is_reasoning = yield from enter_reasoning(self._scanner, state, fmt)
        if self._is_reasoning:
            yield from self._scanner.until(fmt.end, discard)
            yield from self._scanner.take(fmt.after_end)
            yield from self._scanner.peek()
        yield from self._scanner.take(fmt.before_answer)
        self._is_answering = True
