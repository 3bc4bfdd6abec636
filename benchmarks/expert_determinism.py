"""Whether an expert model keeps every bit in any batch and with any draft, at a real width.

The weights and prompts are random. Half of the requests are greedy. `on` runs with
--enable-deterministic-inference, and fails if a bit changes. `off` is the control.

On a GPU, from the repository root: python benchmarks/expert_determinism.py on|off
"""

import random
import sys
from typing import Any

from acceptance import accept_length

from outrider import Engine
from outrider.cli.bench.report import table

FLAGS: dict[str, Any] = {
    "model_path": "configs/shapes/qwen3-30b-a3b",
    "hf_overrides": {"num_hidden_layers": 8},
    "load_format": "dummy",
    "max_running_requests": 64,
    "max_total_tokens": 40_000,
    "context_length": 4096,
}
NUM_TOKENS = 32  # of an answer
PROMPT_LENGTHS = (3, 17, 64, 100, 255, 300, 700, 1500)
WRONG_EVERY = 7  # tokens of a flawed prediction

Results = list[dict[str, Any]]


def generate(
    engine: Engine, prompts: list[list[int]], batch_size: int, predictions: list | None = None
) -> Results:
    params = [
        {"temperature": n // len(PROMPT_LENGTHS) % 2, "sampling_seed": n, "ignore_eos": True}
        | {"max_new_tokens": NUM_TOKENS, "prediction": predictions and predictions[n]}
        for n in range(len(prompts))
    ]
    engine.flush_cache()
    results = []
    for start in range(0, len(prompts), batch_size):
        own = slice(start, start + batch_size)
        results += engine.generate(None, params[own], prompts[own], return_logprob=True)
    return results


def row(name: str, results: Results, expected: Results) -> dict[str, Any]:
    pairs, key = [*zip(results, expected, strict=True)], "output_token_logprobs"
    return {
        "run": name,
        "accept length": accept_length(results),
        "same tokens": sum(a["output_ids"] == b["output_ids"] for a, b in pairs),
        "same bits": sum(a["meta_info"][key] == b["meta_info"][key] for a, b in pairs),
    }


def main(flag: str) -> None:
    flags = FLAGS | {"enable_deterministic_inference": {"on": True, "off": False}[flag]}
    rng, size = random.Random(0), flags["max_running_requests"]
    with Engine(**flags, speculative_algorithm="NONE") as engine:
        tokens = range(engine._client.config.model.vocab_size)
        lengths = (PROMPT_LENGTHS[n % len(PROMPT_LENGTHS)] for n in range(size))
        prompts = [rng.choices(tokens, k=length) for length in lengths]
        expected = generate(engine, prompts, 1)
        rows = [row(f"plain, batch {n}", generate(engine, prompts, n), expected) for n in (7, size)]

    # Random weights accept no real drafter's tokens, so the answers themselves are the drafts.
    right = [result["output_ids"] for result in expected]
    flawed = [
        [token if n % WRONG_EVERY else rng.choice(tokens) for n, token in enumerate(answer, 1)]
        for answer in right
    ]
    with Engine(**flags, speculative_algorithm="NGRAM", speculative_num_draft_tokens=16) as engine:
        for name, batch_size, predictions in [
            ("n-gram", size, None),
            ("right prediction", 1, right),
            ("right prediction", size, right),
            ("flawed prediction", size, flawed),
        ]:
            results = generate(engine, prompts, batch_size, predictions)
            rows.append(row(f"{name}, batch {batch_size}", results, expected))
    print(f"Of {size} answers with the flag {flag}, against plain at batch 1:\n{table(rows)}")
    if flag == "on" and any(own["same bits"] < size for own in rows):
        sys.exit("The flag did not keep every bit")


if __name__ == "__main__":
    main(*sys.argv[1:])
