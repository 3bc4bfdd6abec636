"""Self-tuning with and without the node budget, on predictable, unpredictable and mixed traffic.

From the repository root: python benchmarks/node_budget.py [STREAMS [MODEL DRAFT [ANSWERS]]]
Each stream is timed for ANSWERS answers. The default of 3 lasts only a second or two on a GPU.
"""

import json
import sys
import time

from outrider.cli.bench.report import table
from outrider.cluster.core.inproc_client import InprocClient
from outrider.cluster.scheduler.speculation.tuner import TreeShapeTuner
from outrider.configs.engine import resolve
from outrider.configs.sampling_params import SamplingParams
from outrider.configs.settings import Settings
from outrider.configs.speculative.tree_shape import TreeShapeSet
from outrider.workers.model_loader import detect_hardware

FLAGS: dict[str, object] = {"speculative_node_budget": True}
TOPICS = ("tides", "bread", "chess", "rivers", "glass", "bees", "trains", "maps", "salt", "kites")
PREDICTABLE = ("List ten facts about {}. Start each with its number.", 0.0)
UNPREDICTABLE = ("Write a strange poem about {}.", 1.3)
# Most of the answer is in the prompt, as when an agent edits a file.
EDIT = (
    """Rename `items` to `{}` in this code, and give all of the code again.

```python
def summarize(path, limit=10):
    with open(path, encoding="utf-8") as file:
        items = [json.loads(line) for line in file if line.strip()]
    if not items:
        raise ValueError("the file holds no records")
    totals = collections.Counter()
    for record in items:
        totals[record["region"]] += record["price"] * record["quantity"]
    report = []
    for region, total in totals.most_common(limit):
        share = round(100 * total / sum(totals.values()), 1)
        report.append((region, total, share))
    logging.info("Read %d records from %s", len(items), path)
    return sorted(report, key=lambda row: row[0].lower())
```""",
    0.0,
)
TRAFFIC = {
    "mixed": (PREDICTABLE, UNPREDICTABLE),
    "predictable": (PREDICTABLE,),
    "unpredictable": (UNPREDICTABLE,),
    "mixed, with edits": (EDIT, UNPREDICTABLE),
}
ANSWER_TOKENS = 160
# In answers for each stream. The warm-up lets self-tuning settle, and puts the streams out of step.
WARM_UP = 1
# A GPU runs one step of each turn in the other engine's time, so its turns are long.
STEPS_IN_A_TURN = {"cpu": 1, "cuda": 16}


class Run:
    """One engine's streams. Each sends another request of its kind when the last one ends."""

    def __init__(self, client: InprocClient, kinds: tuple) -> None:
        self._client, self._kinds, self._seeds = client, kinds, {}
        self.num_tokens, self.num_trees, self.seconds = 0, 0, 0.0
        for seed in range(client.config.max_running_requests):
            self._send(seed)

    def take_turn(self) -> None:
        client, start = self._client, time.perf_counter()
        # Or self-tuning would count the other engine's turn as host time, and fill it with nodes.
        client.core._busy_since = time.thread_time()
        for _ in range(STEPS_IN_A_TURN[client.config.device]):
            for state in client.step():
                self.num_trees += 1
                self.num_tokens += state.accept_lengths[-1]
                if state.finish_reason:
                    self._send(self._seeds.pop(state.id) + client.config.max_running_requests)
        self.seconds += time.perf_counter() - start

    def _send(self, seed: int) -> None:
        processor, num_streams = (
            self._client.input_processor,
            self._client.config.max_running_requests,
        )
        form, temperature = self._kinds[seed % num_streams % len(self._kinds)]
        chat = [{"role": "user", "content": form.format(TOPICS[seed // 2 % len(TOPICS)])}]
        params = SamplingParams(
            temperature=temperature,
            sampling_seed=seed,
            ignore_eos=True,
            max_new_tokens=ANSWER_TOKENS,
        )
        state = processor.process(processor.tokenizer.encode_chat(chat), params)
        self._seeds[state.id] = seed
        self._client.add_request(state)


def take_turns(runs: list[Run], num_tokens: int) -> None:
    """In turns, since a shared machine's speed drifts by more than the runs differ."""
    for run in runs:
        run.num_tokens, run.num_trees, run.seconds = 0, 0, 0.0
    while (behind := min(runs, key=lambda run: run.num_tokens)).num_tokens < num_tokens:
        behind.take_turn()


def main(
    streams: str = "8", model: str | None = None, draft: str | None = None, answers: str = "3"
) -> None:
    round_tokens = ANSWER_TOKENS * int(streams)
    flags = {"max_running_requests": int(streams), "max_total_tokens": 4 * round_tokens}
    if model:
        flags |= {"model_path": model, "speculative_draft_model_path": draft}
    config, rows = resolve(Settings.parse(flags | FLAGS), detect_hardware()), []
    even, budgeted = clients = InprocClient(config), InprocClient(config)
    shapes = {shape: n for shape, n in config.tree_shapes.max_rows.items() if not shape.max_size}
    for name, kinds in TRAFFIC.items():
        even.reset()
        budgeted.reset()
        even.core.coordinator.tuner = TreeShapeTuner(TreeShapeSet(shapes), even.executor.step_costs)
        old, new = runs = [Run(client, kinds) for client in clients]
        for num_rounds in (WARM_UP, int(answers)):
            take_turns(runs, num_rounds * round_tokens)
        speeds = [run.num_tokens / run.seconds for run in runs]
        rows.append(
            {
                "traffic": name,
                "tokens/s, even": speeds[0],
                "with the budget": speeds[1],
                "ratio": speeds[1] / speeds[0],
                "tokens a step, even": old.num_tokens / old.num_trees,
                "with it": new.num_tokens / new.num_trees,
            }
        )
        print(json.dumps(rows[-1]), file=sys.stderr, flush=True)  # in case the run is cut short
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
