"""The grammar of arguments that are written as tags: strings as raw text, and the rest as JSON."""

from functools import partial
from typing import Any

from outrider.cluster.frontend.structured_output.arguments import ArgumentGrammar, counts, repeated
from outrider.cluster.frontend.structured_output.lark import ANY_TEXT, Lark
from outrider.cluster.frontend.structured_output.raw_text import ANY_BYTES, string_terminal, without
from outrider.cluster.frontend.tool_parameters import KEYWORDS, Alternative, Schema
from outrider.configs.text.tool_formats import ParameterTags

_SCALARS = {
    "null": '"null"',
    "boolean": '"true" | "false"',
    "integer": "/-?(0|[1-9][0-9]*)/",
    "number": r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?/",
}


class TaggedArguments(ArgumentGrammar):
    def __init__(self, lark: Lark, tool: Schema, tags: ParameterTags) -> None:
        super().__init__(lark, tool)
        self._tags = tags

    def rule(self) -> str:
        return f"({' | '.join(map(self._object, self._alternatives(self._tool, '')))})"

    def _object(self, arguments: Alternative) -> str:
        """Its parameters in the schema's order, of which the optional ones may be left out."""
        tags, literal = self._tags, self._lark.literal
        if members := self._members(arguments, ""):
            return " ".join(
                f"({literal(tags.before_key + key + tags.after_key)} "
                f"{self._value(schema, f'/properties/{key}')}){'' if is_required else '?'}"
                for key, schema, is_required in members
            )
        free = " | ".join(
            f"{literal(tags.before_key)} {key} {literal(tags.after_key)} {self._value(schema, '')}"
            for key, schema in self._free_members(arguments, "")
        )
        return (free and repeated(free, *counts(arguments, "Properties"))) or '""'

    def _value(self, schema: Any, place: str) -> str:
        values = self._alternatives(schema, place)
        if any(each.type is None for each in values):
            return self._text(ANY_TEXT)
        report = partial(self._report, place)
        strings = [each for each in values if each.type == "string"]
        texts = [string_terminal(each, report) for each in strings]
        in_json = [each for each in values if each.type != "string"]
        has_free_text = any(each.constants is None for each in strings)
        if has_free_text:
            # The lexer could not tell such a value from a text, so the text's terminal has it.
            for each in (each for each in in_json if each.type in _SCALARS):
                texts.append(_SCALARS[str(each.type)])
                for name in filter(each.all, ("enum", "const", *KEYWORDS.get(str(each.type), ()))):
                    report(name)
            in_json = [each for each in in_json if each.type not in _SCALARS]
        text = ANY_TEXT if ANY_TEXT in texts else " | ".join(texts)
        if has_free_text and in_json:  # the parser reads such a text as a list or an object
            text = rf"({text}) & ~(/\s*[\[{{]/ {ANY_BYTES})"
        choices = [self._text(text)] if texts else []
        if in_json:
            choices.append(f"{self._json(in_json)} {self._lark.literal(self._tags.after_value)}")
        return f"({' | '.join(choices)})"

    def _text(self, terminal: str) -> str:
        closing_tag = self._tags.after_value.strip()
        before, _, after = self._tags.after_value.partition(closing_tag)
        padding = "" if terminal == ANY_TEXT else before
        rule = self._lark.text_until(closing_tag, without(terminal, closing_tag), padding)
        return f"{rule} {self._lark.literal(after)}"
