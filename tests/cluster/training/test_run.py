"""A draft head learns, with the same losses on several ranks and across a kill."""

import json
import signal
import subprocess
import sys
import time

import pytest
import yaml
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef

from outrider.cli.main import main
from outrider.cluster.training.data import generation
from outrider.workers.training.target import FrozenTarget
from tests.support import tiny
from tests.support.engines import GREEDY, make_engine, output_ids, tokens_a_step
from tests.support.training import BRIEF, SMALL, log_of, words

RUN = f"{SMALL} --num-conversations 48 --epochs 6 --learning-rate 0.006"
# The default families cover the others' layers: MLA, MoE and sliding windows.
SLOW_FAMILIES = (
    "Qwen3_5",
    "DeepseekV3",
    "Qwen3Moe",
    "DeepseekV2",
    "Qwen3_5Moe",
    "Qwen3Next",
    "NemotronH",
)
SLOW_FAMILIES += ("Glm4MoeLite", "MiniMaxM2", "Apertus", "Gemma4", "Gemma4Moe", "GptOss")


def launch(*arguments):
    return subprocess.Popen([sys.executable, "-m", "outrider.cli", *words(*arguments)])


def losses(output):
    return [record["loss"] for record in log_of(output)]


@pytest.fixture(scope="module")
def unbroken(target, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    assert main(words(target, output, RUN)) == 0
    return output


def test_the_head_learns_serves_and_is_never_overwritten(target, unbroken, capsys):
    assert sum(losses(unbroken)[-6:]) < 0.8 * sum(losses(unbroken)[:6])
    assert "held_out_tokens_a_step" in log_of(unbroken)[-1]
    files = ["README.md", "config.json", "model.safetensors", "training.jsonl"]
    assert sorted(path.name for path in unbroken.iterdir()) == files
    _, header, text = (unbroken / "README.md").read_text().split("---\n")
    assert "eagle3" in yaml.safe_load(header)["tags"]
    assert "--num-conversations 48" in text
    assert "held out 1 conversation, " in text
    assert "--save-every" not in text

    tensors = load_file(unbroken / "model.safetensors")
    assert tensors["lm_head.weight"].shape == (65, 48)
    tokens = [index + offset for index, offset in enumerate(tensors["d2t"].tolist())]
    assert tensors["t2d"].nonzero().flatten().tolist() == tokens
    assert len(make_engine(target, unbroken).generate("Hi", GREEDY)["output_ids"]) == 40

    assert main(words(target, unbroken, RUN)) == 1
    assert "already holds" in capsys.readouterr().err


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(f, marks=pytest.mark.slow) if f in SLOW_FAMILIES else f
        for f in tiny.FAMILIES | tiny.HYBRIDS
    ],
)
def test_a_head_for_every_family(tmp_path, monkeypatch, family):
    """As in GLM-4.5 itself, Glm4Moe's attention heads do not divide its hidden size."""
    monkeypatch.setitem(generation._ROUND_SIZES, "cpu", (48, 48))  # one round is the fastest
    sizes = {"hidden_size": 64} if family == "Glm4Moe" else {}
    model, output = tiny.save_target(tmp_path / "model", family, **sizes), tmp_path / "head"
    assert main(words(model, output, RUN + " --draft-vocab-size 260")) == 0
    assert sum(losses(output)[-6:]) < 0.9 * sum(losses(output)[:6])
    plain, drafted = (
        make_engine(model, head).generate(input_ids=tiny.prompts(9, 70), sampling_params=GREEDY)
        for head in (None, output)
    )
    assert output_ids(drafted) == output_ids(plain)
    assert tokens_a_step(drafted) > 1.05


@pytest.mark.slow
def test_replicas_of_two_ranks_follow_one_ranks_loss(target, tmp_path):
    flags = f"{BRIEF} --epochs 6 --learning-rate 0.006"
    assert main(words(target, tmp_path / "one", flags)) == 0
    assert launch(target, tmp_path / "four", f"{flags} --dp-size 2 --tp-size 2").wait(600) == 0
    assert losses(tmp_path / "four") == pytest.approx(losses(tmp_path / "one"), rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--dp-size 2", "--tp-size 2"])
def test_two_ranks_follow_one_ranks_loss(target, unbroken, tmp_path, layout):
    assert launch(target, tmp_path, f"{RUN} --save-every 0 {layout}").wait(300) == 0
    assert losses(tmp_path) == pytest.approx(losses(unbroken), rel=2e-3)


@pytest.mark.slow
def test_a_killed_run_resumes_with_an_unbroken_ones_loss(target, unbroken, tmp_path, capsys):
    for moment in ("corpus-00001.safetensors", "state-1?.safetensors"):
        process = launch(target, tmp_path, f"{RUN} --save-every 0")
        while not any(tmp_path.glob(f"checkpoint/{moment}")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        assert main(words(target, tmp_path, RUN)) == 1
        assert "another train-draft is writing" in capsys.readouterr().err
        process.kill()
        process.wait()

    assert main(words(target, tmp_path, RUN + " --seed 1")) == 1
    assert "whose --seed was 0, and now it is 1" in capsys.readouterr().err
    assert json.loads((tmp_path / "checkpoint/run.json").read_text())["step"] >= 9
    assert main(words(target, tmp_path, RUN)) == 0
    assert losses(tmp_path) == pytest.approx(losses(unbroken), rel=1e-4)


def test_no_features_outlive_their_step(target, tmp_path, monkeypatch):
    features, num_alive, forward = [], [], FrozenTarget.__call__

    def watch(frozen_target, shares):
        num_alive.append(sum(not storage.expired() for storage in features))
        batch = forward(frozen_target, shares)
        features.append(StorageWeakRef(batch.features.untyped_storage()))
        return batch

    monkeypatch.setattr(FrozenTarget, "__call__", watch)
    assert main(words(target, tmp_path, f"{BRIEF} --epochs 8 --save-every 60")) == 0
    assert len(num_alive) > 8
    assert max(num_alive) <= 1  # while held-out batches are scored in a loop
