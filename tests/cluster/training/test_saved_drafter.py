"""train-draft goes on from a drafter's checkpoint."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from outrider.cli.main import main
from outrider.workers.training import trainer
from outrider.workers.training.trainer import Trainer
from tests.support import block_drafts, tiny
from tests.support.engines import GREEDY, make_engine, output_ids, tokens_a_step, verify_steps
from tests.support.training import BRIEF, SMALL, log_of, words

FURTHER = f"{SMALL} --num-conversations 16 --epochs 6 --seed 1 --learning-rate 0.004"
PROMPTS = tiny.prompts(9, 20, 33)


def start_from(drafter, flags=BRIEF):
    return f"{flags} --speculative-draft-model-path {drafter}"


def losses(output):
    return [record["loss"] for record in log_of(output)]


def tensors(folder):
    return load_file(folder / "model.safetensors")


def serve(target, drafter):
    return make_engine(target, drafter).generate(input_ids=PROMPTS, sampling_params=GREEDY)


@pytest.fixture(scope="module")
def head(target, tmp_path_factory):
    return tiny.save_trained_head(tmp_path_factory.mktemp("head"), target)


@pytest.fixture(scope="module")
def further(target, head, tmp_path_factory):
    output = tmp_path_factory.mktemp("further")
    assert main(words(target, output, start_from(head, FURTHER))) == 0
    return output


def test_it_trains_the_head_further_and_beats_a_new_one(target, head, further, tmp_path):
    assert main(words(target, tmp_path, FURTHER)) == 0
    new, continued = (log_of(run)[-1]["held_out_tokens_a_step"] for run in (tmp_path, further))
    assert continued > 1.5 * new
    assert sum(losses(further)[-2:]) < sum(losses(further)[:2])  # an epoch has two steps
    assert not tensors(further)["fc.weight"].equal(tensors(head)["fc.weight"])
    assert output_ids(serve(target, further)) == output_ids(serve(target, None))
    card = (further / "README.md").read_text()
    assert f"started from `{head.name}`" in card
    assert str(head) not in card


def test_a_run_that_learns_nothing_gives_back_the_same_drafts(target, head, tmp_path, caplog):
    answered = tmp_path / "chats.jsonl"  # with too few tokens to change the vocabulary
    answered.write_text('{"prompt": "a", "completion": "bc"}\n{"prompt": "a", "completion": "de"}')
    flags = start_from(head, f"{SMALL} --data {answered} --epochs 1 --learning-rate 1e-12")
    assert main(words(target, tmp_path / "out", flags)) == 0
    assert "Before training. Held out" in caplog.text
    before, after = (serve(target, folder) for folder in (head, tmp_path / "out"))
    assert tokens_a_step(before) > 1.5
    assert verify_steps(after) == verify_steps(before)


def test_the_vocabulary_takes_in_a_token_that_the_data_uses(target, tmp_path):
    head = tiny.save_random_head(tmp_path / "head", target)  # with the 65 lowest ids
    (token,) = AutoTokenizer.from_pretrained(target).encode("z")
    chat = json.dumps({"prompt": "a", "completion": "zzzz"})
    (tmp_path / "chats.jsonl").write_text(f"{chat}\n{chat}")
    flags = start_from(head, f"{SMALL} --data {tmp_path / 'chats.jsonl'} --epochs 1")
    assert main(words(target, tmp_path / "out", flags)) == 0
    old, new = (tensors(folder)["t2d"] for folder in (head, tmp_path / "out"))
    assert (bool(old[token]), bool(new[token])) == (False, True)
    assert new.sum() == old.sum()


def test_the_first_drafter_is_scored_with_its_own_vocabulary(
    target, head, further, tmp_path, monkeypatch
):
    """Or a run could claim a gain that only undoes the change of vocabulary."""
    others = torch.arange(20, 260)
    monkeypatch.setattr(trainer, "replace_least_used", lambda old, _: others.to(old.device))
    assert main(words(target, tmp_path, start_from(head, FURTHER))) == 0
    cards = [(folder / "README.md").read_text() for folder in (further, tmp_path)]
    expected, found = (re.findall(r"whose chain gave (\S+)", card) for card in cards)
    assert tensors(tmp_path)["t2d"].nonzero().flatten().equal(others)
    assert found == expected != []


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_another_trainers_block_drafter_keeps_its_format(tmp_path, kind):
    target = tiny.save_target(tmp_path / "target")
    origin, output = tmp_path / "origin", tmp_path / "out"
    layers = block_drafts.LAYERS | {"layer_types": []}
    config = block_drafts.speculators(
        kind, transformer_layer_config=layers, markov_rank=block_drafts.RANK
    )
    origin.mkdir()
    block_drafts.Drafter(config, markov="vanilla" if kind == "dspark" else None).save(origin)
    assert main(words(target, output, start_from(origin))) == 0

    assert (output / "config.json").read_text() == (origin / "config.json").read_text()
    old, new = tensors(origin), tensors(output)
    assert old.keys() == new.keys()
    kept = {name for name in old if old[name].equal(new[name].float())}
    assert kept == {name for name in old if name.startswith("confidence_head")}
    assert kind in (output / "README.md").read_text().split("---")[1]
    assert output_ids(serve(target, output)) == output_ids(serve(target, None))


def interrupt_after_a_step(command, output, monkeypatch):
    def stop_after_a_step(*arguments):
        if (output / "training.jsonl").exists():
            raise KeyboardInterrupt
        return train_steps(*arguments)

    train_steps = Trainer.train_steps
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_steps", stop_after_a_step)
        assert main([*command, "--save-every=0"]) == 130


def test_it_resumes_only_from_the_same_head(target, head, further, tmp_path, monkeypatch, capsys):
    origin, output = tiny.edited_copy(head, tmp_path / "origin"), tmp_path / "out"
    command = words(target, output, start_from(origin, FURTHER))
    interrupt_after_a_step(command, output, monkeypatch)
    assert main(words(target, output, FURTHER)) == 1
    assert f"whose --speculative-draft-model-path was {origin}" in capsys.readouterr().err

    for edit in ({"tensors": {"d2t": torch.zeros(240, dtype=torch.int64)}}, {"rope_theta": 7.0}):
        tiny.edited_copy(head, origin, **edit)
        assert main(command) == 1
        assert "has changed since this run began" in capsys.readouterr().err
    tiny.edited_copy(head, origin)
    assert main([*command, "--algorithm=EAGLE3"]) == 0
    assert losses(output) == pytest.approx(losses(further), rel=1e-4)


def test_a_block_drafter_resumes_under_either_name(target, tmp_path, monkeypatch):
    origin, output = tmp_path / "origin", tmp_path / "out"
    assert main(words(target, origin, f"{BRIEF} --algorithm DSPARK --draft-num-layers 1")) == 0
    interrupt_after_a_step(words(target, output, start_from(origin)), output, monkeypatch)
    assert main(words(target, output, start_from(origin, f"{BRIEF} --algorithm DFLASH"))) == 0


def test_a_run_that_ends_worse_says_so_even_after_resuming(
    target, head, tmp_path, monkeypatch, caplog
):
    command = words(target, tmp_path, start_from(head, f"{FURTHER} --learning-rate 0.5"))
    interrupt_after_a_step(command, tmp_path, monkeypatch)
    assert main(command) == 0
    (before,) = re.findall(r"Before training. Held out: (\S+)", caplog.text)
    assert f"less than the {before} tokens a step that it started with" in caplog.text
    assert f"gave {before} tokens a step" in (tmp_path / "README.md").read_text()


def test_the_first_drafter_may_be_deleted_meanwhile(target, head, tmp_path, monkeypatch):
    origin, export = tiny.edited_copy(head, tmp_path / "origin"), Trainer.export
    monkeypatch.setattr(Trainer, "export", lambda self: shutil.rmtree(origin) or export(self))
    assert main(words(target, tmp_path / "out", start_from(origin))) == 0
    assert tensors(tmp_path / "out").keys() == tensors(head).keys()


@pytest.mark.parametrize(
    ("edit", "flags", "message"),
    [
        ({}, "--algorithm DSPARK", "is a checkpoint for EAGLE3"),
        ({}, "--draft-vocab-size 32", "--draft-vocab-size is only for a new drafter"),
        ({"norm_before_residual": True}, "", "it has an option for its norms"),
        ({"hidden_act": "gelu_pytorch_tanh"}, "", "an activation other than SiLU"),
        ({"tensors": {"fc.weight_scale": torch.ones(1)}}, "", "fc.weight is quantized"),
        ({"tensors": {"norm.weight": None}}, "", "lacks the tensor norm.weight"),
        ({"tensors": {"embed_tokens.weight": torch.ones(260, 48)}}, "", "tensors that it writes"),
    ],
)
def test_what_it_cannot_start_from_is_refused_before_any_data_is_generated(
    target, head, tmp_path, capsys, edit, flags, message
):
    origin = tiny.edited_copy(head, tmp_path / "origin", **edit)
    assert main(words(target, tmp_path / "out", start_from(origin, f"{BRIEF} {flags}"))) != 0
    assert message in capsys.readouterr().err
    assert not any(tmp_path.glob("out/checkpoint/corpus-*"))


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--dp-size 2", "--tp-size 2"])
def test_two_ranks_follow_one_ranks_loss(target, head, further, tmp_path, layout):
    command = words(target, tmp_path, start_from(head, f"{FURTHER} {layout}"))
    subprocess.run([sys.executable, "-m", "outrider.cli", *command], check=True, timeout=300)
    assert losses(tmp_path) == pytest.approx(losses(further), rel=2e-3)
