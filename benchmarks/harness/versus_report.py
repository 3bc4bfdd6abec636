"""The table and the chart of Outrider's results beside SGLang's."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from matplotlib.figure import Figure

from harness.versus_cases import CASES
from outrider.cli.bench.report import table

ENGINES = ("Outrider", "SGLang")
IN_MEAN = ("8b", "fp8", "moe")  # the traffic without speculation

Result = dict[str, Any]
Pairs = dict[tuple[str, str], tuple[Result, Result]]  # by case and workload


def pair_up(results: Sequence[Result]) -> Pairs:
    """A later result replaces an earlier one. An engine that has none gets an empty one."""
    last = {(r["case"], r["workload"], r["engine"]): r for r in results if "tokens/s" in r}
    return {
        (case, load): (
            last.get((case, load, ENGINES[0]), {}),
            last.get((case, load, ENGINES[1]), {}),
        )
        for case in CASES
        for load in CASES[case].workloads
        if any((case, load, engine) in last for engine in ENGINES)
    }


def ratios(pairs: Pairs) -> dict[tuple[str, str], float]:
    return {key: a["tokens/s"] / b["tokens/s"] for key, (a, b) in pairs.items() if a and b}


def summary(pairs: Pairs) -> str:
    def both(pair: tuple[Result, Result], name: str, digits: int) -> str:
        return " / ".join(f"{each[name]:,.{digits}f}" if name in each else "-" for each in pair)

    by_key = ratios(pairs)
    rows = [
        {
            "case": key[0],
            "workload": key[1],
            "tokens/s": both(pair, "tokens/s", 0),
            "ratio": by_key.get(key),
            "first token, ms": both(pair, "first token, ms", 0),
            "later tokens, ms": both(pair, "between tokens, ms", 2),
        }
        for key, pair in pairs.items()
    ]
    return f"Cells are {' / '.join(ENGINES)}.\n{table(rows)}\n{_mean(pairs)}" if rows else ""


def draw(pairs: Pairs, path: Path) -> None:
    by_key = ratios(pairs)
    figure = Figure(figsize=(8, 1.1 + 0.27 * len(by_key)), layout="constrained")
    axes, ticks, place = figure.subplots(), {}, 0.0
    for number, (name, case) in enumerate(CASES.items()):
        if own := {load: ratio for (each, load), ratio in by_key.items() if each == name}:
            places = [place + 1 + row for row in range(len(own))]
            label = {"fontweight": "bold", "va": "center", "backgroundcolor": "white"}
            axes.text(0.01, place, case.title, fontsize=9, **label)
            bars = axes.barh(places, list(own.values()), height=0.75, color=f"C{number}")
            axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=9, backgroundcolor="white")  # noqa: RUF001
            ticks |= dict(zip(places, own, strict=True))
            place = places[-1] + 1.4
    axes.axvline(1, color="black", linewidth=1, linestyle="--")
    axes.set_yticks(list(ticks), list(ticks.values()), fontsize=9)
    axes.set(xlim=(0, 1.1 * max(1, *by_key.values())), ylim=(place - 0.6, -0.7))
    axes.set_xlabel("Outrider's tokens/s as a multiple of SGLang's")
    axes.set_title(_mean(pairs), fontsize=10)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def _mean(pairs: Pairs) -> str:
    if not (plain := [ratio for (case, _), ratio in ratios(pairs).items() if case in IN_MEAN]):
        return ""
    subject = f"{len(plain)} workloads of Llama and Qwen3 without speculation"
    return f"Geometric mean of {subject}: {geometric_mean(plain):.2f}"
