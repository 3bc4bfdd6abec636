"""What a tool's JSON schema says of each value, for formats that do not write JSON.

In such a format `12` may be a number or a string, and only the schema tells which.
"""

from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ALL_TYPES = tuple(_JSON_TYPES.values())
_NUMBER_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
# The keywords that constrain only one type of value.
KEYWORDS = {
    "string": ("pattern", "format", "minLength", "maxLength"),
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("minProperties", "maxProperties"),
    ),
}
_MAX_STEPS = 4096  # a schema may refer to itself


@dataclass(frozen=True)
class Alternative:
    """A value of one type that fits all of some schemas, which hold no references or unions."""

    type: str | None  # None for any
    parts: tuple[Schema, ...] = ()

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    @property
    def constants(self) -> list[Any] | None:
        """The only values that it allows, if it lists them."""
        enums = [*([value] for value in self.all("const")), *self.all("enum")]
        if not enums:
            return None
        values = (value for value in enums[0] if self.type in _types_of(value))
        return [value for value in values if all(value in enum for enum in enums[1:])]

    def value_schema(self, key: str | None) -> Schema:
        """What an object's value may be under `key`, or under a key that is not listed."""
        return {"allOf": [_value_schema(part, key) for part in self.parts]}


def json_type(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def parameter_types(key: str, tool: Schema) -> set[str | None]:
    return {
        value.type
        for arguments in alternatives(tool, tool)
        for value in alternatives(arguments.value_schema(key), tool)
    }


def alternatives(schema: Any, root: Schema) -> list[Alternative]:
    """Unfolds references, unions and lists of types. The schema need not be a valid one."""
    found = list[Alternative]()
    pending: list[tuple[list[Any], tuple[Schema, ...]]] = [([schema], ())]
    for _ in range(_MAX_STEPS):
        if not pending:
            return found
        todo, parts = pending.pop()
        match todo:
            case []:
                found += (Alternative(type_, parts) for type_ in _common_types(parts))
            case [False, *_]:
                pass
            case [{"$ref": str(pointer), **rest}, *others]:
                pending.append(([rest, _resolve(pointer, root), *others], parts))
            case [{"allOf": list(inner), **rest}, *others]:
                pending.append(([rest, *inner, *others], parts))
            case [{"anyOf": list(inner), **rest} | {"oneOf": list(inner), **rest}, *others]:
                pending += (([rest, each, *others], parts) for each in reversed(inner))
            case [first, *others]:
                is_new = first and isinstance(first, dict) and first not in parts
                pending.append((others, (*parts, first) if is_new else parts))
    return [Alternative(None, (schema,))]


def _common_types(parts: tuple[Schema, ...]) -> list[str | None]:
    allowed = list[set[str]]()
    for part in parts:
        if isinstance(named := part.get("type"), str | list):
            names = [named] if isinstance(named, str) else named
            names = [*names, "integer"] if "number" in names else names
            allowed.append({name for name in ALL_TYPES if name in names})
        if isinstance(values := [part["const"]] if "const" in part else part.get("enum"), list):
            allowed.append({name for value in values for name in _types_of(value)})
    if not allowed:  # a schema that has only `properties`, say, is meant for an object
        meant = {
            t for t, words in KEYWORDS.items() for p in parts if not p.keys().isdisjoint(words)
        }
        if not meant:
            return [None]
        allowed.append(meant)
    common = set.intersection(*allowed)
    return [t for t in ALL_TYPES if t in common and not (t == "integer" and "number" in common)]


def _types_of(value: Any) -> tuple[str, ...]:
    return ("integer", "number") if type(value) is int else (json_type(value),)


def _value_schema(part: Schema, key: str | None) -> Any:
    listed, patterns = part.get("properties"), part.get("patternProperties")
    if isinstance(listed, dict) and key in listed:
        return listed[key]
    other = part.get("additionalProperties", True)
    # A client's regex is never run here, so any of the patterns may be the one.
    return {"anyOf": list(patterns.values())} if patterns and isinstance(patterns, dict) else other


def _resolve(pointer: str, root: Schema) -> Any:
    target: Any = root
    for escaped in unquote(pointer).split("/")[1:]:
        target = dict(enumerate(target)) if isinstance(target, list) else target
        name = escaped.replace("~1", "/").replace("~0", "~")
        children = target.items() if isinstance(target, dict) else ()
        target = next((child for key, child in children if str(key) == name), None)
    return target
