"""Block drafters learn, and are served as they were trained."""

import pytest
import torch
import transformers

from outrider.cli.main import main
from outrider.configs.training import TrainingSettings
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.messages import TrainingSample
from outrider.workers.training.trainer import Trainer
from tests.support import tiny
from tests.support.engines import (
    GREEDY,
    config_of,
    make_engine,
    output_ids,
    record_calls,
    step_of,
    tokens_a_step,
)
from tests.support.trainer import tensors_of
from tests.support.training import SMALL, log_of, words

TEXTS = tiny.prompts(31, 18)
SAMPLES = [TrainingSample(text, 9) for text in TEXTS]


def briefly_trained(target, algorithm, state=None):
    settings = TrainingSettings(
        output=".", algorithm=algorithm, draft_num_layers=2, draft_block_size=4
    )
    trainer = Trainer.of_new_drafter(
        config_of(make_engine(target)), Groups(), Group(), settings, range(260)
    )
    trainer.restore(state) if state else trainer.initialize(SAMPLES)
    return trainer, trainer.train_steps([(SAMPLES, 0.02)] * 2)


def with_few_tokens(target, folder):
    """The tiny target maps each token to a random next one. With no Markov head, DFlash must learn
    that table through attention, which takes minutes unless few tokens are in use.
    """
    lm_head = tensors_of(target)["lm_head.weight"] * (torch.arange(260) < 24)[:, None]
    return tiny.edited_copy(target, folder, {"lm_head.weight": 3 * lm_head})


def export(trainer, folder):
    return tiny.save_files(folder, trainer.export())


@pytest.mark.parametrize("algorithm", ["dflash", "DSPARK"])
def test_the_server_computes_the_logits_that_were_trained(target, tmp_path, monkeypatch, algorithm):
    trainer, _ = briefly_trained(target, algorithm)
    module = trainer._head
    module.feature_scale.fill_(0.5)  # with this, the export's rounding changes nothing
    for parameter in module.parameters():
        parameter.data = parameter.data.bfloat16().float()
    trained = trainer._head.guess(trainer._label(SAMPLES), None).logits

    engine = make_engine(target, export(trainer, tmp_path), (3, 1, 4), disable_cuda_graph=True)
    drafter = step_of(engine).draft_runner.drafter
    served = record_calls(monkeypatch, drafter, "logits")
    for row, position in ((0, 0), (0, 13), (1, 2)):
        root = 9 + position
        forced = {"max_new_tokens": 1, "logit_bias": {TEXTS[row][root]: 100}}
        engine.generate(input_ids=TEXTS[row][:root], sampling_params=GREEDY | forced)
        for step, logits in enumerate(served[-1][0]):
            if drafter.markov:
                before = logits.new_tensor([TEXTS[row][root + step]], dtype=torch.int32)
                logits = logits + drafter.markov(before, logits[None], None)[0][0]
            torch.testing.assert_close(logits, trained[step][row, position], atol=3e-4, rtol=1e-4)


def test_a_markov_head_starts_with_equal_rows_for_tokens_of_equal_embeddings(target, tmp_path):
    embeddings = tensors_of(target)["model.embed_tokens.weight"]
    embeddings[7] = embeddings[8]
    twins = tiny.edited_copy(target, tmp_path, {"model.embed_tokens.weight": embeddings})
    settings = TrainingSettings(output=".", algorithm="DSPARK", markov_rank=8)
    trainer = Trainer.of_new_drafter(
        config_of(make_engine(twins)), Groups(), Group(), settings, range(260)
    )
    trainer.initialize(SAMPLES)
    table = trainer._head.tensors()["markov_head.markov_w1.weight"]
    torch.testing.assert_close(table[7], table[8])
    torch.testing.assert_close(table.T.cov().cpu(), torch.eye(8) / 4, atol=1e-3, rtol=0)


def test_a_restored_run_takes_the_same_steps(target):
    trainer, _ = briefly_trained(target, "DSPARK")
    _, resumed = briefly_trained(target, "DSPARK", trainer.state())
    assert resumed == pytest.approx(trainer.train_steps([(SAMPLES, 0.02)] * 2), rel=1e-5)


def test_the_dflash_package_loads_the_result(target, tmp_path):
    package, (trainer, _) = pytest.importorskip("dflash.model"), briefly_trained(target, "DFLASH")
    folder = export(trainer, tmp_path)
    theirs, info = package.DFlashDraftModel.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(info.values())
    model, text = transformers.AutoModelForCausalLM.from_pretrained(target), TEXTS[0]
    states = model(torch.tensor([text[:9]]), output_hidden_states=True).hidden_states
    hidden = theirs(
        position_ids=torch.arange(13)[None],
        noise_embedding=model.model.embed_tokens.weight[
            None, [text[9], *[theirs.mask_token_id] * 3]
        ],
        target_hidden=package.extract_context_feature(states, theirs.target_layer_ids),
    )
    ours = torch.stack([x[0, 0] for x in trainer._head.guess(trainer._label(SAMPLES), None).logits])
    assert (model.lm_head(hidden[0, 1:]) - ours.cpu()).norm() < 0.02 * ours.norm()  # in bfloat16


@pytest.mark.parametrize("algorithm", ["DSPARK", pytest.param("DFLASH", marks=pytest.mark.slow)])
def test_train_draft_gives_a_drafter_that_saves_steps(
    target, tmp_path, tmp_path_factory, algorithm
):
    if algorithm == "DFLASH":
        target = with_few_tokens(target, tmp_path_factory.mktemp("target"))
    flags = (
        f"{SMALL} --num-conversations 96 --epochs 8 --learning-rate 0.02 --algorithm {algorithm}"
    )
    assert main(words(target, tmp_path, f"{flags} --draft-num-layers 1 --draft-block-size 3")) == 0
    assert log_of(tmp_path)[-1]["held_out_tokens_a_step"] >= 1
    assert algorithm.lower() in (tmp_path / "README.md").read_text()
    plain, results = (
        engine.generate(input_ids=tiny.prompts(5, 30), sampling_params=GREEDY)
        for engine in (make_engine(target), make_engine(target, tmp_path, (2, 4, 12)))
    )
    assert output_ids(results) == output_ids(plain)
    assert tokens_a_step(results) > 1.3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--markov-rank 8", "--markov-rank is only for --algorithm DSPARK"),
        ("--algorithm dflash --draft-vocab-size 100", "only for --algorithm EAGLE3"),
        ("--algorithm medusa", "DFLASH"),
    ],
)
def test_a_flag_of_another_algorithm_is_refused(target, tmp_path, capsys, flags, cause):
    assert main(words(target, tmp_path, flags))
    assert cause in capsys.readouterr().err
