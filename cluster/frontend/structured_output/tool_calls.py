"""The grammar of an answer that may hold tool calls."""

from collections.abc import Mapping
from dataclasses import dataclass

from outrider.cluster.frontend.structured_output.bare_key_arguments import BareKeyArguments
from outrider.cluster.frontend.structured_output.json_schema import Keyword
from outrider.cluster.frontend.structured_output.lark import ANY_TEXT, Lark
from outrider.cluster.frontend.structured_output.tagged_arguments import TaggedArguments
from outrider.cluster.frontend.tool_parameters import Schema
from outrider.configs.text.tool_formats import HARMONY, LLAMA3, ToolFormat


@dataclass(frozen=True)
class ToolCallConstraint:
    """Tool calls whose arguments must match their schemas."""

    fmt: ToolFormat
    schemas: Mapping[str, Schema]  # by name
    is_required: bool
    allows_parallel: bool
    strict: frozenset[str] = frozenset()  # the tools that must be enforced in full, or be refused


def call_rule(lark: Lark, fmt: ToolFormat, name: str, tool: Schema) -> tuple[str, list[Keyword]]:
    """One call of a tool whose schema has been rewritten, and what this format cannot enforce."""
    grammar: TaggedArguments | BareKeyArguments | None = None
    if fmt.parameters:
        grammar = TaggedArguments(lark, tool, fmt.parameters)
    elif fmt.quote:
        grammar = BareKeyArguments(lark, tool, fmt.quote)
    arguments = grammar.rule() if grammar else lark.json(tool)
    header = lark.literal(fmt.before_name + name + fmt.after_name)
    if fmt.call_id:
        marker, pattern = fmt.call_id
        call_id = f"({lark.literal(marker)} /{pattern}/)?"
        header = f"{lark.literal(fmt.before_name + name)} {call_id} {lark.literal(fmt.after_name)}"
    rule = f"{header} {arguments} {lark.literal(fmt.after_arguments)}"
    return rule, grammar.not_enforced if grammar else []


def answer_rule(
    lark: Lark, tools: ToolCallConstraint, call_rules: list[str], body: str | None, lead: str
) -> str:
    """`body` is what the content must be, if it is constrained, and `lead` comes before content."""
    fmt, call = tools.fmt, lark.rule(" | ".join(call_rules))
    more = ""
    if tools.allows_parallel and fmt.separator is not None:
        more = f"({lark.literal(fmt.separator)} {call})*"
    # Mistral's first tokenizers put a space before the list.
    opening = f'" "? {lark.literal(fmt.after_start)}' if fmt.after_start else ""
    calls = lark.rule(f"{opening} {call} {more} {lark.literal(fmt.end)}")
    start = "" if fmt is LLAMA3 else lark.literal(fmt.start)
    if tools.is_required:
        return f"{start} {calls}"
    if body or fmt is HARMONY:  # whose header says at once whether a message is a call
        return f"{lead} {body or ANY_TEXT} | {start} {calls}"
    if fmt is LLAMA3:
        return rf"/\s*[^{{\s](?s:.*)/ | ({lark.literal(fmt.start)})? {calls}"
    return f"{ANY_TEXT} | {lark.text_until(fmt.start)} {calls}"
