"""The accept length of a drafter that learns, on prompts that it has not seen.

PROMPTS is JSON Lines with a `prompt` or `turns`. Every tenth is kept for measuring, and the others
are the traffic, sampled at temperature 0.7. After each round of traffic, the trainer gets the idle
time that it can use. With `new`, it starts from no head. From the repository root:

    python benchmarks/online_training.py PROMPTS [NUM_ROUNDS] [new]
"""

import json
import sys
import time
from itertools import cycle, islice
from pathlib import Path
from unittest.mock import patch

from outrider import Engine
from outrider.cli.bench.report import table
from outrider.cluster.scheduler.speculation.online_training import TrainingPlanner
from outrider.configs.checkpoint import hub
from outrider.configs.settings import DEFAULT_MODEL

FLAGS: dict = {
    "model_path": DEFAULT_MODEL,
    "speculative_online_training": True,
    "speculative_online_training_share": 0,
    "speculative_num_steps": 5,
    "speculative_eagle_topk": 4,
    "speculative_num_draft_tokens": 16,
    "speculative_ngram_merge": "off",
}
ROUND_SIZE, MAX_TOKENS = 128, 128


def measure(engine: Engine, chats: list) -> tuple[float, list]:
    params = {"temperature": 0, "max_new_tokens": MAX_TOKENS}
    # The trainer learns from any request that speculates, so it is unplugged for these.
    with patch.object(TrainingPlanner, "add"):
        results = engine.chat(chats, params)
    num_tokens, num_steps = (
        sum(result["meta_info"][key] for result in results)
        for key in ("completion_tokens", "spec_verify_ct")
    )
    return num_tokens / num_steps, [result["output_ids"] for result in results]


def main(path: str, num_rounds: str = "8", start: str = "") -> None:
    records = map(json.loads, Path(path).read_text().splitlines())
    prompts = dict.fromkeys(record.get("prompt") or record["turns"][0] for record in records)
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    unseen, traffic = chats[::10], cycle(chat for n, chat in enumerate(chats) if n % 10)
    flags, rows = dict(FLAGS), []
    if start == "new":  # by its folder, the default model does not get the bundled head
        flags["model_path"] = str(
            hub.fetch(hub.Origin(flags["model_path"]), ["*.json", "*.safetensors"], None)
        )
    with Engine(**flags) as engine:
        began, first_outputs = time.monotonic(), None
        for number in range(int(num_rounds) + 1):
            if number:
                params = {"temperature": 0.7, "max_new_tokens": MAX_TOKENS, "sampling_seed": number}
                engine.chat([*islice(traffic, ROUND_SIZE)], params)
            stats = engine.train_draft()
            accept_length, outputs = measure(engine, unseen)
            first_outputs = first_outputs or outputs
            num_equal = sum(map(list.__eq__, outputs, first_outputs))
            rows.append(
                {"requests": number * ROUND_SIZE, "seconds": round(time.monotonic() - began)}
                | {"training steps": stats["steps"], "swaps": stats["swaps"]}
                | {"tokens a step": accept_length, "same output": f"{num_equal} of {len(unseen)}"}
            )
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
