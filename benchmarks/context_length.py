"""A drafter's tokens a step against the length of the context, with and without a window.

Each request asks for a summary of one passage. Before it comes a conversation of other passages,
cut to the length. Give Spec-Bench's questions for news articles, or nothing for Python's manual.
From the repository root: python benchmarks/context_length.py [question.jsonl] [DRAFT] [WINDOW ...]
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from acceptance import accept_length

from outrider.cli.bench.report import table
from outrider.cluster import Engine

FLAGS = {
    "speculative_num_steps": 5,
    "speculative_eagle_topk": 4,
    "speculative_num_draft_tokens": 16,
    "speculative_ngram_merge": "off",
    "max_total_tokens": 24_000,
}
PARAMS = {"temperature": 0.7, "max_new_tokens": 96, "ignore_eos": True}
LENGTHS, NUM_REQUESTS, PASSAGE_WORDS = (500, 2000, 7000), 16, 200


def passages(path: str | None) -> Iterator[str]:
    texts = list(topics.values())
    if path:
        questions = map(json.loads, Path(path).read_text().splitlines())
        texts = [each["turns"][0] for each in questions if each["category"] == "summarization"]
    for text in texts:
        if len(words := text.removeprefix("Summarize: ").split()) >= PASSAGE_WORDS:
            yield " ".join(words[:PASSAGE_WORDS])


def turn(passage: str) -> list[dict[str, str]]:
    """A passage's opening stands for its summary."""
    opening = " ".join(passage.split()[: PASSAGE_WORDS // 5])
    return [
        {"role": "user", "content": f"Summarize this text.\n\n{passage}"},
        {"role": "assistant", "content": opening},
    ]


def measure(engine: Engine, texts: list[str]) -> Iterator[tuple[str, float]]:
    questions, others = (
        [turn(text)[:1] for text in texts[:NUM_REQUESTS]],
        iter(texts[NUM_REQUESTS:]),
    )
    params, history = [PARAMS | {"sampling_seed": seed} for seed in range(NUM_REQUESTS)], []

    def length_after(turns: list[dict[str, str]]) -> int:
        result = engine.chat(turns + questions[0], {"max_new_tokens": 1})
        return result["meta_info"]["prompt_tokens"] + PARAMS["max_new_tokens"]

    for length in LENGTHS:
        while length_after(history) < length - 1.5 * PASSAGE_WORDS:
            history += turn(next(others))
        results = engine.chat([history + question for question in questions], params)
        yield f"at {length_after(history)}", accept_length(results)


def main(*arguments: str) -> None:
    texts = list(passages(next((each for each in arguments if each.endswith(".jsonl")), None)))
    others = (each for each in arguments if not (each.isdecimal() or each.endswith(".jsonl")))
    flags, rows = {"speculative_draft_model_path": next(others, None)} | FLAGS, []
    for window in (None, *(int(each) for each in arguments if each.isdecimal())):
        with Engine(speculative_draft_window_size=window, **flags) as engine:
            rows.append({"window": window or "none"} | dict(measure(engine, texts)))
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
