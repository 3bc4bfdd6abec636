"""What fitting trees to a grammar and the suffix cache gain, on a task that an agent repeats.

Each request asks for one tool call of the same kind, with other arguments. They run one after
another, and those of the first quarter only fill the cache. From the repository root:

    python benchmarks/agent_drafts.py [NUM_REQUESTS]
"""

import json
import random
import sys
from unittest.mock import patch

from acceptance import accept_length

from outrider import Engine
from outrider.cli.bench.report import table
from outrider.workers.sampling import grammar_masks

FLAGS = {
    "speculative_num_steps": 5,
    "speculative_eagle_topk": 4,
    "speculative_num_draft_tokens": 16,
    "dtype": "float32",  # in which no draft may change a token
    "max_running_requests": 1,
    "max_total_tokens": 4096,
}
CACHE_SIZE = 100_000
ARGUMENTS = {
    "customer_name": {"type": "string", "maxLength": 24},
    "destination_city": {"type": "string", "maxLength": 24},
    "number_of_nights": {"type": "integer", "minimum": 1, "maximum": 30},
    "room_category": {"enum": ["standard_double", "junior_suite", "family_apartment"]},
    "send_confirmation_email": {"type": "boolean"},
}
NAMES = ["Ada", "Bruno", "Chen", "Dalia", "Emeka", "Freya", "Goran", "Hana", "Ivan", "Jun"]
CITIES = ["Lima", "Oslo", "Accra", "Hanoi", "Quito", "Perth", "Riga", "Kyoto", "Tunis", "Cork"]


def closed_object(properties: dict) -> dict:
    fixed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **fixed}


def answer(size: int, num_requests: int, has_schema: bool) -> list[dict]:
    call = {"name": {"const": "create_hotel_reservation"}, "arguments": closed_object(ARGUMENTS)}
    params = {"json_schema": json.dumps(closed_object(call))} if has_schema else {}
    params |= {"temperature": 0, "max_new_tokens": 128}
    rng, results = random.Random(0), []
    with Engine(speculative_suffix_cache_size=size, **FLAGS) as engine:
        for _ in range(num_requests):
            name, city, nights = rng.choice(NAMES), rng.choice(CITIES), rng.randint(2, 14)
            task = f"Book {nights} nights in {city} for {name}. Answer with a tool call in JSON."
            results.append(engine.chat([{"role": "user", "content": task}], params))
    return results[num_requests // 4 :]


def compare(runs: dict[str, list[dict]]) -> str:
    rows, expected = [], [result["output_ids"] for result in next(iter(runs.values()))]
    for name, results in runs.items():
        num_equal = sum(r["output_ids"] == ids for r, ids in zip(results, expected, strict=True))
        equal = f"{num_equal} of {len(results)}"
        rows.append({"trees": name, "tokens a step": accept_length(results), "same output": equal})
    return table(rows)


def main(num_requests: str = "20") -> None:
    count = int(num_requests)
    with patch.object(grammar_masks, "_MAX_FITTED_NODES", 0):
        runs = {"the drafter alone": answer(0, count, True)}
    runs["fitted to the grammar"] = answer(0, count, True)
    runs["and the suffix cache"] = answer(CACHE_SIZE, count, True)
    print(f"With a JSON schema:\n{compare(runs)}")
    sizes = {"the drafter alone": 0, "with the suffix cache": CACHE_SIZE}
    print(f"Without:\n{compare({name: answer(n, count, False) for name, n in sizes.items()})}")


if __name__ == "__main__":
    main(*sys.argv[1:])
