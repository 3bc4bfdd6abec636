"""Collects the rules of a grammar in llguidance's Lark, and the JSON schemas that they name."""

import itertools
import json
import re
from collections.abc import Callable, Collection
from typing import Any

from llguidance import LLMatcher

from outrider.cluster.frontend.tool_parameters import Schema

ANY_TEXT = "/(?s:.*)/"
# Bounded, or a model that is refused its favourite token may write white space to the end.
_JSON_OPTIONS: Any = {"whitespace_pattern": r"[ \n\r\t]{1,40}"}

Part = dict[str, Any]  # one of the `grammars` in llguidance's JSON


class Lark:
    def __init__(self, tags: Collection[str], special_token: Callable[[str], int | None]) -> None:
        self._tokens = {tag: id_ for tag in tags if (id_ := special_token(tag)) is not None}
        # Other text stays in one piece, because the lexer does not go back to try a shorter one.
        self._token = re.compile(f"({'|'.join(map(re.escape, self._tokens)) or '(?!)'})")
        self._rules: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # by kind and body
        self._numbers = itertools.count()
        self.parts: list[Part] = []

    def grammar(self, start: str, header: str = "") -> str:
        lark = "\n".join([f"{header}start: {start}", *self._rules])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self.parts]})

    def new_name(self) -> str:
        return f"rule{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")

    def rule(self, body: str, options: str = "") -> str:
        """Returns the name of a rule with this body."""
        if (key := ("rule", body + options)) not in self._names:
            self.define(self._names.setdefault(key, self.new_name()) + options, body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        """Like `rule`, for a body that the lexer matches. Only that may use `&` and `~`."""
        if (key := ("terminal", body)) not in self._names:
            self.define(self._names.setdefault(key, self.new_name().upper()), body)
        return self._names[key]

    def json(self, schema: Schema) -> str:
        if (key := ("json", json.dumps(schema))) not in self._names:
            self.parts.append(json_part(self._names.setdefault(key, self.new_name()), schema))
        return f"@{self._names[key]}"

    def literal(self, text: str) -> str:
        """No string in a grammar matches a special token, so such a tag is written as its id."""
        tokens = ((part, self._tokens.get(part)) for part in self._token.split(text) if part)
        return " ".join(quote(part) if id_ is None else f"<[{id_}]>" for part, id_ in tokens)

    def text_until(self, tag: str, terminal: str = ANY_TEXT, padding: str = "") -> str:
        """A rule for a text that matches `terminal`, and then `padding` and the `tag`."""
        text = self.terminal(f"({terminal}) {quote(padding)}" if padding else terminal)
        if tag in self._tokens:
            return self.rule(f"{text} {self.literal(tag)}")
        return self.rule(f"{text} {quote(tag)}", "[lazy]")  # which wins as soon as it matches


def quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_part(name: str, schema: Schema) -> Part:
    whole = LLMatcher.grammar_from_json_schema(schema, defaults=_JSON_OPTIONS)
    return json.loads(whole)["grammars"][0] | {"name": name}
