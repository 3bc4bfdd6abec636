"""What the grammars of arguments that are not JSON share: which keys come, and JSON for a value."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from outrider.cluster.frontend.structured_output.json_schema import Keyword
from outrider.cluster.frontend.structured_output.lark import Lark
from outrider.cluster.frontend.structured_output.raw_text import regex, search_terminal
from outrider.cluster.frontend.tool_parameters import Alternative, Schema, alternatives

# A key has nothing that ends one in any format, and no space at its ends, which parsers strip.
_KEY_CHARACTER = r'[^<>{}",:\s\x00-\x1f]'
KEY = f"{_KEY_CHARACTER}(?: ?{_KEY_CHARACTER})*"


class Member(NamedTuple):
    key: str
    schema: Any
    is_required: bool


class ArgumentGrammar:
    """For one tool, whose schema has been rewritten."""

    def __init__(self, lark: Lark, tool: Schema) -> None:
        self._lark, self._tool = lark, tool
        self.not_enforced = list[Keyword]()
        if not self._alternatives(tool, ""):
            raise ValueError("no arguments fit them")

    def _report(self, place: str, name: str) -> None:
        self.not_enforced.append(Keyword(name, place))

    def _alternatives(self, schema: Any, place: str) -> list[Alternative]:
        """Those that some value fits."""
        found = alternatives(schema, self._tool)
        if any(each.type is None and each.all("allOf") for each in found):
            self._report(place, "anyOf")  # there are too many
        return [
            each
            for each in found
            if each.constants != [] and (each.type != "object" or self._has_values(each))
        ]

    def _has_values(self, an_object: Alternative) -> bool:
        required = (key for keys in an_object.all("required") for key in keys)
        return all(alternatives(an_object.value_schema(key), self._tool) for key in required)

    def _members(self, an_object: Alternative, place: str) -> list[Member]:
        """The keys that a schema lists. If there are any, the grammar allows no others."""
        required = [key for keys in an_object.all("required") for key in keys]
        listed = [key for keys in an_object.all("properties") for key in keys]
        members = [
            Member(key, schema, key in required)
            for key in dict.fromkeys(listed + required)
            if self._alternatives(schema := an_object.value_schema(key), place)
        ]
        least, most = counts(an_object, "Properties")
        if members and least > len(set(required)):
            self._report(place, "minProperties")
        if most is not None and most < len(members):
            self._report(place, "maxProperties")
        if len(an_object.all("patternProperties")) > (not members):
            self._report(place, "patternProperties")
        return members

    def _free_members(self, an_object: Alternative, place: str) -> Iterator[tuple[str, Any]]:
        """For an object without members: a rule for keys, and the schema of their values."""
        rest = tuple(part for part in an_object.parts if not part.get("patternProperties"))
        other = Alternative("object", rest).value_schema(None)
        by_pattern = next(filter(None, an_object.all("patternProperties")), {"": True})
        for pattern, own in by_pattern.items():
            if self._alternatives(schema := {"allOf": [own, other]}, place):
                search = search_terminal(pattern, partial(self._report, place))
                yield (
                    self._lark.terminal(f"{regex(KEY)} & {search}" if pattern else regex(KEY)),
                    schema,
                )

    def _json(self, values: list[Alternative]) -> str:
        schemas = [{"allOf": [*each.parts, {"type": each.type}]} for each in values]
        needs_definitions = "$defs" in self._tool and "$ref" in json.dumps(schemas)
        definitions = {"$defs": self._tool["$defs"]} if needs_definitions else {}
        return self._lark.json({"anyOf": schemas} | definitions)


def counts(value: Alternative, of: str) -> tuple[int, int | None]:
    """The fewest and the most "Items" or "Properties" that a value may have."""
    least, most = max(value.all(f"min{of}"), default=0), min(value.all(f"max{of}"), default=None)
    return int(least), None if most is None else int(most)


def repeated(rule: str, least: int, most: int | None) -> str:
    return "" if most is not None and most <= 0 else f"({rule}){{{max(least, 0)},{most or ''}}}"
