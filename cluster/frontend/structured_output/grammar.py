"""Builds one validated llguidance grammar from a request's schema, regex, EBNF and tools."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from outrider.cluster.frontend.parsers.reasoning import ReasoningState
from outrider.cluster.frontend.structured_output.tagged_arguments import TaggedArguments
from outrider.cluster.frontend.structured_output.validator import GrammarValidator
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.text.llguidance import load_ll_tokenizer
from outrider.configs.text.reasoning_formats import ReasoningFormat
from outrider.configs.text.tool_formats import END_THINK, LLAMA3, THINK, ToolFormat

MAX_GRAMMAR_CHARACTERS = 2**18
_VALIDATION_CACHE_SIZE = 128
# Bounded, or a model that is refused its favourite token may write white space to the end.
_JSON_OPTIONS: Any = {"whitespace_pattern": r"[ \n\r\t]{1,40}"}
_ANY_TEXT = "/(?s:.*)/"
# No space comes before: a model that began its answer with one would then be forced to think.
_BEFORE_THOUGHT, _AFTER_THOUGHT = r"/\n{1,4}/", r"/[ \n\r\t]{1,8}/"

Part = dict[str, Any]  # one of the `grammars` in llguidance's JSON


@dataclass(frozen=True)
class ToolCallConstraint:
    """Tool calls whose arguments must match their schemas."""

    fmt: ToolFormat
    schemas: Mapping[str, dict[str, Any]]  # by name
    is_required: bool
    allows_parallel: bool
    strict: frozenset[str] = frozenset()  # the tools that must be enforced in full, or be refused


class Grammar(NamedTuple):
    text: str | None  # None if nothing is constrained
    not_enforced: tuple[str, ...] = ()  # each names a schema, a keyword and its place


class GrammarBuilder:
    def __init__(
        self, folder: Path, vocab_size: int, end_tokens: frozenset[int], tokenizer: Tokenizer
    ) -> None:
        self._ll_tokenizer = load_ll_tokenizer(folder, vocab_size, end_tokens)
        self._tokenizer = tokenizer
        self._error_in = lru_cache(_VALIDATION_CACHE_SIZE)(
            GrammarValidator(folder, vocab_size, end_tokens).error_in
        )

    def grammar(
        self,
        params: SamplingParams,
        tools: ToolCallConstraint | None,
        reasoning: ReasoningState,
        reasoning_format: ReasoningFormat,
        is_strict: bool = False,
    ) -> Grammar:
        return Grammar(self.build(params, tools, reasoning))

    def build(
        self, params: SamplingParams, tools: ToolCallConstraint | None, reasoning: ReasoningState
    ) -> str | None:
        sources = params.constraints
        if not (sources or tools):
            return None
        if len(sources) > 1:
            raise RequestError(f"give only one of {' and '.join(sources)}")
        what = " with ".join([*sources, *(["tools"] if tools else [])])
        if self._ll_tokenizer is None:
            raise RequestError(f"{what} needs a model with a tokenizer.json and an end token")
        conflicts = {
            "ignore_eos": params.ignore_eos,
            "min_new_tokens (min_tokens)": params.min_new_tokens,
        }
        for name, is_set in conflicts.items():
            if is_set:
                raise RequestError(f"{name} cannot be combined with {what}: it decides the end")
        whole = json.dumps([sources, tools and tools.schemas], ensure_ascii=False)
        if len(whole) > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"{what} is too large: over {MAX_GRAMMAR_CHARACTERS} characters")
        try:
            parts = [_part("body", *source) for source in sources.items()]
            lark = f"start: {self._reasoning(reasoning)} answer\nanswer: @body"
            if tools:
                calls, schemas = self._calls(tools, has_body=bool(parts))
                lark = lark.removesuffix("@body") + calls
                parts += (_part(name, "json_schema", schema) for name, schema in schemas.items())
        except RequestError:
            raise
        except Exception as error:  # the converter of EBNF raises bare ones
            raise RequestError(f"{what} is not valid: {error}") from None
        if self._tokenizer.contains_added_token(whole.replace("\\", "")):
            # Otherwise llguidance forces that token as the text's spelling, and then rejects it.
            lark = f'%llguidance {{"no_forcing": true}}\n{lark}'
        grammar = json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})
        if cause := self._error_in(grammar):
            raise RequestError(f"{what} is not valid or not supported: {cause[:1000]}")
        return grammar

    def _reasoning(self, reasoning: ReasoningState) -> str:
        """The Lark for the reasoning, which may hold any token but an end of sequence."""
        if reasoning == "off":
            return ""
        start, end = map(self._tokenizer.added_token, (THINK, END_THINK))
        if start is None or end is None:
            raise RequestError(f"a grammar after reasoning needs {THINK} and {END_THINK} as tokens")
        assert self._ll_tokenizer
        rest = f"<[^{','.join(map(str, [end, *self._ll_tokenizer.eos_tokens]))}]>* <[{end}]>"
        rest += f" {_AFTER_THOUGHT}?"
        return rest if reasoning == "open" else f"({_BEFORE_THOUGHT}? <[{start}]> {rest})?"

    def _calls(self, tools: ToolCallConstraint, has_body: bool) -> tuple[str, dict[str, Any]]:
        """The right side of `answer` with its rules, and the JSON schemas that they name."""
        fmt, literal = tools.fmt, partial(self._literal, tools.fmt)
        if fmt.parameters:
            tagged = TaggedArguments(fmt.parameters, literal)
            arguments = [tagged.of_tool(*tool) for tool in tools.schemas.items()]
            rules, schemas = tagged.rules, tagged.json_schemas
        else:
            schemas = {f"tool{n}": schema for n, schema in enumerate(tools.schemas.values())}
            arguments, rules = [f"@{name}" for name in schemas], ""
        end = literal(fmt.after_arguments)
        calls = " | ".join(
            f"{literal(fmt.before_name + name + fmt.after_name)} {own} {end}"
            for name, own in zip(tools.schemas, arguments, strict=True)
        )
        more = (
            f"({literal(fmt.separator)} call)*"
            if tools.allows_parallel and fmt.separator is not None
            else ""
        )
        rules += f"\ncalls: call {more} {literal(fmt.end)}\ncall: {calls}"
        return self._around_calls(tools, has_body) + rules, schemas

    def _around_calls(self, tools: ToolCallConstraint, has_body: bool) -> str:
        """What an answer may be, given the rule `calls`."""
        fmt, literal = tools.fmt, partial(self._literal, tools.fmt)
        start = "" if fmt is LLAMA3 else literal(fmt.start)
        if tools.is_required:
            return f"{start} calls"
        if has_body:
            return f"@body | {start} calls"
        if fmt is LLAMA3:
            return rf"/\s*[^{{\s](?s:.*)/ | ({literal(fmt.start)})? calls"
        if self._special(fmt.start):
            return f"{_ANY_TEXT} ({start} calls)?"
        # The lazy rule wins as soon as it matches.
        return f"{_ANY_TEXT} | lead calls\nlead[lazy]: {_ANY_TEXT} {start}"

    def _literal(self, fmt: ToolFormat, text: str) -> str:
        parts = re.split(f"({'|'.join(map(re.escape, fmt.tags))})", text)
        return " ".join(self._special(part) or _quote(part) for part in parts if part)

    def _special(self, text: str) -> str | None:
        """The Lark for `text` if it is a special token, which no string in a grammar matches."""
        assert self._ll_tokenizer
        token = self._tokenizer.added_token(text)
        is_special = token is not None and self._ll_tokenizer.is_special_token(token)
        return f"<[{token}]>" if is_special else None


def any_of(choices: list[str]) -> str:
    """The EBNF that matches exactly one of `choices`."""
    return "start: " + " | ".join(map(_quote, choices))


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _part(name: str, kind: str, source: Any) -> Part:
    if kind == "ebnf":
        return {"name": name, "lark_grammar": any_to_lark(source)}
    if kind == "regex":  # as in SGLang, digits and word characters are ASCII's
        return {"name": name, "lark_grammar": f"start: /{regex_to_lark(source, 'dw')}/"}
    whole = LLMatcher.grammar_from_json_schema(source, defaults=_JSON_OPTIONS)
    return json.loads(whole)["grammars"][0] | {"name": name}
