import json
import signal
import subprocess
import sys
import time

import pytest
import yaml
from safetensors.torch import load_file

from outrider.cli.main import main
from tests import tiny
from tests.engines import GREEDY, make_engine

SMALL = "--device cpu --dtype float32 --max-answer-tokens 24 --max-length 128 --batch-tokens 256"
RUN = f"{SMALL} --num-conversations 48 --epochs 6 --learning-rate 0.006 --save-every 0"


def words(target, output, flags):
    return ["train-draft", f"--model-path={target}", f"--output={output}", *flags.split()]


def launch(*arguments):
    return subprocess.Popen([sys.executable, "-m", "outrider.cli", *words(*arguments)])


def log_of(output):
    return [json.loads(line) for line in (output / "training.jsonl").read_text().splitlines()]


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

    tensors = load_file(unbroken / "model.safetensors")
    assert tensors["lm_head.weight"].shape == (65, 48)
    tokens = [index + offset for index, offset in enumerate(tensors["d2t"].tolist())]
    assert tensors["t2d"].nonzero().flatten().tolist() == tokens
    assert len(make_engine(target, unbroken).generate("Hi", GREEDY)["output_ids"]) == 40

    assert main(words(target, unbroken, RUN)) == 1
    assert "already holds" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["--dp-size 2", "--tp-size 2"])
def test_two_ranks_follow_one_ranks_loss(target, unbroken, tmp_path, layout):
    assert launch(target, tmp_path, f"{RUN} {layout}").wait(300) == 0
    assert losses(tmp_path) == pytest.approx(losses(unbroken), rel=2e-3)


def test_a_killed_run_resumes_with_an_unbroken_ones_loss(target, unbroken, tmp_path, capsys):
    for moment in ("corpus-00001.safetensors", "state-1?.safetensors"):
        process = launch(target, tmp_path, RUN)
        while not any(tmp_path.glob(f"checkpoint/{moment}")):
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(signal.SIGSTOP)
        assert main(words(target, tmp_path, RUN)) == 1
        assert "another train-draft is writing" in capsys.readouterr().err
        process.kill()
        process.wait()

    assert main(words(target, tmp_path, RUN + " --seed 1")) == 1
    assert "whose --seed was 0, not 1" in capsys.readouterr().err
    assert json.loads((tmp_path / "checkpoint/run.json").read_text())["step"] >= 9
    assert main(words(target, tmp_path, RUN)) == 0
    assert losses(tmp_path) == pytest.approx(losses(unbroken), rel=1e-4)


def test_budgets(target, tmp_path):
    assert main(words(target, tmp_path / "a", f"{SMALL} --train-tokens 2000")) == 0
    before_last, last = (record["tokens"] for record in log_of(tmp_path / "a")[-2:])
    assert before_last < 2000 <= last
    # Spent before the first step, which is then the only one.
    assert main(words(target, tmp_path / "b", f"{SMALL} --minutes 0.0001")) == 0
    assert len(log_of(tmp_path / "b")) == 1


@pytest.mark.parametrize("missing", [["chat_template.jinja"], ["*token*", "chat*"]], ids=str)
def test_a_model_that_cannot_chat_needs_no_data_either(target, tmp_path, missing):
    base = tiny.edited_copy(target, tmp_path / "base")
    for pattern in missing:
        for path in base.glob(pattern):
            path.unlink()
    assert main(words(base, tmp_path / "head", f"{SMALL} --num-conversations 8 --epochs 1")) == 0
    assert "There were 8 conversations" in (tmp_path / "head/README.md").read_text()


def test_given_answers_are_kept_and_the_rest_are_written(target, tmp_path, caplog):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "x" * 70}]
    records = [{"messages": chat}] * 2 + [{"prompt": "Why?"}, {"prompt": "too long " * 99}]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert main(words(target, tmp_path / "head", f"{SMALL} --data {tmp_path}/data.jsonl")) == 0
    assert f"3 conversations, {2 * 71 + 24} answer tokens" in caplog.text
    assert "Left out 1 records" in caplog.text
