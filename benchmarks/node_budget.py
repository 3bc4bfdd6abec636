"""Self-tuning with and without the node budget, on predictable, unpredictable and mixed traffic.

From the repository root: python benchmarks/node_budget.py [STREAMS [MODEL DRAFT]]
"""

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
TRAFFIC = {
    "mixed": (PREDICTABLE, UNPREDICTABLE),
    "predictable": (PREDICTABLE,),
    "unpredictable": (UNPREDICTABLE,),
}
MEAN_TOKENS = 160  # a run ends when its streams have so many each, on average
# A GPU runs one step of each turn in the other engine's time, so its turns are long.
STEPS_IN_A_TURN = {"cpu": 1, "cuda": 16}


class Run:
    """One engine's decoding, from when every stream has its first token."""

    def __init__(self, client: InprocClient, kinds: tuple) -> None:
        self._client, self._states, processor = client, [], client.input_processor
        for seed in range(client.config.max_running_requests):
            form, temperature = kinds[seed % len(kinds)]
            chat = [{"role": "user", "content": form.format(TOPICS[seed // 2 % len(TOPICS)])}]
            params = SamplingParams(
                temperature=temperature, sampling_seed=seed, ignore_eos=True, max_new_tokens=None
            )
            self._states.append(processor.process(processor.tokenizer.encode_chat(chat), params))
            client.add_request(self._states[-1])
        while not all(state.tokens for state in self._states):
            client.step()
        self.num_tokens, self.num_trees, self.seconds = 0, 0, 0.0

    def take_turn(self) -> None:
        start, before = time.perf_counter(), sum(len(state.tokens) for state in self._states)
        for _ in range(STEPS_IN_A_TURN[self._client.config.device]):
            self.num_trees += len(self._client.step())
        self.num_tokens += sum(len(state.tokens) for state in self._states) - before
        self.seconds += time.perf_counter() - start


def main(streams: str = "16", model: str | None = None, draft: str | None = None) -> None:
    flags = {
        "max_running_requests": int(streams),
        "max_total_tokens": 4 * MEAN_TOKENS * int(streams),
    }
    if model:
        flags |= {"model_path": model, "speculative_draft_model_path": draft}
    settings, num_tokens = Settings.parse(flags | FLAGS), MEAN_TOKENS * int(streams)
    config, rows = resolve(settings, detect_hardware()), []
    even, budgeted = clients = InprocClient(config), InprocClient(config)
    shapes = {shape: n for shape, n in config.tree_shapes.max_rows.items() if not shape.max_size}
    for name, kinds in TRAFFIC.items():
        even.reset()
        budgeted.reset()
        even.core.coordinator.tuner = TreeShapeTuner(TreeShapeSet(shapes), even.executor.step_costs)
        old, new = runs = [Run(client, kinds) for client in clients]
        # They take turns, since a shared machine's speed drifts by more than the difference.
        while (behind := min(runs, key=lambda run: run.num_tokens)).num_tokens < num_tokens:
            behind.take_turn()
        speeds = [run.num_tokens / run.seconds for run in runs]
        rows.append(
            {"traffic": name, "tokens/s, even": speeds[0], "with the budget": speeds[1]}
            | {
                "ratio": speeds[1] / speeds[0],
                "tokens a step, even": old.num_tokens / old.num_trees,
            }
            | {"with it": new.num_tokens / new.num_trees}
        )
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
