"""Finds the most of a JSON schema that llguidance compiles, by asking it."""

import json
from collections.abc import Callable
from typing import Any

from outrider.cluster.frontend.structured_output.json_schema import Keyword, RewrittenSchema
from outrider.cluster.frontend.structured_output.lark import json_part
from outrider.cluster.frontend.structured_output.validator import TOO_LARGE, TOO_SLOW

_MAX_TRIES = 64  # the keywords that are still in doubt after so many compilations are left out


def enforceable(schema: Any, error_in: Callable[[str], str]) -> RewrittenSchema:
    """Raises ValueError for a schema that nothing fits, or that is too costly to try again."""

    def compiles(rewritten: RewrittenSchema) -> bool:
        error = error_in(json.dumps({"grammars": [json_part("body", rewritten.schema)]}))
        if error in (TOO_LARGE, TOO_SLOW) or "Unsatisfiable" in error:
            raise ValueError(error)
        return not error

    whole = RewrittenSchema(schema)
    if not whole.doubtful or compiles(whole):
        return whole
    left_out = set(whole.doubtful)
    if not compiles(best := RewrittenSchema(schema, left_out)):
        return best  # whose error is the one to report
    groups: list[list[Keyword]] = _halves(list(dict.fromkeys(whole.doubtful)))
    for _ in range(_MAX_TRIES):
        if not groups:
            break
        group = groups.pop(0)
        if compiles(rewritten := RewrittenSchema(schema, left_out.difference(group))):
            best, left_out = rewritten, left_out.difference(group)
        else:
            groups += _halves(group)
    return best


def _halves(group: list[Keyword]) -> list[list[Keyword]]:
    middle = len(group) // 2
    return [group[:middle], group[middle:]] if middle else []
