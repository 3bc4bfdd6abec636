"""A JSON Lines file that gets each result at once, so that a run that is cut short loses none."""

import json
from pathlib import Path

from outrider.cli.bench.timing import Row


def record(path: Path, row: Row) -> None:
    known = {name: value for name, value in row.items() if value is not None}
    with path.open("a") as file:
        print(json.dumps(known), file=file)
    cells = (f"{k}: {round(v, 2) if isinstance(v, float) else v}" for k, v in known.items())
    print(" | ".join(cell for cell in cells if "p99" not in cell), flush=True)


def read_results(path: Path) -> list[Row]:
    return list(map(json.loads, path.read_text().splitlines()))
