"""The streaming parser of tool calls. What only looks like a call stays text."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from outrider.cluster.frontend.parsers.bare_key_arguments import bare_key_object
from outrider.cluster.frontend.parsers.json_arguments import json_arguments, json_string
from outrider.cluster.frontend.parsers.scanner import Parser, Scanner, Sink, discard
from outrider.cluster.frontend.parsers.tagged_arguments import tagged_arguments
from outrider.cluster.frontend.tool_parameters import Schema
from outrider.configs.text.tool_formats import ToolFormat

Kind = Literal["reasoning", "content", "call", "arguments"]
_BEFORE_BRACE = re.compile(r"[^<{\n]*")


class Delta(NamedTuple):
    kind: Kind
    text: str  # for a "call", the tool's name. Arguments belong to the last call


@dataclass(frozen=True)
class ToolParserConfig:
    fmt: ToolFormat
    schemas: Mapping[str, Schema]  # of each tool's arguments, by its name
    allows_parallel: bool = True


class ToolCallParser:
    def __init__(
        self, scanner: Scanner, config: ToolParserConfig, emit: Callable[[Kind, str], None]
    ) -> None:
        self._scanner, self._config, self._fmt, self._emit = scanner, config, config.fmt, emit
        self._num_calls = 0
        self.is_cut_off = False  # whether the text ended inside a call's arguments

    def calls(self) -> Parser[bool]:
        """Parses the calls after a start tag. If there is none, it stops where it found that."""
        scanner, fmt = self._scanner, self._fmt
        if not ((yield from scanner.take(fmt.after_start)) and (yield from self._call())):
            return False
        end = scanner.position
        while fmt.separator is not None:
            # Where no tag comes before a name, any word could otherwise pass for one.
            may_follow = (yield from scanner.take(fmt.separator)) or fmt.before_name
            if not (may_follow and (yield from self._call())):
                break
            end = scanner.position
        scanner.position = end
        yield from scanner.take(fmt.end, may_be_cut=True)
        yield from scanner.peek()
        return True

    def _call(self) -> Parser[bool]:
        scanner, fmt, num_before = self._scanner, self._fmt, self._num_calls
        if fmt.is_json:
            yield from self._json_call()
        elif (yield from scanner.take(fmt.before_name)):
            name = yield from self._name()
            if sink := self._start_call(name):
                yield from self._arguments(self._config.schemas[name], sink)
                yield from scanner.take(fmt.after_arguments, may_be_cut=True)
        return self._num_calls > num_before

    def _name(self) -> Parser[str]:
        """Parses up to the arguments. Returns "" if they do not come."""
        scanner, fmt, parts = self._scanner, self._fmt, list[str]()
        yield from scanner.peek()
        if fmt.quote:
            name = yield from scanner.name(_BEFORE_BRACE)
            return name if (yield from scanner.peek()) == "{" else ""
        if fmt.parameters:
            name = yield from scanner.name()
            return name if (yield from scanner.take(fmt.after_name)) else ""
        if not (yield from scanner.until(fmt.after_name.strip(), parts.append)):
            return ""
        name = "".join(parts)
        if fmt.call_id and name not in self._config.schemas:
            return name.rpartition(fmt.call_id[0])[0].strip()
        return name

    def _arguments(self, tool: Schema, sink: Sink) -> Parser[None]:
        scanner, fmt = self._scanner, self._fmt
        if fmt.parameters:
            end = fmt.after_arguments
            is_whole = yield from tagged_arguments(scanner, fmt.parameters, end, tool, sink)
        elif fmt.quote:
            is_whole = yield from bare_key_object(scanner, fmt.quote, sink)
        else:
            is_whole = yield from json_arguments(scanner, sink)
        self.is_cut_off = not is_whole

    def _json_call(self) -> Parser[None]:
        """Parses a call that is one JSON object. Arguments stream if they follow the name."""
        scanner, sink, early_arguments = self._scanner, None, list[str]()
        has_arguments = False
        if not (yield from scanner.take("{")):
            return
        while (key := (yield from json_string(scanner))) and (yield from scanner.take(":")):
            if key == "name" and not sink:
                if not (sink := self._start_call((yield from json_string(scanner)))):
                    return
            elif key in ("arguments", "parameters") and not has_arguments:
                has_arguments = True
                yield from self._arguments({}, sink or early_arguments.append)
            elif key == "type" or sink:
                yield from scanner.json_value(discard)
            else:
                return
            if not (yield from scanner.take(",")):
                break
        if sink:
            sink("".join(early_arguments) if has_arguments else "{}")
            yield from scanner.take("}")
            yield from scanner.take(self._fmt.after_arguments.removeprefix("}"), may_be_cut=True)

    def _start_call(self, name: str) -> Sink | None:
        """Starts a call, and returns the sink for its arguments. None if there is no such tool."""
        if name not in self._config.schemas:
            return None
        self._num_calls += 1
        if self._num_calls > 1 and not self._config.allows_parallel:
            return discard
        self._emit("call", name)
        return lambda text: self._emit("arguments", text)
