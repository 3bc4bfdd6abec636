"""Which conversations train-draft generates or reads, given its data and its budgets."""

import itertools
import json

import pytest

from outrider.cli.main import main
from outrider.cluster.training.checkpoint.corpus import Corpus
from outrider.cluster.training.checkpoint.output_dir import OutputDir
from outrider.cluster.training.data import generation
from outrider.cluster.training.worker import TrainingWorker
from tests.support import tiny
from tests.support.training import BRIEF, SMALL, log_of, words

ANSWERED = {"prompt": "Hi", "completion": "Hello"}


def data_flag(folder, records):
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return f"--data {folder}/data.jsonl"


@pytest.fixture
def rounds(monkeypatch):
    """The number of prompts in each call of the model. On the run's clock each takes a second."""
    sizes, ticks, generate = [], itertools.count(), TrainingWorker.generate

    def count(rank, requests):
        sizes.append(len(requests))
        return generate(rank, requests)

    monkeypatch.setattr(TrainingWorker, "generate", count)
    monkeypatch.setattr(OutputDir, "seconds", property(lambda _: sum(sizes) + next(ticks) * 1e-6))
    return sizes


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
    assert "data was 8 conversations" in (tmp_path / "head/README.md").read_text()


def test_given_answers_are_kept_and_the_rest_are_generated(target, tmp_path, caplog):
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
    monkeypatch.setattr(OutputDir, "seconds", clock)
    monkeypatch.setattr(generation, "_RECORDS_PER_ROUND", 2)
    data = data_flag(tmp_path, [ANSWERED] * 100)
    assert main(words(target, tmp_path / "head", f"{SMALL} {data} --minutes 1.5 --epochs 1")) == 0
    assert len(added) == 5  # 30 of 90 seconds, and then 20 of the 60 that are left
    assert "no time to read the last 66 records" in caplog.text


@pytest.mark.parametrize("free", [ANSWERED, "too long " * 20], ids=["answered", "too long"])
def test_only_prompts_that_are_answered_set_the_pace(target, tmp_path, rounds, free):
    data = data_flag(tmp_path, [free] * 64 + ["Why?"] * 64)
    assert main(words(target, tmp_path / "head", f"{SMALL} {data} --minutes 1.5 --epochs 1")) == 0
    assert rounds == [8, 8, 10]  # just under 30% of 90 seconds


def test_the_time_for_generation_starts_once_the_model_is_loaded(
    target, tmp_path, monkeypatch, caplog
):
    clock = OutputDir.seconds.fget
    max_length = TrainingWorker.max_length

    def load_for_half_the_budget(rank):
        monkeypatch.setattr(OutputDir, "seconds", property(lambda folder: clock(folder) + 3000))
        return max_length(rank)

    monkeypatch.setattr(TrainingWorker, "max_length", load_for_half_the_budget)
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
