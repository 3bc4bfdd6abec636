"""Parses Gemma 4's arguments, and streams them as JSON.

They nest as JSON does, but keys are bare, and a string is raw text between two quote tokens.
"""

import re

from outrider.cluster.frontend.parsers.json_arguments import escaping, json_string, quoted
from outrider.cluster.frontend.parsers.scanner import Parser, Scanner, Sink, untrimmed

_KEY = re.compile(r"[^:,{}<]*")
_BARE_VALUE = re.compile(r"[^,\]}<]*")
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_MAX_DEPTH = 100  # each level is a generator on the stack


def bare_key_object(scanner: Scanner, quote: str, sink: Sink) -> Parser[bool]:
    """False if the text ends or goes wrong in it, and then the JSON ends there."""
    return _value(scanner, quote, sink, depth=0)


def _value(scanner: Scanner, quote: str, sink: Sink, depth: int) -> Parser[bool]:
    first = yield from scanner.peek()
    if first in ("{", "["):
        return depth < _MAX_DEPTH and (yield from _container(scanner, quote, sink, depth + 1))
    if (yield from scanner.take(quote)):
        return (yield from _string(scanner, quote, sink))
    if first == '"':
        return (yield from scanner.json_value(sink))
    if word := (yield from scanner.name(_BARE_VALUE)):
        word = "null" if word == "None" else word  # as the first templates wrote it
        sink(word if _JSON_SCALAR.fullmatch(word) else quoted(word))
    return bool(word)


def _container(scanner: Scanner, quote: str, sink: Sink, depth: int) -> Parser[bool]:
    opening, closing = "{}" if (yield from scanner.peek()) == "{" else "[]"
    yield from scanner.take(opening)
    sink(opening)
    separator = ""
    while not (yield from scanner.take(closing)):
        sink(separator)
        if opening == "{":
            key = yield from _key(scanner, quote)
            if not (yield from scanner.take(":")):
                return False
            sink(f"{quoted(key)}: ")
        if not (yield from _value(scanner, quote, sink, depth)):
            return False
        yield from scanner.take(",")
        separator = ", "
    sink(closing)
    return True


def _key(scanner: Scanner, quote: str) -> Parser[str]:
    if (yield from scanner.take(quote)):
        yield from scanner.until(quote, (parts := list[str]()).append, untrimmed)
        return "".join(parts)
    is_json = (yield from scanner.peek()) == '"'
    return (yield from json_string(scanner) if is_json else scanner.name(_KEY))


def _string(scanner: Scanner, quote: str, sink: Sink) -> Parser[bool]:
    sink('"')
    while (yield from scanner.until(quote, escaping(sink), untrimmed)):
        # Code may spell the quote. The real one ends an item.
        end, following = scanner.position, (yield from scanner.peek())
        scanner.position = end
        if following in ("", ",", "}", "]"):
            sink('"')
            return True
        escaping(sink)(quote)
    return False
