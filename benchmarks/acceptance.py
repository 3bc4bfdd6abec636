"""A head's tokens a step at (6,10,60) with no n-gram help, and what sharing the noise adds.

From the repository root: python benchmarks/acceptance.py PROMPTS.jsonl [HEAD]
"""

import sys
from pathlib import Path
from unittest import mock

import torch

from outrider.cli.bench.prompts import read_prompts
from outrider.cluster import Engine
from outrider.workers.drafters import Roots
from outrider.workers.runner import draft_runner

FLAGS = {
    "speculative_num_steps": 6,
    "speculative_eagle_topk": 10,
    "speculative_num_draft_tokens": 60,
    "speculative_ngram_merge": "off",
    "max_running_requests": 80,
    "max_total_tokens": 60_000,
    "disable_cuda_graph": True,  # so that the drafter can be changed between runs
}


def accept_length(results: list[dict]) -> float:
    counts = [result["meta_info"] for result in results]
    return sum(c["completion_tokens"] for c in counts) / sum(c["spec_verify_ct"] for c in counts)


def tokens_a_step(engine: Engine, chats: list, temperature: float) -> float:
    common = {"temperature": temperature, "max_new_tokens": 256}
    params = [common | {"sampling_seed": seed} for seed in range(len(chats))]
    return accept_length(engine.chat(chats, params))


def without_noise(*fields: object) -> Roots:
    roots = Roots(*fields)
    greedy = roots.sampling._replace(temperatures=torch.zeros_like(roots.sampling.temperatures))
    return Roots(**vars(roots) | {"sampling": greedy})


def main(path: str, head: str | None = None) -> None:
    engine, chats = Engine(speculative_draft_model_path=head, **FLAGS), read_prompts(Path(path))
    print(f"greedy: {tokens_a_step(engine, chats, 0):.2f}")
    print(f"temperature 1: {tokens_a_step(engine, chats, 1):.2f}")
    with mock.patch.object(draft_runner, "Roots", without_noise):
        print(f"the same, drafted without the noise: {tokens_a_step(engine, chats, 1):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
