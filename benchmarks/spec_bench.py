"""Tokens a step and speed-up for each algorithm on Spec-Bench's six tasks, with one stream.

On a GPU, from the repository root, with the folder that eagle_head.py wrote:
python benchmarks/spec_bench.py question.jsonl FOLDER
"""

import json
import sys
import time
from collections import defaultdict
from pathlib import Path

from acceptance import accept_length

from outrider.cluster import Engine

SMALL, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
TASKS = {
    "translation": "translation",
    "summarization": "summary",
    "qa": "QA",
    "math_reasoning": "math",
    "rag": "RAG",
}
EVERY = 5  # of the prompts
SAMPLING = {"temperature": 0, "max_new_tokens": 256}
COMMON = {"max_running_requests": 1, "max_total_tokens": 8192, "disable_radix_cache": True}


def cases(eagle: Path) -> dict[str, dict]:
    """Each plain case comes before those that are compared with it."""
    plain = {"speculative_algorithm": "NONE"}
    merged = {"speculative_num_draft_tokens": 16}
    alone = merged | {"speculative_ngram_merge": "off"}
    with_eagle = alone | {"speculative_draft_model_path": eagle}
    return {
        "plain": plain,
        "EAGLE3, merged": merged,
        "EAGLE3": alone,
        "EAGLE": with_eagle,
        "EAGLE, token map": with_eagle | {"speculative_token_map": eagle / "frequent.pt"},
        "NGRAM": alone | {"speculative_algorithm": "NGRAM"},
        "plain 360M": plain | {"model_path": LARGE},
        "STANDALONE": alone | {"model_path": LARGE, "speculative_draft_model_path": SMALL},
    }


def read_tasks(path: Path) -> dict[str, list]:
    tasks = defaultdict(list)
    for question in map(json.loads, path.read_text().strip().split("\n")[::EVERY]):
        chat = [{"role": "user", "content": question["turns"][0]}]
        tasks[TASKS.get(question["category"], "MT-Bench")].append(chat)
    return tasks


def measure(engine: Engine, chats: list) -> tuple[float, float]:
    """Tokens a step, and tokens a second with the prefill included."""
    start = time.perf_counter()
    results = [engine.chat(chat, SAMPLING) for chat in chats]
    seconds, num_tokens = time.perf_counter() - start, sum(len(r["output_ids"]) for r in results)
    return accept_length(results), num_tokens / seconds


def main(path: Path, eagle: Path) -> None:
    tasks = read_tasks(path)
    print("| algorithm |", " | ".join(tasks), "|")
    for name, flags in cases(eagle).items():
        with Engine(**COMMON | flags) as engine:
            measure(engine, tasks["RAG"][:1])  # warms up
            results = [measure(engine, chats) for chats in tasks.values()]
        if name.startswith("plain"):
            plain = [speed for _, speed in results]
            cells = [f"{speed:,.0f} tokens/s" for speed in plain]
        else:
            pairs = zip(results, plain, strict=True)
            cells = [f"{run:.2f}, {speed / base:.2f}x" for (run, speed), base in pairs]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
