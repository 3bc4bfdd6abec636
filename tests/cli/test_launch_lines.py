"""docs/switching.md, row by row."""

import re
from pathlib import Path

import pytest
import torch

from outrider.cluster import Engine
from outrider.configs.compat.aliases import ALIASES, COMMAND_LINE_ALIASES, spelling
from outrider.configs.compat.ignored import IGNORED
from outrider.configs.compat.unsupported import UNSUPPORTED
from outrider.configs.compat.vllm import CONVERTERS
from outrider.configs.errors import ConfigError
from tests.support import draft_heads, tiny
from tests.support import mtp as mtp
from tests.support.commands import parse
from tests.support.engines import config_of

PAGE = (Path(__file__).parents[2] / "docs" / "switching.md").read_text()
LINES = re.findall(r"^\| (.+) \| `((?:--model )?TARGET .+)` \| (\w+) (\(.+\)) \|$", PAGE, re.M)


def flags_under(heading):
    rows = PAGE.partition(f"## {heading}")[2].partition("\n## ")[0]
    return set(map(spelling, re.findall(r"`(--?[\w.-]+)", rows)))


@pytest.fixture(scope="module")
def drafts(tmp_path_factory, target, head):
    eagle = draft_heads.DIALECTS["eagle"].save(tmp_path_factory.mktemp("eagle") / "eagle")
    return {"EAGLE": eagle, "EAGLE3": head, "STANDALONE": target}


@pytest.mark.parametrize(
    ("line", "algorithm", "shape"), [r[1:] for r in LINES], ids=[r[0] for r in LINES]
)
def test_a_launch_line_runs(target, families, drafts, tmp_path, caplog, line, algorithm, shape):
    if algorithm == "NEXTN":
        target = mtp.save_with_layer(tmp_path / "model", families["DeepseekV3"])
    torch.save(list(range(200)), tmp_path / "map.pt")
    paths = {"TARGET": target, "DRAFT": drafts.get(algorithm), "MAP": tmp_path / "map.pt"}
    line = re.sub("|".join(paths), lambda name: str(paths[name[0]]), line)
    settings = parse(f"--mem-fraction-static 0.7 --log-level warning --max-total-tokens 999 {line}")
    assert caplog.text.count("Ignoring --") == 1
    with Engine(**settings.model_dump(exclude_unset=True)) as engine:
        config = config_of(engine)
        assert (config.draft.algorithm, str(config.tree_shapes)) == (algorithm, shape)
        params = {"max_new_tokens": 8, "ignore_eos": True}
        assert len(engine.generate(None, params, tiny.prompts(5)[0])["output_ids"]) == 8


def test_the_page_lists_every_flag_of_another_engine():
    assert len(LINES) == len(re.findall("`(--model )?TARGET ", PAGE)) >= 12
    assert flags_under("Accepted") == {*IGNORED, "load_format", "quantization"}
    assert flags_under("Refused") >= UNSUPPORTED.keys()
    other_names = {*ALIASES, *CONVERTERS, *map(spelling, COMMAND_LINE_ALIASES)}
    assert flags_under("Other names") >= other_names


def test_vllms_names_and_its_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hush")
    settings = parse(
        "--max-model-len 9 --gpu-memory-utilization .5 --max-num-seqs 3 --enforce-eager"
    )
    assert settings.model_dump(exclude_unset=True) == {
        "context_length": 9,
        "mem_fraction_static": 0.5,
        "max_running_requests": 3,
        "disable_cuda_graph": True,
    }
    assert parse("--mem-fraction 0.6").mem_fraction_static == 0.6
    assert settings.api_key.get_secret_value() == "hush"
    assert parse("--api-key other").api_key.get_secret_value() == "other"
    assert "hush" not in repr(settings)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"chat_template": "chatml"}, "no template's name"),
        ({"chat_template": "{% for m in messages %}"}, "line 1"),
        ({"tool_call_parser": "hermez"}, "must be one of hermes"),
        ({"reasoning_parser": "qwen"}, "must be one of qwen3"),
        ({"api_key": ""}, "--api-key"),
    ],
)
def test_a_bad_flag_of_the_api(target, values, cause):
    with pytest.raises(ConfigError, match=cause):
        Engine(model_path=str(target), **values)
