"""Parses arguments that are written as tags around raw text, and streams them as a JSON object."""

import ast
import json

from outrider.cluster.frontend.parsers.json_arguments import escaping, quoted
from outrider.cluster.frontend.parsers.scanner import Parser, Scanner, Sink
from outrider.cluster.frontend.tool_parameters import Schema, json_type, parameter_types
from outrider.configs.text.tool_formats import ParameterTags


def tagged_arguments(
    scanner: Scanner, tags: ParameterTags, call_end: str, tool: Schema, sink: Sink
) -> Parser[bool]:
    """Parses up to `call_end`. False if the text ends in a value, and then so does the JSON."""
    separator = "{"
    while name := (yield from _key(scanner, tags)):
        sink(f"{separator}{quoted(name)}: ")
        separator = ", "
        types = parameter_types(name, tool)
        if types == {"string"}:  # it may be a whole file, so it is not held back
            sink('"')
            if not (yield from _value(scanner, tags, call_end, escaping(sink))):
                return False
            sink('"')
        else:
            if not (yield from _value(scanner, tags, call_end, (parts := list[str]()).append)):
                return False
            sink(_as_json("".join(parts), types))
    sink("{}" if separator == "{" else "}")
    return True


def _key(scanner: Scanner, tags: ParameterTags) -> Parser[str]:
    """Moves past a key and its tags. Returns "" if none comes."""
    start = scanner.position
    if (yield from scanner.take(tags.before_key, may_be_cut=True)):
        name = yield from scanner.name()
        if name and (yield from scanner.take(tags.after_key, may_be_cut=True)):
            return name
    if (yield from scanner.peek()):  # or else the text has ended in the key, which is no content
        scanner.position = start
    return ""


def _value(scanner: Scanner, tags: ParameterTags, call_end: str, sink: Sink) -> Parser[bool]:
    """Emits a value with all its white space, but for the newlines that belong to its tags."""
    if tags.is_on_own_lines:
        yield from scanner.take_exactly("\n")
    padding, closing_tag = "\n" * tags.is_on_own_lines, tags.after_value.strip()
    while (yield from scanner.until(closing_tag, sink, lambda text: text.removesuffix(padding))):
        start, end = scanner.sink_end, scanner.position
        # Code may hold the closing tag. The real one comes before the next key or the call's end.
        is_real = (
            (yield from scanner.take(tags.before_key, may_be_cut=True))
            or (yield from scanner.take(call_end.split()[0], may_be_cut=True))
            or not (yield from scanner.peek())
        )
        scanner.position = end
        if is_real:
            return True
        sink(scanner.text[start:end])
    return False


def _as_json(text: str, types: set[str | None]) -> str:
    """The value that the text spells if the schema allows its type, or else a string."""
    try:
        literal = _json_literal(text.strip())
        found = json_type(json.loads(literal))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return quoted(text)
    fits = "string" not in types or found in types or (found == "integer" and "number" in types)
    return literal if fits and found != "string" else quoted(text)


def _json_literal(text: str) -> str:
    """Some templates write `True`, `None` and lists as Python does, and so their models do too."""
    try:
        json.loads(text, parse_constant=int)  # int refuses NaN
    except ValueError:
        if not text.startswith(("True", "False", "None", "[", "{")):
            raise
        return json.dumps(ast.literal_eval(text), ensure_ascii=False, allow_nan=False)
    return text
