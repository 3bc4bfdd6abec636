"""Rewrites a JSON schema into the keywords that llguidance has, and lists what was left out.

What constrains nothing is dropped. A rewritten keyword never allows a value that the original
forbids. Every reference is made to point into `$defs`, so that a part can be compiled alone.
"""

import itertools
import json
from collections.abc import Collection
from typing import Any, NamedTuple

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from outrider.cluster.frontend.structured_output.string_formats import (
    FORMATS,
    FREE_FORMATS,
    STANDARD_FORMATS,
)
from outrider.cluster.frontend.tool_parameters import ALL_TYPES, KEYWORDS, Schema, alternatives

_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}
_LARGEST_BOUND = 9_223 * 10**15  # llguidance computes in 64 bits
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_MAX_DEPENDENCIES = 4  # each doubles the grammar
_MAX_SET_CHOICES = 5  # whose arrangements are listed: 326 of them
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas")
# llguidance takes some uses of these and refuses others.
_DOUBTFUL = frozenset(
    (
        *("oneOf", "pattern", "patternProperties", "propertyNames", "minProperties"),
        *("maxProperties", "maxItems", *KEYWORDS["number"], *_DEPENDENCIES),
    )
)
_KEPT = frozenset(("type", "enum", "const", "x-guidance", *itertools.chain(*KEYWORDS.values())))


class Keyword(NamedTuple):
    """One use of a keyword in a schema."""

    name: str
    place: str  # a JSON pointer

    def __str__(self) -> str:
        return f"{self.name} at {self.place or 'the top'}"


class RewrittenSchema:
    def __init__(self, schema: Any, without: Collection[Keyword] = ()) -> None:
        """It leaves out the `doubtful` keywords that are in `without`."""
        self.not_enforced, self.doubtful = list[Keyword](), list[Keyword]()
        self._original, self._without = schema, without
        self._names: dict[int, str] = {}  # in `$defs`, by the identity of a reference's target
        self._targets: list[tuple[str, Any, str, Any]] = []
        self._dialect = DRAFT202012.detect(schema)
        resolver = Registry().resolver_with_root(self._dialect.create_resource(schema))
        top = self._rewrite(schema, "", resolver)
        # A loop and no recursion, because a chain of references may be long. The list grows.
        definitions = {name: self._rewrite(*target) for name, *target in self._targets}
        self.schema: Schema = top if isinstance(top, dict) else {"allOf": [top]}
        self.schema |= {"$defs": definitions} if definitions else {}

    def _rewrite(self, schema: Any, place: str, resolver: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if place and isinstance(schema.get("$id", schema.get("id")), str):
            resolver = resolver.in_subresource(self._dialect.create_resource(schema))
        schema = _in_latest_draft(self._less_doubtful(schema, place))
        result: Schema = {}
        more = list[Any]()  # schemas that must hold as well
        for name, value in schema.items():
            inner = f"{place}/{name}"
            match name, value:
                case "$ref", str():
                    result |= self._reference(value, place, resolver)
                case "properties" | "patternProperties", dict():
                    result[name] = {
                        key: self._rewrite(each, f"{inner}/{key}", resolver)
                        for key, each in value.items()
                    }
                case "allOf" | "anyOf" | "oneOf" | "prefixItems", list():
                    result[name] = [
                        self._rewrite(each, f"{inner}/{index}", resolver)
                        for index, each in enumerate(value)
                    ]
                case "items" | "additionalProperties", _:
                    result[name] = self._rewrite(value, inner, resolver)
                case "format", _ if str(value) not in STANDARD_FORMATS:
                    more += self._format(schema, place)
                case "format", "date" | "time" | "date-time":  # llguidance allows any 60th second
                    result[name] = value
                    more.append({"pattern": f"^(?:{FORMATS[value]})$"})
                case _, int() | float() if name in _BOUNDS:
                    result |= _bound(name, value)
                case _ if name in _KEPT or name in ("$ref", "allOf", "anyOf", "oneOf"):
                    result[name] = value
                case _ if (exact := self._exact_form(name, schema)) is None:
                    self.not_enforced.append(Keyword(name, place))
                case _ if exact is not True:
                    more.append(self._rewrite(exact, inner, resolver))
        # Last, because the order of the keywords decides the order of an object's properties.
        return {"allOf": [result, *more]} if more else result

    def _less_doubtful(self, schema: Schema, place: str) -> Schema:
        result = dict(schema)
        for name in (name for name in schema if name in _DOUBTFUL):
            self.doubtful.append(keyword := Keyword(name, place))
            if keyword in self._without:
                self.not_enforced.append(keyword)
                value = result.pop(name)
                if name == "oneOf":
                    result["allOf"] = [*result.get("allOf", ()), {"anyOf": value}]
                elif name == "patternProperties":  # or their keys would fall under this
                    result.pop("additionalProperties", None)
        return result

    def _reference(self, reference: str, place: str, resolver: Any) -> Schema:
        try:
            target = resolver.lookup(reference)
        except Unresolvable:
            if reference.startswith("#"):
                raise ValueError(f"{Keyword('$ref', place)} leads nowhere: {reference}") from None
            self.not_enforced.append(Keyword(f"$ref to {reference}", place))  # nothing is fetched
            return {}
        if id(target.contents) not in self._names:
            name = self._names[id(target.contents)] = f"d{len(self._names)}"
            self._targets.append((name, target.contents, reference.lstrip("#"), target.resolver))
        return {"$ref": f"#/$defs/{self._names[id(target.contents)]}"}

    def _format(self, schema: Schema, place: str) -> list[Schema]:
        name, is_string = str(schema["format"]), "string" in str(schema.get("type", "string"))
        # zod makes up a format for each of its checks, and defines it by the patterns beside it.
        has_pattern = any(each.all("pattern") for each in alternatives(schema, self._original))
        if has_pattern or name in FREE_FORMATS or not is_string:
            return []
        if name in FORMATS:
            return [{"pattern": f"^(?:{FORMATS[name]})$"}]
        self.not_enforced.append(Keyword("format", place))
        return []

    def _exact_form(self, name: str, schema: Schema) -> Any:
        """A schema for a keyword that llguidance lacks. True if it is no constraint, or None."""
        match name, schema[name]:
            case "uniqueItems", True if schema.get("maxItems") not in (0, 1):
                return self._arrangements(schema)
            case "propertyNames", names:
                return self._object_with_keys(names)
            case "contentEncoding", "base64" if "pattern" not in schema:
                return {"format": "base64"}
            case "not", negated:
                return _negation(negated)
            case "discriminator", {"propertyName": str(tag)} if "oneOf" in schema:
                return {"required": [tag]}  # which tells the branches apart
            case _, dict(dependencies) if name in _DEPENDENCIES:
                return _conditions(dependencies) if len(dependencies) <= _MAX_DEPENDENCIES else None
            case "unevaluatedProperties" | "unevaluatedItems", rest if rest not in (True, {}):
                return None
            case "if", _ if "then" in schema or "else" in schema:
                return None
            case "contains", _ if schema.get("minContains") != 0 or "maxContains" in schema:
                return None
            case "$dynamicRef" | "$recursiveRef", _:
                return None
        return True  # an annotation, or a keyword that JSON Schema does not define

    def _constants(self, schema: Any) -> list[Any] | None:
        """Every value that a schema allows, if it only lists them."""
        found = list[Any]()
        for each in alternatives(schema, self._original):
            values = each.constants
            if values is None and each.type in ("boolean", "null"):
                values = [True, False] if each.type == "boolean" else [None]
            if values is None:
                return None
            found += values
        return list({json.dumps(value): value for value in found}.values())

    def _arrangements(self, array: Schema) -> Schema | None:
        """A set of a few possible items, as a list of all such sets."""
        choices = None if "prefixItems" in array else self._constants(array.get("items"))
        if choices is None or len(choices) > _MAX_SET_CHOICES or array.get("type") != "array":
            return None
        sizes = range(array.get("minItems", 0), array.get("maxItems", _MAX_SET_CHOICES) + 1)
        orders = (itertools.permutations(choices, size) for size in sizes[: len(choices) + 1])
        return {"enum": list(map(list, itertools.chain(*orders)))}

    def _object_with_keys(self, names: Any) -> Any:
        closed = {"additionalProperties": False}
        if (keys := self._constants(names)) is not None:
            return {"properties": {key: True for key in keys if isinstance(key, str)}} | closed
        match alternatives(names, self._original):
            case [only] if only.type in ("string", None):
                least, most = max(only.all("minLength") or [0]), min(only.all("maxLength") or [""])
                formats = [name for name in only.all("format") if name not in FREE_FORMATS]
                patterns = only.all("pattern") or [f"^(?:{FORMATS.get(n)})$" for n in formats]
                patterns += [f"^(?s:.{{{least},{most}}})$"] if least or most != "" else []
                is_known = only.all("pattern") or all(name in FORMATS for name in formats)
                if is_known and len(patterns) < 2 and not (only.all("not") or only.all("if")):
                    return {"patternProperties": {patterns[0]: True}} | closed if patterns else True
        return None


def _in_latest_draft(schema: Schema) -> Schema:
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = (
            schema["items"],
            schema.get("additionalItems", True),
        )
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if "unevaluatedProperties" in schema and schema.keys().isdisjoint(_APPLICATORS):
        schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties"))
    return schema


def _bound(name: str, value: float) -> Schema:
    """zod bounds a float by the largest that there is."""
    sign = _BOUNDS[name]
    return {name: sign * _LARGEST_BOUND if sign * value > _LARGEST_BOUND else value}


def _negation(schema: Any) -> Any:
    match schema:
        case bool() | dict() if schema in (True, False, {}):
            return schema is False
        case {"type": str(name), **rest} if not rest and name != "integer":
            return {"type": [t for t in ALL_TYPES if t not in (name, "integer")]}
        case {"required": [str(key)], **rest} if not rest:
            return {"type": "object", "properties": {key: False}}
    return None


def _conditions(dependencies: Schema) -> Schema:
    """Each key is absent, or present with what depends on it."""

    def condition(key: str, needed: Any) -> Schema:
        needed = {"required": needed} if isinstance(needed, list) else needed
        return {"anyOf": [{"properties": {key: False}}, {"allOf": [{"required": [key]}, needed]}]}

    return {"allOf": list(itertools.starmap(condition, dependencies.items()))}
