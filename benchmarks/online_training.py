"""The accept length of a drafter that learns, on prompts that it has not seen.

The traffic is German, which the bundled head is poor at, sampled at temperature 0.7. After each
round of it, the trainer gets all the idle time that it can use. Then answers on other topics are
measured, sampled and greedy. With `new`, it starts from no head. From the repository root:

    python benchmarks/online_training.py [NUM_ROUNDS] [new]
"""

import sys
import time
from itertools import cycle, islice, product
from unittest.mock import patch

from acceptance import accept_length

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
FORMS = """Erkläre mir das Thema {}.|Schreibe eine kurze Geschichte zum Thema {}.
|Was sollte ein Kind über das Thema {} wissen?|Nenne drei Fakten zum Thema {}.
|Verfasse einen Brief an einen Freund, in dem es um {} geht.|Warum ist das Thema {} wichtig?"""
TOPICS = """Wetter Musik Brot Eisenbahn Wald Schule Geld Fußball Schlaf Wasser Bücher Urlaub Arbeit
Familie Berge Kaffee Strom Hunde Theater Winter Gesundheit Sprache Autos Gärten Politik Sterne Käse
Freundschaft Brücken Vögel Kino Handel Flüsse Mode Computer Märchen Bienen Städte Tanz Holz Schiffe
Medizin Spiele Feuer Zeit Malerei Inseln Post Landwirtschaft Recht Pilze Uhren Glas Pferde Zeitungen
Burgen Salz Regen Fahrräder Museen"""


def chats_about(topics: list[str]) -> list[list[dict[str, str]]]:
    pairs = product(topics, map(str.strip, FORMS.split("|")))
    return [[{"role": "user", "content": form.format(topic)}] for topic, form in pairs]


def seeded(count: int, first_seed: int, temperature: float) -> list[dict]:
    """With one seed for all, answers would share their noise, and a head could learn that."""
    params = {"temperature": temperature, "max_new_tokens": MAX_TOKENS}
    return [params | {"sampling_seed": first_seed + n} for n in range(count)]


def measure(engine: Engine, chats: list, temperature: float) -> float:
    params = seeded(len(chats), 0, temperature)
    # The trainer learns from any request that speculates, so it is unplugged for these.
    with patch.object(TrainingPlanner, "add"):
        results = engine.chat(chats, params)
    return accept_length(results)


def main(num_rounds: str = "3", start: str = "") -> None:
    topics = TOPICS.split()
    unseen, traffic = chats_about(topics[:6]), cycle(chats_about(topics[6:]))
    flags, rows = dict(FLAGS), []
    if start == "new":  # by its folder, the default model does not get the bundled head
        flags["model_path"] = str(
            hub.fetch(hub.Origin(flags["model_path"]), ["*.json", "*.safetensors"], None)
        )
    with Engine(**flags) as engine:
        began = time.monotonic()
        for number in range(int(num_rounds) + 1):
            if number:
                params = seeded(ROUND_SIZE, number * ROUND_SIZE, 0.7)
                engine.chat([*islice(traffic, ROUND_SIZE)], params)
            stats = engine.train_draft()
            rows.append(
                {"requests": number * ROUND_SIZE, "seconds": round(time.monotonic() - began)}
                | {"training steps": stats["steps"], "swaps": stats["swaps"]}
                | {"sampled": measure(engine, unseen, 0.7), "greedy": measure(engine, unseen, 0)}
            )
    print(table(rows))


if __name__ == "__main__":
    main(*sys.argv[1:])
