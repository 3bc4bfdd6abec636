"""What train-draft leaves after a failure, and which checkpoints it resumes from."""

import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider.cli.main import main
from outrider.cluster.training.checkpoint.corpus import Corpus
from outrider.cluster.training.checkpoint.output_dir import OutputDir
from outrider.workers.training.eagle3 import TrainableHead
from outrider.workers.training.trainer import Trainer
from tests.support import tiny
from tests.support.training import BRIEF, SMALL, log_of, words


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


@pytest.fixture(scope="module")
def interrupted_output(target, tmp_path_factory):
    """The output of a run that has saved its last step, and not yet its head."""
    output = tmp_path_factory.mktemp("interrupted")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(OutputDir, "finish", Mock(side_effect=KeyboardInterrupt))
        assert main(words(target, output, BRIEF)) == 130
    return output


@pytest.fixture
def interrupted(target, interrupted_output, tmp_path):
    """The command that resumes a copy of that run in `tmp_path`."""
    shutil.copytree(interrupted_output, tmp_path, dirs_exist_ok=True)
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
    source = Path(__file__).parent / "format-1"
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
