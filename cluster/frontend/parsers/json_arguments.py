"""Reads arguments that a model writes as JSON, and writes JSON for the formats that are not."""

import json

from outrider.cluster.frontend.parsers.scanner import Parser, Scanner, Sink


def json_arguments(scanner: Scanner, sink: Sink) -> Parser[bool]:
    """False if the text ends in them. Clients want an object, so a null or nothing becomes `{}`."""
    first, parts = (yield from scanner.peek()), list[str]()
    if first in ("{", "["):
        return (yield from scanner.json_value(sink))
    if first == '"':  # JSON inside a string
        parts.append((yield from json_string(scanner)))
    else:
        yield from scanner.json_value(parts.append)
    text = "".join(parts)
    sink("{}" if text.strip() in ("", "null", "None") else text)
    return True


def json_string(scanner: Scanner) -> Parser[str]:
    """Parses a JSON string. Returns "" if none comes."""
    parts: list[str] = []
    if (yield from scanner.peek()) == '"':
        yield from scanner.json_value(parts.append)
    try:
        return json.loads("".join(parts), strict=False).encode(errors="replace").decode()
    except ValueError:
        return ""


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaping(sink: Sink) -> Sink:
    """A sink for raw text that is the inside of a JSON string."""
    return lambda text: sink(quoted(text)[1:-1])
