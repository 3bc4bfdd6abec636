"""Parses gpt-oss's output: a series of messages, whose headers say what each one is.

It is lenient, because the model writes a header's parts in either order, and sometimes repeats one.
"""

import re
from collections.abc import Callable
from functools import partial

from outrider.cluster.frontend.parsers.json_arguments import json_arguments
from outrider.cluster.frontend.parsers.scanner import Parser, Scanner, Sink, discard, untrimmed
from outrider.cluster.frontend.parsers.tool_calls import Kind, ToolParserConfig

_HEADER_STARTS = ("<|start|>", "<|channel|>", "<|constrain|>", "to=functions.")
_END = "<|end|>"
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"to=(?:functions\.)?([^\s<]+)")


def harmony_messages(
    scanner: Scanner,
    tools: ToolParserConfig | None,
    separates: bool,
    emit: Callable[[Kind, str], None],
) -> Parser[None]:
    kinds, num_calls = set[Kind](), 0
    while True:
        header = yield from _header(scanner)
        channel, recipient = (
            found[1] if (found := pattern.search(header)) else ""
            for pattern in (_CHANNEL, _RECIPIENT)
        )
        sink: Sink = discard
        if tools and recipient in tools.schemas:
            if (num_calls := num_calls + 1) == 1 or tools.allows_parallel:
                emit("call", recipient)
                yield from json_arguments(scanner, partial(emit, "arguments"))
        else:
            kind: Kind = "reasoning" if channel == "analysis" and separates else "content"
            if kind in kinds and (yield from scanner.peek()):
                emit(kind, "\n\n")
            kinds.add(kind)
            sink = partial(emit, kind)
            if recipient:  # a tool that was not offered: its call stays text, with its name
                sink(f"to={recipient} ")
        if not (yield from scanner.until(_END, sink, untrimmed)):
            return


def _header(scanner: Scanner) -> Parser[str]:
    """Moves to a message's body. There is no header if the prompt has begun the body."""
    start, parts = scanner.position, list[str]()
    for opening in _HEADER_STARTS:
        if (yield from scanner.take(opening)):
            scanner.position = start
            is_whole = yield from scanner.until("<|message|>", parts.append)
            return "".join(parts) if is_whole else ""
    return ""
