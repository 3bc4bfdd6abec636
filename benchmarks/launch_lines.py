"""Counts the launch lines that pass `outrider serve --dry-run`, and says why the others do not.

    python benchmarks/launch_lines.py LINES.jsonl [--verbose]

Each record has a `line`: what follows `vllm serve` or `python -m sglang.launch_server`.
"""

import argparse
import contextlib
import io
import json
import re
import shlex
from collections import Counter
from pathlib import Path

from outrider.cli.main import parse_command
from outrider.configs.errors import UnsupportedError

OUTCOMES = PASSED, REFUSED, FAILED = "pass", "refused for a missing feature", "fail otherwise"


def try_line(line: str) -> tuple[str, str]:
    """Returns the outcome, and the error if there is one."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            words = shlex.split(line, comments=True)
            serve, arguments = parse_command(["serve", "--dry-run", *words])
            serve.run(arguments)
    except UnsupportedError as error:
        return REFUSED, str(error)
    except ValueError as error:  # a ConfigError, or an unclosed quote
        return FAILED, str(error)
    except SystemExit:
        return FAILED, printed.getvalue().strip()
    return PASSED, ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", type=Path)
    parser.add_argument("--verbose", action="store_true", help="also print each refused line")
    arguments = parser.parse_args()
    records = filter(str.strip, arguments.lines.read_text(encoding="utf-8-sig").split("\n"))
    outcomes, features = Counter[str](), Counter[str]()
    for line in (json.loads(record)["line"] for record in records):
        outcome, error = try_line(line)
        outcomes[outcome] += 1
        if outcome == REFUSED:
            features.update(re.findall("Outrider has no (.*)", error))
        if outcome == FAILED or (error and arguments.verbose):
            print(f"{outcome}: {line}\n{error}\n")
    for feature, count in features.most_common():
        print(f"{count:4} need {feature}")
    print()
    for outcome in OUTCOMES:
        print(f"{outcomes[outcome]:4} of {outcomes.total()} {outcome}")


if __name__ == "__main__":
    main()
