import itertools
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef

from outrider.cli.main import main
from outrider.cluster.training import writing
from outrider.cluster.training.corpus import Corpus
from outrider.cluster.training.folder import RunFolder
from outrider.cluster.training.rank import TrainingRank
from outrider.workers.training.head import TrainableHead
from outrider.workers.training.teacher import Teacher
from outrider.workers.training.trainer import Trainer
from tests import tiny
from tests.engines import GREEDY, make_engine, output_ids, tokens_a_step

SMALL = "--device cpu --dtype float32 --max-answer-tokens 24 --max-length 128 --batch-tokens 256"
RUN = f"{SMALL} --num-conversations 48 --epochs 6 --learning-rate 0.006 --save-every 0"
BRIEF = f"{SMALL} --num-conversations 8 --epochs 2 --save-every 0"
ANSWERED = {"prompt": "Hi", "completion": "Hello"}


def words(target, output, flags):
    return ["train-draft", f"--model-path={target}", f"--output={output}", *flags.split()]


def launch(*arguments):
    return subprocess.Popen([sys.executable, "-m", "outrider.cli", *words(*arguments)])


def log_of(output):
    return [json.loads(line) for line in (output / "training.jsonl").read_text().splitlines()]


def losses(output):
    return [record["loss"] for record in log_of(output)]


def data_flag(folder, records):
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return f"--data {folder}/data.jsonl"


@pytest.fixture(scope="module")
def unbroken(target, tmp_path_factory):
    output = tmp_path_factory.mktemp("unbroken")
    assert main(words(target, output, RUN)) == 0
    return output


@pytest.fixture
def rounds(monkeypatch):
    """The number of prompts in each call of the model. On the run's clock each takes a second."""
    sizes, ticks, generate = [], itertools.count(), TrainingRank.generate

    def count(rank, requests):
        sizes.append(len(requests))
        return generate(rank, requests)

    monkeypatch.setattr(TrainingRank, "generate", count)
    monkeypatch.setattr(RunFolder, "seconds", property(lambda _: sum(sizes) + next(ticks) * 1e-6))
    return sizes


def test_the_head_learns_serves_and_is_never_overwritten(target, unbroken, capsys):
    assert sum(losses(unbroken)[-6:]) < 0.8 * sum(losses(unbroken)[:6])
    assert "held_out_tokens_a_step" in log_of(unbroken)[-1]
    files = ["README.md", "config.json", "model.safetensors", "training.jsonl"]
    assert sorted(path.name for path in unbroken.iterdir()) == files
    _, header, text = (unbroken / "README.md").read_text().split("---\n")
    assert "eagle3" in yaml.safe_load(header)["tags"]
    assert "--num-conversations 48" in text
    assert "Held out: 1 of those conversations" in text
    assert "--save-every" not in text

    tensors = load_file(unbroken / "model.safetensors")
    assert tensors["lm_head.weight"].shape == (65, 48)
    tokens = [index + offset for index, offset in enumerate(tensors["d2t"].tolist())]
    assert tensors["t2d"].nonzero().flatten().tolist() == tokens
    assert len(make_engine(target, unbroken).generate("Hi", GREEDY)["output_ids"]) == 40

    assert main(words(target, unbroken, RUN)) == 1
    assert "already holds" in capsys.readouterr().err


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_head_for_every_family(tmp_path, family):
    """As in GLM-4.5 itself, the heads do not divide the hidden size."""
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
    assert "whose --seed was 0, and now it is 1" in capsys.readouterr().err
    assert json.loads((tmp_path / "checkpoint/run.json").read_text())["step"] >= 9
    assert main(words(target, tmp_path, RUN)) == 0
    assert losses(tmp_path) == pytest.approx(losses(unbroken), rel=1e-4)


def test_a_budget_of_tokens(target, tmp_path):
    assert main(words(target, tmp_path / "a", f"{SMALL} --train-tokens 2000")) == 0
    before_last, last = (record["tokens"] for record in log_of(tmp_path / "a")[-2:])
    assert before_last < 2000 <= last


@pytest.mark.parametrize("has_data", [False, True])
def test_minutes_spent_before_the_first_step_can_be_raised(
    target, tmp_path, rounds, capsys, has_data
):
    output, flags = tmp_path / "head", f"{SMALL} --num-conversations 20 --epochs 1"
    if has_data:
        flags += " " + data_flag(tmp_path, ["Why?"] * 15 + [ANSWERED] * 5)
    assert main(words(target, output, f"{flags} --minutes 0.1")) == 1
    assert "before the first step: raise --minutes and run again" in capsys.readouterr().err
    assert [path.name for path in output.iterdir()] == ["checkpoint"]
    saved = (output / "checkpoint/run.json").read_text()
    assert main(words(target, output, f"{flags} --minutes 0.11")) == 1
    assert f"--minutes is 0.11, and {sum(rounds) / 60:.2f} were spent" in capsys.readouterr().err
    assert (output / "checkpoint/run.json").read_text() == saved  # no more was spent

    assert main(words(target, output, f"{flags} --minutes 100")) == 0
    assert "--num-conversations 20" in (output / "README.md").read_text()  # all were asked for
    assert not has_data or rounds == [8, 7]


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
    assert main(words(target, tmp_path / "head", f"{SMALL} {data_flag(tmp_path, records)}")) == 0
    assert f"3 conversations, {2 * 71 + 24} answer tokens" in caplog.text
    assert "Left out 1 records" in caplog.text


def test_records_with_no_user_turn_are_not_blamed_on_their_length(target, tmp_path, caplog):
    odd = [{"messages": []}, {"messages": [{"role": "assistant", "content": "Hello"}]}]
    data = data_flag(tmp_path, [*odd, ANSWERED, ANSWERED])
    assert main(words(target, tmp_path / "head", f"{BRIEF} {data}")) == 0
    assert "Left out 2 records that are empty or have no user turn" in caplog.text
    assert "--max-length" not in caplog.text


@pytest.mark.parametrize(
    ("flag", "cause"), [("--minutes 0.5", "left no time"), ("--train-tokens 100", "left no need")]
)
def test_a_spent_budget_leaves_out_only_prompts_and_says_so(
    target, tmp_path, rounds, caplog, flag, cause
):
    data = data_flag(tmp_path, ["Why?"] * 20 + [ANSWERED] * 5)
    assert main(words(target, tmp_path / "head", f"{SMALL} {data} {flag} --epochs 1")) == 0
    assert rounds == [8]
    assert f"Used 13 of 25 records: {flag.split()[0]} {cause} to answer 12" in caplog.text
    assert "Left out" not in caplog.text


def test_reading_answered_records_leaves_time_to_train(target, tmp_path, monkeypatch, caplog):
    add, added = Corpus.add, []
    monkeypatch.setattr(Corpus, "add", lambda *given: added.append(add(*given)))
    ticks = itertools.count()  # on the run's clock a round takes 10 s
    clock = property(lambda _: 10 * len(added) + next(ticks) * 1e-6)
    monkeypatch.setattr(RunFolder, "seconds", clock)
    monkeypatch.setattr(writing, "_READING_ROUND", 2)
    data = data_flag(tmp_path, [ANSWERED] * 100)
    assert main(words(target, tmp_path / "head", f"{SMALL} {data} --minutes 1.5 --epochs 1")) == 0
    assert len(added) == 5  # 30 of 90 seconds, and then 20 of the 60 that are left
    assert "no time to read the last 66 records" in caplog.text


@pytest.mark.parametrize("free", [ANSWERED, "too long " * 20], ids=["answered", "too long"])
def test_only_prompts_that_are_answered_set_the_pace(target, tmp_path, rounds, free):
    data = data_flag(tmp_path, [free] * 64 + ["Why?"] * 64)
    assert main(words(target, tmp_path / "head", f"{SMALL} {data} --minutes 1.5 --epochs 1")) == 0
    assert rounds == [8, 8, 10]  # just under 30% of 90 seconds


def test_the_time_for_writing_starts_once_the_model_is_up(target, tmp_path, monkeypatch, caplog):
    clock = RunFolder.seconds.fget
    max_length = TrainingRank.max_length

    def load_for_half_the_budget(rank):
        monkeypatch.setattr(RunFolder, "seconds", property(lambda folder: clock(folder) + 3000))
        return max_length(rank)

    monkeypatch.setattr(TrainingRank, "max_length", load_for_half_the_budget)
    flags = f"{SMALL} {data_flag(tmp_path, ['Why?'] * 20)} --minutes 100 --epochs 1"
    assert main(words(target, tmp_path / "head", flags)) == 0
    assert "20 conversations" in caplog.text


@pytest.mark.parametrize(
    ("bad", "cause"), [("\ud800", "it holds a lone surrogate"), ("no", "the chat template refused")]
)
def test_content_that_would_be_refused_later_is_named_first(target, tmp_path, capsys, bad, cause):
    picky = tiny.edited_copy(target, tmp_path / "picky")
    check = "{% if messages[0].content == 'no' %}{{ raise_exception('no') }}{% endif %}"
    (picky / "chat_template.jinja").write_text(check + tiny.CHAT_TEMPLATE)
    data = data_flag(tmp_path, ["a", "b", bad])
    assert main(words(picky, tmp_path / "head", f"{SMALL} {data}")) == 1
    assert f"line 3: {cause}" in capsys.readouterr().err


def test_a_run_that_kept_nothing_does_not_hold_its_output(target, tmp_path, capsys):
    flags = f"{BRIEF} {data_flag(tmp_path, ['a long prompt' * 3] * 2)}"
    assert main(words(target, tmp_path / "head", f"{flags} --max-length 16")) == 1
    assert "fewer than two" in capsys.readouterr().err
    assert main(words(target, tmp_path / "head", flags)) == 0


def test_data_named_like_the_log_is_not_overwritten(target, tmp_path, capsys):
    (tmp_path / "training.jsonl").write_text('{"prompt": "Hi"}')
    assert main(words(target, tmp_path, BRIEF)) == 1
    assert "already holds a training.jsonl" in capsys.readouterr().err


def test_the_remedies_for_too_little_memory_work_on_resume(target, tmp_path, monkeypatch, capsys):
    def run_out(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", run_out)
        assert main(words(target, tmp_path, BRIEF)) == 1
    assert "lower --batch-tokens or --draft-vocab-size" in capsys.readouterr().err
    assert main(words(target, tmp_path, f"{BRIEF} --num-conversations 99")) == 1
    assert "whose --num-conversations was 8" in capsys.readouterr().err
    assert main(words(target, tmp_path, f"{BRIEF} --batch-tokens 64 --draft-vocab-size 20")) == 0
    assert len(load_file(tmp_path / "model.safetensors")["d2t"]) == 20


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (torch.AcceleratorError, "CUDA error: unspecified launch failure"),
        (RuntimeError, "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED"),
        (RuntimeError, "Triton Error [CUDA]: unspecified launch failure"),
    ],
)
def test_a_gpu_fault_is_named_and_the_run_resumes(
    target, tmp_path, monkeypatch, capsys, kind, cause
):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "_step", Mock(side_effect=kind(f"{cause}\nFor debugging, ...")))
        assert main(words(target, tmp_path, BRIEF)) == 1
    assert capsys.readouterr().err.endswith(
        f"({cause}): the same command resumes from the last checkpoint\n"
    )
    assert main(words(target, tmp_path, BRIEF)) == 0


def test_another_error_is_not_blamed_on_the_gpu(target, tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "_step", Mock(side_effect=RuntimeError("shapes differ")))
    with pytest.raises(RuntimeError, match="shapes differ"):
        main(words(target, tmp_path, BRIEF))


def test_no_features_outlive_their_step(target, tmp_path, monkeypatch):
    features, num_alive, teach = [], [], Teacher.__call__

    def watch(teacher, shares):
        num_alive.append(sum(not storage.expired() for storage in features))
        lesson = teach(teacher, shares)
        features.append(StorageWeakRef(lesson.features.untyped_storage()))
        return lesson

    monkeypatch.setattr(Teacher, "__call__", watch)
    assert main(words(target, tmp_path, f"{BRIEF} --epochs 8 --save-every 60")) == 0
    assert len(num_alive) > 8
    assert max(num_alive) <= 1  # while held-out lessons are scored in a loop


def test_a_shard_may_be_unrecorded_but_not_missing(target, tmp_path, monkeypatch, capsys):
    command, add = words(target, tmp_path, f"{BRIEF} --num-conversations 16"), Corpus.add

    def stop(*_):
        raise KeyboardInterrupt

    def add_and_stop(*arguments):
        add(*arguments)
        stop()

    for owner, name, broken in ((Corpus, "add", add_and_stop), (Trainer, "_step", stop)):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, broken)
            assert main(command) == 130
    last = tmp_path / "checkpoint/corpus-00001.safetensors"
    aside = last.rename(tmp_path / "aside")
    assert main(command) == 1
    assert f"damaged ({last.name} is missing)" in capsys.readouterr().err
    aside.rename(last)
    assert main(command) == 0


@pytest.fixture
def interrupted(target, tmp_path, monkeypatch):
    """The command of a run that has saved its last step, and not yet its head."""
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "finish", Mock(side_effect=KeyboardInterrupt))
        assert main(words(target, tmp_path, BRIEF)) == 130
    return words(target, tmp_path, BRIEF)


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))


@pytest.mark.parametrize(
    ("name", "harm", "cause"),
    [
        ("corpus-*", zero_the_end, "its checksum differs"),
        ("state-*", zero_the_end, "its checksum differs"),
        ("run.json", Path.unlink, "run.json is missing"),
        (
            "corpus-*",
            lambda path: shutil.copy(path, path.with_stem("corpus-00001")),
            "it had only 1 corpus files",
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused(interrupted, tmp_path, capsys, name, harm, cause):
    (path,) = (tmp_path / "checkpoint").glob(name)
    harm(path)
    assert main(interrupted) == 1
    assert f"is damaged ({cause})" in capsys.readouterr().err


def test_a_deleted_log_starts_where_the_run_resumes(interrupted, tmp_path):
    num_steps = len(log_of(tmp_path))
    (tmp_path / "training.jsonl").unlink()
    assert main([*interrupted, "--epochs=4"]) == 0
    steps = [record["step"] for record in log_of(tmp_path)]
    assert steps == list(range(num_steps + 1, steps[-1] + 1))


@pytest.mark.parametrize("rate", [100, 1e6, 1e38])
def test_a_diverged_state_is_not_saved(target, tmp_path, capsys, rate):
    assert main(words(target, tmp_path, f"{BRIEF} --learning-rate {rate}")) == 1
    assert "diverged by step 1" in capsys.readouterr().err
    assert not any(tmp_path.glob("checkpoint/state-*"))
    assert main(words(target, tmp_path, BRIEF)) == 0


@pytest.fixture
def stored(tmp_path):
    """A format-1 run after 3 of its 6 steps, and its command.

    Never write these files anew: they stand for what users have on their disks.
    """
    sizes = {"hidden_size": 16, "intermediate_size": 16}
    model = tiny.save_target(
        tmp_path / "model", num_attention_heads=1, num_key_value_heads=1, **sizes
    )
    source = Path(__file__).parents[1] / "cluster" / "training" / "format-1"
    output = shutil.copytree(source, tmp_path / "head")
    run = output / "checkpoint" / "run.json"
    run.write_text(run.read_text().replace("MODEL", str(model.resolve())))
    flags = f"{SMALL} --max-answer-tokens 12 --max-length 64 --batch-tokens 64"
    flags += " --num-conversations 16 --epochs 2 --draft-vocab-size 16"
    return output, words(model, output, flags)


def test_a_stored_checkpoint_resumes(stored):
    output, command = stored
    before = log_of(output)
    state = load_file(output / "checkpoint" / "state-3.safetensors")
    assert main([*command, "--learning-rate=1e-30"]) == 0  # so that the weights stay as stored
    assert log_of(output)[:3] == before
    assert [record["tokens"] for record in log_of(output)] == [48, 72, 120, 168, 192, 240]
    tensors = load_file(output / "model.safetensors")
    assert tensors["lm_head.weight"].equal(state["lm_head.weight"].bfloat16())
    tokens = [0, 18, 25, 26, 31, 53, 58, 83, 95, 134, 139, 156, 177, 236, 238, 257]
    assert tensors["t2d"].nonzero().flatten().tolist() == tokens


@pytest.mark.parametrize("lost", ["corpus-00000.*", "corpus-*"])
def test_a_stored_checkpoint_without_its_first_shard_is_refused(stored, capsys, lost):
    output, command = stored
    for path in (output / "checkpoint").glob(lost):
        path.unlink()
    assert main(command) == 1
    assert "damaged (corpus-00000.safetensors is missing)" in capsys.readouterr().err


def test_a_stored_state_of_other_shapes_is_refused(stored, capsys):
    output, command = stored
    tensors = load_file(path := output / "checkpoint" / "state-3.safetensors")
    save_file(tensors | {"norm.weight": torch.ones(3)}, path)
    assert main(command) == 1
    assert "norm.weight does not fit this model" in capsys.readouterr().err


def test_a_gpu_fault_while_restoring_is_not_blamed_on_the_checkpoint(stored, monkeypatch, capsys):
    fault = RuntimeError("While copying fc.weight: CUDA error: unspecified launch failure")
    monkeypatch.setattr(TrainableHead, "load_state_dict", Mock(side_effect=fault))
    assert main(stored[1]) == 1
    assert "the GPU failed (CUDA error: unspecified" in capsys.readouterr().err


def test_after_a_step_the_batch_may_change_and_the_vocabulary_may_not(stored, capsys):
    output, command = stored
    assert main([*command, "--draft-vocab-size=20"]) == 1
    assert "delete the checkpoint folder to start again" in capsys.readouterr().err
    assert main([*command, "--batch-tokens=16"]) == 0
    assert [record["tokens"] for record in log_of(output)][2:] == list(range(120, 241, 12))


def test_deleting_the_checkpoint_starts_again(stored):
    output, command = stored
    shutil.rmtree(output / "checkpoint")
    assert main([*command, "--seed=1"]) == 0
    steps = [record["step"] for record in log_of(output)]
    assert steps == list(range(1, len(steps) + 1))
