"""Says for each model in a folder whether Outrider reads its config.json, or what it lacks.

From the repository root: python benchmarks/model_configs.py FOLDER

Each subfolder that has a config.json is a model or a drafter. No weights are needed.
"""

import re
import sys
from dataclasses import replace
from pathlib import Path

from outrider.configs.checkpoint.hub import read_json
from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import (
    ModelConfig,
    parse_checkpoint_config,
    read_model_config,
    text_fields,
)
from outrider.configs.settings import Settings
from outrider.configs.speculative.resolve import find_draft

LLAMA = Path("configs/shapes/llama-3.1-70b")


def refusal(error: ConfigError, folder: Path) -> str:
    cause = re.sub(rf" ?\S*{re.escape(folder.name)}", "", str(error), count=1)
    return f"refused: {cause.lstrip(': ').partition(';')[0]}"


def read_target(folder: Path) -> ModelConfig | str | None:
    """The model, or why it is refused. None for a drafter, which one layer alone also means."""
    try:
        model = read_model_config(folder)
    except ConfigError as error:
        return None if "is a draft" in str(error) else refusal(error, folder)
    return model if model.num_layers > 1 else None


def stand_in(folder: Path) -> ModelConfig:
    """A target of a drafter's sizes, since its own may not be among the models."""
    raw = read_json(folder / "config.json")
    if width := raw.get("backbone_hidden_size"):  # Gemma 4's assistant
        fields = text_fields(raw) | {"hidden_size": width, "num_kv_shared_layers": 0}
        return parse_checkpoint_config(fields, "gemma4_text", folder)
    sizes = {"hidden_size": raw.get("target_hidden_size") or raw.get("hidden_size")}
    sizes |= {"vocab_size": raw.get("vocab_size"), "windows": (None,) * 128}
    return replace(read_model_config(LLAMA), **sizes)


def draft_outcome(folder: Path, targets: list[ModelConfig]) -> str:
    settings = Settings(speculative_draft_model_path=str(folder), load_format="dummy")
    for target in [*targets, stand_in(folder)]:
        try:
            return f"loads: a drafter, {find_draft(settings, target, folder, folder).algorithm}"
        except ConfigError as error:
            cause = refusal(error, folder)
    return cause


def outcome(folder: Path, found: ModelConfig | str | None, targets: list[ModelConfig]) -> str:
    if not isinstance(found, ModelConfig):
        return found or draft_outcome(folder, targets)
    formats = [found.fp8 and "fp8", found.four_bit and found.four_bit.encoding]
    return f"loads: {', '.join([found.family, *filter(None, formats)])}"


def main(root: str) -> None:
    found = {
        path.parent: read_target(path.parent) for path in sorted(Path(root).glob("*/config.json"))
    }
    targets = [each for each in found.values() if isinstance(each, ModelConfig)]
    outcomes = {folder.name: outcome(folder, each, targets) for folder, each in found.items()}
    print("| model | outcome |\n| --- | --- |")
    for name, result in outcomes.items():
        print(f"| {name} | {result} |")
    for kind in ("loads", "refused"):
        print(f"{kind}: {sum(result.startswith(kind) for result in outcomes.values())}")


if __name__ == "__main__":
    main(*sys.argv[1:])
