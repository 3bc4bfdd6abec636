"""Splits an output into a chat message's reasoning, content and tool calls, as it arrives."""

from collections.abc import Callable
from functools import partial

from outrider.cluster.frontend.parsers.harmony import harmony_messages
from outrider.cluster.frontend.parsers.reasoning import ReasoningState, enter_reasoning
from outrider.cluster.frontend.parsers.scanner import Parser, Scanner
from outrider.cluster.frontend.parsers.tool_calls import (
    Delta,
    Kind,
    ToolCallParser,
    ToolParserConfig,
)
from outrider.configs.text.reasoning_formats import HARMONY_CHANNELS, THINK_TAGS, ReasoningFormat
from outrider.configs.text.tool_formats import HARMONY, LLAMA3


class MessageParser:
    def __init__(
        self,
        reasoning: ReasoningState,
        tools: ToolParserConfig | None,
        separates: bool = True,
        fmt: ReasoningFormat = THINK_TAGS,
    ) -> None:
        """Unless it `separates` the reasoning, that stays in the content, with its tags."""
        self._scanner, self._tools, self._separates = Scanner(), tools, separates
        self._deltas: list[Delta] = []
        self._is_cut_off = False
        self._reasoning_format = fmt
        if fmt is HARMONY_CHANNELS or (tools and tools.fmt is HARMONY):
            self._parser = harmony_messages(self._scanner, tools, separates, self._emit)
        else:
            self._parser = self._message(reasoning)

    def feed(self, text: str, is_last: bool, is_cut_off: bool = False) -> list[Delta]:
        """`is_cut_off` says that the model did not end the output itself."""
        self._scanner.text += text
        self._scanner.is_complete, self._is_cut_off = is_last, is_cut_off
        next(self._parser, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._deltas.append(Delta(kind, text))

    def _message(self, reasoning: ReasoningState) -> Parser[None]:
        scanner, content = self._scanner, partial(self._emit, "content")
        if (yield from enter_reasoning(scanner, reasoning, self._reasoning_format)):
            if self._separates:
                yield from scanner.peek()
                yield from self._reasoning("reasoning")
                yield from scanner.peek()
            else:
                content(scanner.text[: scanner.position])
                yield from self._reasoning("content")
                content(scanner.text[scanner.sink_end : scanner.position])
        if self._tools is None:
            yield from scanner.until(None, content)
            return
        fmt, calls = self._tools.fmt, ToolCallParser(scanner, self._tools, self._emit)
        start = scanner.position
        if fmt is LLAMA3 and not (yield from calls.calls()):
            scanner.position = start
        while (yield from scanner.until(fmt.start, content)):
            start = scanner.sink_end
            if not (yield from calls.calls()):
                content(scanner.text[start : scanner.position])

    def _reasoning(self, kind: Kind) -> Parser[None]:
        """Parses up to the closing tag. The thought is a text of its own, for `_thought`."""
        end = self._reasoning_format.end
        if self._tools is None:
            yield from self._scanner.until(end, partial(self._emit, kind))
            return
        thought, is_closed = Scanner(), False

        def feed(text: str) -> None:
            thought.text += text
            next(parser, None)

        parser = self._thought(thought, self._tools, kind, lambda: is_closed or self._is_cut_off)
        is_closed = yield from self._scanner.until(end, feed)
        thought.is_complete = True
        feed("")

    def _thought(
        self, thought: Scanner, tools: ToolParserConfig, kind: Kind, is_quoted: Callable[[], bool]
    ) -> Parser[None]:
        """A call in a thought is only quoted, unless the model ends its output with it."""
        while (yield from thought.until(tools.fmt.start, partial(self._emit, kind))):
            start, held = thought.sink_end, list[Delta]()
            calls = ToolCallParser(thought, tools, partial(_hold, held))
            is_last = (yield from calls.calls()) and not (yield from thought.peek())
            if is_last and not (calls.is_cut_off or is_quoted()):
                self._deltas += (delta for delta in held if delta.text)
            else:
                self._emit(kind, thought.text[start : thought.position])


def _hold(held: list[Delta], kind: Kind, text: str) -> None:
    held.append(Delta(kind, text))
