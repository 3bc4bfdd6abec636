"""The grammar of Gemma 4's arguments: like JSON, but with bare keys, and strings as raw text."""

import json
import re
from functools import partial
from typing import Any

from outrider.cluster.frontend.structured_output.arguments import (
    KEY,
    ArgumentGrammar,
    counts,
    repeated,
)
from outrider.cluster.frontend.structured_output.lark import ANY_TEXT, Lark
from outrider.cluster.frontend.structured_output.raw_text import string_terminal, without
from outrider.cluster.frontend.tool_parameters import ALL_TYPES, Alternative, Schema

_NOT_SCALAR = ("string", "array", "object")


class BareKeyArguments(ArgumentGrammar):
    def __init__(self, lark: Lark, tool: Schema, quote: str) -> None:
        super().__init__(lark, tool)
        self._quote = quote
        self._names: dict[str, str] = {}  # of the rule for some alternatives, which may recur

    def rule(self) -> str:
        return self._value(self._tool, "")

    def _value(self, schema: Any, place: str) -> str:
        values, lark = self._alternatives(schema, place), self._lark
        if any(each.type is None for each in values):
            values = list(map(Alternative, ALL_TYPES))
        if (key := repr(values)) in self._names:
            return self._names[key]
        name = self._names[key] = lark.new_name()
        scalars = [each for each in values if each.type not in _NOT_SCALAR]
        choices = [self._json(scalars)] if scalars else []
        report = partial(self._report, place)
        if texts := [string_terminal(each, report) for each in values if each.type == "string"]:
            text = without(ANY_TEXT if ANY_TEXT in texts else " | ".join(texts), self._quote)
            choices.append(f"{lark.literal(self._quote)} {lark.text_until(self._quote, text)}")
        for each in (each for each in values if each.type in ("array", "object")):
            if each.constants is not None:
                choices += (lark.literal(self._written(value)) for value in each.constants)
            elif each.type == "array":
                choices.append(f'"[" {self._items(each, place)} "]"')
            else:
                choices.append(f'"{{" {self._object(each, place)} "}}"')
        lark.define(name, " | ".join(choices))
        return name

    def _object(self, an_object: Alternative, place: str) -> str:
        # The template always sorts the keys, so the model writes them in that order.
        members = sorted(self._members(an_object, place), key=lambda member: member.key.lower())
        if not members:
            free = " | ".join(
                f'{key} ":" {self._value(schema, place)}'
                for key, schema in self._free_members(an_object, place)
            )
            rule = self._lark.rule(free) if free else None
            return self._sequence([], rule, *counts(an_object, "Properties"))
        # The members from here on: as the first in the object, and after another.
        first = later = '""'
        for key, schema, is_required in reversed(members):
            value = self._value(schema, f"{place}/properties/{key}")
            member = f'{self._lark.literal(self._key(key))} ":" {value} {later}'
            first = self._lark.rule(member if is_required else f"{member} | {first}")
            later = self._lark.rule(f'"," {member}' if is_required else f'"," {member} | {later}')
        return first

    def _items(self, array: Alternative, place: str) -> str:
        def item(index: int) -> str | None:
            own = [
                p.get("prefixItems", [])[index : index + 1] or [p.get("items")] for p in array.parts
            ]
            schema, inner = {"allOf": [each for (each,) in own]}, f"{place}/items"
            return self._value(schema, inner) if self._alternatives(schema, inner) else None

        length = max(map(len, array.all("prefixItems")), default=0)
        *prefix, rest = map(item, range(length + 1))
        if None in prefix:
            prefix, rest = prefix[: prefix.index(None)], None
        return self._sequence(list(map(str, prefix)), rest, *counts(array, "Items"))

    def _sequence(self, prefix: list[str], rest: str | None, least: int, most: int | None) -> str:
        """Values with commas between them: those of `prefix`, and then any number of `rest`."""
        prefix = (prefix or ([rest] if rest else []))[:most]
        more = None if most is None else most - len(prefix)
        tail = repeated(f'"," {rest}', least - len(prefix), more) if rest else ""
        for index, value in reversed(list(enumerate(prefix))):
            comma = '","' if index else ""
            tail = self._lark.rule(f"{comma} {value} {tail}") + ("" if index < least else "?")
        return tail

    def _key(self, key: str) -> str:
        return key if re.fullmatch(KEY, key) else self._written(key)

    def _written(self, value: Any) -> str:
        match value:
            case str():
                return self._quote + value + self._quote
            case list():
                return f"[{','.join(map(self._written, value))}]"
            case dict():
                members = (f"{self._key(key)}:{self._written(value[key])}" for key in value)
                return f"{{{','.join(members)}}}"
        return json.dumps(value)
