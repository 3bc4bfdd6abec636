"""Builds one validated llguidance grammar from a request's schema, regex, EBNF and tools."""

import json
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from outrider.cluster.frontend.parsers.reasoning import ReasoningState
from outrider.cluster.frontend.structured_output.enforceable import enforceable
from outrider.cluster.frontend.structured_output.json_schema import Keyword, RewrittenSchema
from outrider.cluster.frontend.structured_output.lark import Lark, quote
from outrider.cluster.frontend.structured_output.tool_calls import (
    ToolCallConstraint,
    answer_rule,
    call_rule,
)
from outrider.cluster.frontend.structured_output.validator import GrammarValidator
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.text.llguidance import load_ll_tokenizer
from outrider.configs.text.reasoning_formats import ReasoningFormat

MAX_GRAMMAR_CHARACTERS = 2**18
_VALIDATION_CACHE_SIZE = 128
_SCHEMA_CACHE_SIZE = 512  # a request may have a hundred tools
# No space comes before: a model that began its answer with one would then be forced to think.
_BEFORE_THOUGHT, _AFTER_THOUGHT = r"/\n{1,4}/", r"/[ \n\r\t]{1,8}/"


class Grammar(NamedTuple):
    text: str | None  # None if nothing is constrained
    not_enforced: tuple[str, ...] = ()  # each names a schema, a keyword and its place


class GrammarBuilder:
    def __init__(
        self, folder: Path, vocab_size: int, end_tokens: frozenset[int], tokenizer: Tokenizer
    ) -> None:
        self._ll_tokenizer = load_ll_tokenizer(folder, vocab_size, end_tokens)
        self._tokenizer = tokenizer
        error_in = GrammarValidator(folder, vocab_size, end_tokens).error_in
        self._error_in = lru_cache(_VALIDATION_CACHE_SIZE)(error_in)
        self._enforceable = lru_cache(_SCHEMA_CACHE_SIZE)(
            lambda text: enforceable(json.loads(text), error_in)
        )

    def grammar(
        self,
        params: SamplingParams,
        tools: ToolCallConstraint | None,
        reasoning: ReasoningState,
        reasoning_format: ReasoningFormat,
        is_strict: bool = False,
    ) -> Grammar:
        """`is_strict` refuses a `json_schema` that cannot be enforced in full."""
        sources = params.constraints
        if not (sources or tools):
            return Grammar(None)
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
        tags = (*reasoning_format.tags, *(tools.fmt.tags if tools else ()))
        lark, not_enforced = Lark(tags, self._special_token), list[str]()
        lead = "" if reasoning == "off" else lark.literal(reasoning_format.before_answer)
        try:
            body = self._body(lark, sources, is_strict, not_enforced) if sources else None
            answer = f"{lead} {body}"
            if tools:
                calls = [self._call(lark, tools, name, not_enforced) for name in tools.schemas]
                answer = answer_rule(lark, tools, calls, body, lead)
        except RequestError:
            raise
        except Exception as error:  # the converter of EBNF raises bare ones
            raise RequestError(f"{what} is not valid: {error}") from None
        # Otherwise llguidance forces that token as the text's spelling, and then rejects it.
        spells_token = self._tokenizer.contains_added_token(whole.replace("\\", ""))
        header = '%llguidance {"no_forcing": true}\n' if spells_token else ""
        thought = self._thought(lark, reasoning, reasoning_format)
        grammar = lark.grammar(f"{thought} {lark.rule(answer)}", header)
        if cause := self._error_in(grammar):
            raise RequestError(f"{what} is not valid or not supported: {cause[:1000]}")
        return Grammar(grammar, tuple(not_enforced))

    def _body(
        self, lark: Lark, sources: dict[str, Any], is_strict: bool, not_enforced: list[str]
    ) -> str:
        ((kind, source),) = sources.items()
        if kind == "json_schema":
            rewritten = self._rewritten(source)
            not_enforced += _notes(kind, rewritten.not_enforced, is_strict)
            return lark.json(rewritten.schema)
        # As in SGLang, a regex's digits and word characters are ASCII's.
        text = any_to_lark(source) if kind == "ebnf" else f"start: /{regex_to_lark(source, 'dw')}/"
        lark.parts.append({"name": "body", "lark_grammar": text})
        return "@body"

    def _call(
        self, lark: Lark, tools: ToolCallConstraint, name: str, not_enforced: list[str]
    ) -> str:
        try:
            rewritten = self._rewritten(tools.schemas[name])
            rule, left_out = call_rule(lark, tools.fmt, name, rewritten.schema)
        except Exception as error:  # a schema may have any JSON under any keyword
            raise RequestError(f"tools: the parameters of {name} are not valid: {error}") from None
        left_out = rewritten.not_enforced + left_out
        not_enforced += _notes(f"tool {name}", left_out, name in tools.strict)
        return rule

    def _rewritten(self, schema: Any) -> RewrittenSchema:
        return self._enforceable(schema if isinstance(schema, str) else json.dumps(schema))

    def _thought(self, lark: Lark, reasoning: ReasoningState, fmt: ReasoningFormat) -> str:
        """The Lark for the reasoning, which may hold any token but an end of sequence."""
        if reasoning == "off":
            return ""
        start, end = map(self._tokenizer.added_token, (fmt.tags[0], fmt.end))
        if start is None or end is None:
            raise RequestError(
                f"a grammar after reasoning needs {fmt.tags[0]} and {fmt.end} as tokens"
            )
        assert self._ll_tokenizer
        rest = f"<[^{','.join(map(str, [end, *self._ll_tokenizer.eos_tokens]))}]>* <[{end}]> "
        rest += lark.literal(fmt.after_end) or f"{_AFTER_THOUGHT}?"
        if reasoning == "open":
            return rest
        opening = f"<[{start}]> {lark.literal(fmt.start.removeprefix(fmt.tags[0]))}"
        return f"({_BEFORE_THOUGHT}? {opening} {rest})?"

    def _special_token(self, text: str) -> int | None:
        assert self._ll_tokenizer
        token = self._tokenizer.added_token(text)
        return token if token is not None and self._ll_tokenizer.is_special_token(token) else None


def any_of(choices: list[str]) -> str:
    """The EBNF that matches exactly one of `choices`."""
    return "start: " + " | ".join(map(quote, choices))


def _notes(subject: str, keywords: list[Keyword], is_strict: bool) -> list[str]:
    described = list(dict.fromkeys(map(str, keywords)))
    if described and is_strict:
        raise RequestError(
            f"{subject} is strict, but this cannot be enforced: {'; '.join(described)[:1000]}. "
            "Without strict, the rest of the schema is enforced"
        )
    return [f"{subject}: {each}" for each in described]
