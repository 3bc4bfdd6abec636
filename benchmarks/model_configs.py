"""Says for each model in a folder whether Outrider reads its config.json, or what it lacks.

python benchmarks/model_configs.py FOLDER

Each subfolder that has a config.json is a model. No weights are needed.
"""

import sys
from pathlib import Path

from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import read_model_config


def outcome(folder: Path) -> str:
    try:
        model = read_model_config(folder)
    except ConfigError as error:
        cause = str(error).removeprefix(str(folder)).lstrip(": ").partition(";")[0]
        return "a draft" if cause.startswith("is a draft") else f"refused: {cause}"
    formats = [model.fp8 and "fp8", model.four_bit and model.four_bit.encoding]
    return f"loads: {', '.join([model.family, *filter(None, formats)])}"


def main(root: str) -> None:
    folders = sorted(path.parent for path in Path(root).glob("*/config.json"))
    outcomes = {folder.name: outcome(folder) for folder in folders}
    print("| model | outcome |\n| --- | --- |")
    for name, result in outcomes.items():
        print(f"| {name} | {result} |")
    for kind in ("loads", "refused", "a draft"):
        print(f"{kind}: {sum(result.startswith(kind) for result in outcomes.values())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
