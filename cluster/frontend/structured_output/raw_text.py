"""Lark terminals for a string that is written as raw text, with no quotes or escapes."""

import re
from collections.abc import Callable

from llguidance import regex_to_lark

from outrider.cluster.frontend.structured_output.lark import ANY_TEXT, quote
from outrider.cluster.frontend.structured_output.string_formats import STANDARD_FORMATS
from outrider.cluster.frontend.tool_parameters import Alternative

_REGEX_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|.", re.DOTALL)
# llguidance sees at once that its negation is empty. For any text, it would have to search through
# every length that a `maxLength` allows, and it gives up in the middle of an answer.
ANY_BYTES = r"(~/[^\s\S]/)"


def string_terminal(string: Alternative, report: Callable[[str], None]) -> str:
    """`report` is given each keyword that the terminal does not enforce."""
    terms = [regex(STANDARD_FORMATS[name]) for name in string.all("format")]
    terms += (search_terminal(pattern, report) for pattern in string.all("pattern"))
    terms += (f"/(?s:.{{{int(least)},}})/" for least in string.all("minLength"))
    terms += (f"/(?s:.{{0,{int(most)}}})/" for most in string.all("maxLength"))
    if (constants := string.constants) is not None:
        terms.append(f"({' | '.join(map(quote, constants))})")
    return " & ".join(terms) or ANY_TEXT


def without(terminal: str, tag: str) -> str:
    """The texts that do not hold `tag`. The fastest masks are of any text, so that stays so."""
    if terminal == ANY_TEXT:
        return terminal
    return f"({terminal}) & ~({ANY_TEXT} {quote(tag)} {ANY_BYTES})"


def search_terminal(pattern: str, report: Callable[[str], None]) -> str:
    """A schema's pattern may match anywhere in a text, and a terminal must match all of it."""
    branches, depth = [list[str]()], 0
    for token in _REGEX_TOKEN.findall(pattern):
        depth += (token == "(") - (token == ")")
        if token == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append(token)
    for branch in branches:
        branch[:] = branch[1:] if branch[:1] == ["^"] else ["(?s:.*)", *branch]
        branch[:] = branch[:-1] if branch[-1:] == ["$"] else [*branch, "(?s:.*)"]
        if "^" in branch or "$" in branch:
            report("pattern")
            return ANY_TEXT
    return regex("|".join(map("".join, branches)))


def regex(source: str) -> str:
    """As in JavaScript, digits and word characters are ASCII's."""
    return f"/(?:{regex_to_lark(source, 'dw')})/"
