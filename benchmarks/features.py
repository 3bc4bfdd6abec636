"""What a feature of one request, or of all 64, adds to a step on the Llama-3.1-8B shape.

On a GPU, from the repository root: python benchmarks/features.py [MODEL_SHAPE [STEPS,TOP_K,NODES]]
It borrows SmolLM2's tokenizer, so a mask is worked out over 49,152 tokens and not 128,256.
"""

import json
import random
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from outrider.cli.bench.report import table
from outrider.cluster.core.gc_freeze import frozen_heap
from outrider.cluster.core.inproc_client import InprocClient
from outrider.configs.checkpoint import hub
from outrider.configs.engine import resolve
from outrider.configs.sampling_params import ReturnParams, SamplingParams
from outrider.configs.settings import DEFAULT_MODEL, Settings
from outrider.workers.model_loader import detect_hardware

NUM_ROWS, PROMPT_LENGTH, NUM_WARM_STEPS, NUM_STEPS, NUM_PASSES = 64, 128, 16, 48, 3
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "is_new": {"type": "boolean"}},
    "required": ["name", "is_new"],
    "additionalProperties": False,
}
FREE = {"ignore_eos": True}
SAMPLED = FREE | {"temperature": 1}


class Case(NamedTuple):
    params: dict[str, Any]
    return_params: ReturnParams = ReturnParams()
    is_for_all: bool = False


CASES = {
    "none": Case(FREE),
    "one has a JSON schema": Case(
        {"json_schema": {"type": "array", "items": RECORD, "minItems": 500}}
    ),
    "one has penalties": Case(FREE | {"repetition_penalty": 1.1, "presence_penalty": 0.5}),
    "one has 5 top logprobs": Case(FREE, ReturnParams(return_logprob=True, top_logprobs_num=5)),
    "all have logprobs": Case(FREE, ReturnParams(return_logprob=True), True),
    "all sample": Case(SAMPLED, is_for_all=True),
    "all sample with top-p": Case(SAMPLED | {"top_p": 0.9}, is_for_all=True),
    "all sample with top-k and top-p": Case(SAMPLED | {"top_k": 20, "top_p": 0.9}, is_for_all=True),
}


@frozen_heap()
def seconds_a_step(client: InprocClient, case: Case) -> float:
    client.reset()
    rng, completions = random.Random(0), []
    for own, asked, _ in [case] + [case if case.is_for_all else CASES["none"]] * (NUM_ROWS - 1):
        sampling = SamplingParams(**{"max_new_tokens": 2000, "temperature": 0} | own)
        prompt = rng.choices(range(256), k=PROMPT_LENGTH)
        completions += client.input_processor.process_choices(prompt, sampling, asked)
        client.add_request(completions[-1])
    while min(completion.num_verify_steps for completion in completions) < NUM_WARM_STEPS:
        client.step()
    start = time.perf_counter()
    for _ in range(NUM_STEPS):
        client.step()
    seconds = time.perf_counter() - start
    assert not any(completion.finish_reason for completion in completions)
    return seconds / NUM_STEPS


def main(shape: str = "configs/shapes/llama-3.1-8b", tree_shape: str = "3,1,4") -> None:
    depth, topk, size = map(int, tree_shape.split(","))
    with tempfile.TemporaryDirectory() as folder:
        lender = hub.fetch(hub.Origin(DEFAULT_MODEL), hub.METADATA_FILES, None)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(lender / name, folder)
        config = json.loads(Path(shape, "config.json").read_text()) | {"eos_token_id": 2}
        Path(folder, "config.json").write_text(json.dumps(config))
        settings = Settings(
            model_path=folder,
            load_format="dummy",
            max_running_requests=NUM_ROWS,
            max_total_tokens=60_000,
            speculative_draft_model_path=f"{shape}-eagle3",
            speculative_num_steps=depth,
            speculative_eagle_topk=topk,
            speculative_num_draft_tokens=size,
        )
        client = InprocClient(resolve(settings, detect_hardware()))
        passes = [
            [seconds_a_step(client, case) for case in CASES.values()] for _ in range(NUM_PASSES)
        ]
    times = [statistics.median(column) for column in zip(*passes, strict=True)]
    rows = [
        {"feature": name, "step, ms": 1000 * seconds, "over none": seconds / times[0]}
        for name, seconds in zip(CASES, times, strict=True)
    ]
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
