"""Answers a data set of questions on a Ray cluster, with an `Engine` in each Ray Data actor.

    python examples/ray_data.py MODEL questions.jsonl answers/ --engines 2

Each line of the input has a `question`. Its line in the output has an `answer` as well.
"""

import argparse

import numpy as np
import ray

from outrider import Engine

Batch = dict[str, np.ndarray]


class Answer:
    def __init__(self, model: str, max_tokens: int) -> None:
        self.engine = Engine(model_path=model)
        self.params = {"temperature": 0, "max_new_tokens": max_tokens}

    def __call__(self, batch: Batch) -> Batch:
        chats = [[{"role": "user", "content": question}] for question in batch["question"]]
        results = self.engine.chat(chats, self.params)
        return batch | {"answer": np.array([result["text"] for result in results], dtype=object)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("input", help="a JSON Lines file, or a folder of them")
    parser.add_argument("output", help="a folder")
    parser.add_argument("--engines", type=int, default=1)
    parser.add_argument("--gpus", type=int, default=1, choices=[0, 1], help="for each engine")
    parser.add_argument("--max-tokens", type=int, default=256)
    args = parser.parse_args()

    ray.init("auto")  # the running cluster, or the one that RAY_ADDRESS names
    answers = ray.data.read_json(args.input, lines=True).map_batches(
        Answer,
        fn_constructor_args=(args.model, args.max_tokens),
        compute=ray.data.ActorPoolStrategy(size=args.engines),
        num_gpus=args.gpus,
        batch_size=1024,  # large, since an engine runs part empty while a batch's last rows finish
    )
    answers.write_json(args.output)


if __name__ == "__main__":
    main()
