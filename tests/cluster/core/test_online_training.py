"""A drafter that learns while it serves: it gets better, is kept, and changes no output."""

import logging
import shutil
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from outrider.cluster.core import online_training
from outrider.configs.errors import ConfigError, RequestError
from outrider.configs.models.model_config import read_model_config
from outrider.configs.speculative.draft_config import read_eagle3_config
from outrider.workers import control
from outrider.workers.messages import TrainingSample
from outrider.workers.models.decoder import Decoder
from tests.support import block_drafts, four_bit, fp8, tiny
from tests.support.engines import (
    GREEDY,
    SEEDED,
    client_of,
    make_engine,
    output_ids,
    recorded_texts,
    tokens_a_step,
    worker_of,
)
from tests.support.servers import Server, wait_until
from tests.workers.training.test_block import briefly_trained, with_few_tokens

ONLINE = {
    "speculative_online_training": True,
    "speculative_online_training_batch_tokens": 256,
    "speculative_online_training_share": 0,  # so that only `train_draft` trains
    "max_running_requests": 64,
    "chunked_prefill_size": 256,
}
SHORT = GREEDY | {"max_new_tokens": 24}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A target so shallow that a head learns some of it in seconds."""
    return tiny.save_target(tmp_path_factory.mktemp("small"), num_hidden_layers=2)


def prompts(first, count):
    generator = torch.Generator().manual_seed(first)
    return torch.randint(256, (count, 4), generator=generator).tolist()


def learner(target, head=None, **settings):
    return make_engine(target, head, **ONLINE | {"speculative_algorithm": None} | settings)


def serve(engine, first, count, params=SHORT):
    return engine.generate(input_ids=prompts(first, count), sampling_params=params)


@pytest.fixture(scope="module")
def learned(small, tmp_path_factory):
    """An engine that started with no head, its folder, and its results before it learned."""
    folder = tmp_path_factory.mktemp("online") / "head"
    engine = learner(small, speculative_online_training_dir=str(folder))
    before = serve(engine, 0, 32)
    serve(engine, 1, 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoder, "__call__", lambda *_: pytest.fail("training ran the target"))
        return engine, folder, before, engine.train_draft()


def test_a_server_with_no_head_learns_one_without_running_the_target(small, learned):
    engine, _, before, stats = learned
    after = serve(engine, 2, 32)
    assert tokens_a_step(after) > 1.3 * tokens_a_step(before)
    assert stats["swaps"] >= 1
    assert stats["gain"] > 1.1
    plain = make_engine(small)
    for params in (SHORT, SEEDED):
        assert output_ids(serve(engine, 0, 8, params)) == output_ids(serve(plain, 0, 8, params))


@pytest.mark.gpu  # a CPU dequantizes the weights as it loads them
@pytest.mark.parametrize("quantization", ["fp8", "int4"])
def test_a_quantized_target_teaches_a_head_too(small, tmp_path, quantization):
    if quantization == "fp8":
        target, _ = fp8.save_copies(small, tmp_path, "per row", others=["lm_head"])
    else:
        target, _ = four_bit.save_copies(small, tmp_path, quantization)
    engine = learner(target, dtype="bfloat16")
    before = serve(engine, 0, 32)
    serve(engine, 1, 300)
    assert engine.train_draft()["swaps"] >= 1
    assert tokens_a_step(serve(engine, 2, 32)) > 1.3 * tokens_a_step(before)


def test_the_folder_serves_and_resumes(small, learned):
    engine, folder, *_ = learned
    expected = pytest.approx(tokens_a_step(serve(engine, 3, 32)), rel=0.03)  # saved in bfloat16
    assert tokens_a_step(serve(make_engine(small, folder), 3, 32)) == expected
    resumed = learner(small, speculative_online_training_dir=str(folder))
    assert tokens_a_step(serve(resumed, 3, 32)) == expected


def test_a_folder_of_other_files_is_not_overwritten(small, target, head, learned, tmp_path):
    folder = {"speculative_online_training_dir": str(learned[1])}
    with pytest.raises(ConfigError, match="cannot go with --load-format dummy"):
        learner(small, load_format="dummy", **folder)
    learner(small, learned[1], **folder)
    with pytest.raises(ConfigError, match="trained from another drafter"):
        learner(small, tiny.edited_copy(learned[1], tmp_path), **folder)
    with pytest.raises(ConfigError, match="holds other files"):
        learner(target, head, speculative_online_training_dir=str(head))
    with pytest.raises(ConfigError, match="trained from another drafter"):
        learner(target, head, **folder)


def test_the_saved_config_has_the_rope_base_that_was_served(target, head, tmp_path):
    own = {"speculative_online_training_dir": str(tmp_path), "speculative_draft_rope_theta": 77}
    learner(target, head, **own)
    assert read_eagle3_config(tmp_path, read_model_config(target)).model.rope["rope_theta"] == 77


def test_the_folder_keeps_the_tensors_that_other_engines_read(tmp_path):
    target = tiny.save_target(tmp_path / "target")
    origin, folder = tmp_path / "origin", tmp_path / "online"
    layers = block_drafts.LAYERS | {"layer_types": []}
    config = block_drafts.speculators(
        "dspark", transformer_layer_config=layers, markov_rank=block_drafts.RANK
    )
    origin.mkdir()
    block_drafts.Drafter(config, markov="vanilla").save(origin)
    old = {f"model.{name}": x for name, x in load_file(origin / "model.safetensors").items()}
    save_file(old, origin / "model.safetensors")

    for start in (origin, origin, folder):  # a first run, a resumed one, and one in place
        engine = learner(target, start, speculative_online_training_dir=str(folder))
        worker = worker_of(engine)
        with torch.no_grad():
            worker._online_trainer._candidate.fc.weight.mul_(2)
        if start == folder:  # as `cp` would, while the server runs
            (start / "model.safetensors").write_bytes(save({"other": torch.zeros(2**20)}))
        worker.control(control.SwapDraft())
    new = load_file(folder / "model.safetensors")
    assert new.keys() == old.keys()
    assert new["model.fc.weight"].equal(8 * old["model.fc.weight"].bfloat16())
    unused = "model.confidence_head.proj.weight"
    assert new[unused].equal(old[unused])


def test_a_nan_in_the_first_batch_does_not_end_the_learning(target, head):
    engine = learner(target, head)
    serve(engine, 0, 2)
    worker, texts = worker_of(engine), recorded_texts(engine)
    with torch.inference_mode():
        worker._online_trainer.store.hidden[texts[0].slots] = torch.nan
        worker._online_trainer.store.features[texts[0].slots] = torch.nan
    for command in (control.StartTraining(texts), control.TrainDraft(texts)):
        worker.control(command)
    assert all(x.isfinite().all() for x in worker._online_trainer._candidate.tensors().values())


def test_starting_to_train_leaves_a_trained_head_as_it_is(target, head):
    engine = learner(target, head)
    expected = tokens_a_step(serve(make_engine(target, head), 0, 16))
    results = serve(engine, 0, 16)
    assert tokens_a_step(results) == expected
    worker, texts = worker_of(engine), recorded_texts(engine)
    worker._online_trainer._take_largest_step()
    worker.control(control.StartTraining(texts))
    scores = worker.control(control.CompareDrafts(texts))
    assert scores.candidate_steps == scores.served_steps < scores.num_tokens / 1.2


def test_the_vocabulary_follows_the_traffic_and_is_served_only_after_a_swap(small, tmp_path):
    folder = {"speculative_online_training_dir": str(tmp_path)}
    engine = learner(small, **folder)
    worker, results = worker_of(engine), serve(engine, 0, 8)
    trainer, texts = worker._online_trainer, recorded_texts(engine)
    old = trainer._frozen.vocabulary.tolist()
    uses = Counter(token for result in results for token in result["output_ids"])
    wanted = {token for token, _ in uses.most_common(10)} - {*old}
    assert wanted

    def scores():
        return worker.control(control.CompareDrafts(texts))

    worker.control(control.StartTraining(texts))
    for _ in range(40):
        worker.control(control.TrainDraft(texts))
    worker.control(control.SwapDraft())
    learned, saved = scores(), load_file(tmp_path / "model.safetensors")
    assert learned.served_steps == learned.candidate_steps < learned.num_tokens / 1.3
    assert saved["t2d"][[*wanted]].all()
    assert saved["t2d"].nonzero()[:, 0].equal(saved["d2t"] + torch.arange(len(old)))
    accept_length = tokens_a_step(serve(engine, 0, 8))
    assert accept_length > 1.3 * tokens_a_step(results)

    # Other traffic moves the candidate's tokens to other ids, and their rows go with them.
    before, weight = trainer._frozen.vocabulary.tolist(), trainer._candidate.lm_head.weight
    rows = dict(zip(before, weight.detach().clone(), strict=True))
    others = sorted({*range(256)} - {*before})[: len(before) // 2]
    trainer._token_counts.add([TrainingSample([0, *others * 1000], 1)])
    with torch.inference_mode(False):
        trainer._refresh_vocabulary([])
    after = trainer._frozen.vocabulary.tolist()
    assert {*after} - {*before} == {*others}
    assert all(weight[n].equal(rows[token]) for n, token in enumerate(after) if token in rows)
    assert scores().served_steps == learned.served_steps < scores().candidate_steps
    assert tokens_a_step(serve(engine, 0, 8)) == accept_length


def test_a_worse_drafter_is_never_swapped_in(target, head, monkeypatch):
    monkeypatch.setattr("outrider.workers.training.online._LAST_RATE", 5.0)
    engine = learner(target, head)
    before = tokens_a_step(serve(engine, 0, 16))
    serve(engine, 1, 80)
    stats = engine.train_draft()
    assert stats["steps"] > 8
    assert (stats["swaps"], stats["gain"]) == (0, 1)
    assert stats["accept_length"] > 1.2
    engine.flush_cache()
    assert tokens_a_step(serve(engine, 0, 16)) == before


def test_while_busy_it_takes_its_share_of_the_time_and_changes_no_token(target, head, monkeypatch):
    """On a clock where a step takes 1 ms, and a training command 20."""
    now, engine = [0.0], learner(target, head, speculative_online_training_share=0.2)
    monkeypatch.setattr(online_training.time, "monotonic", lambda: now[0])
    executor, spent = client_of(engine).executor, {"results": 0.0, "control": 0.0}

    def take(name, seconds):
        call = getattr(executor, name)

        def timed(*arguments):
            now[0] += seconds
            spent[name] += seconds
            return call(*arguments)

        monkeypatch.setattr(executor, name, timed)

    serve(engine, 1, 100, SHORT | {"max_new_tokens": 2})
    client_of(engine).core.training._credit = 0
    take("results", 0.001)
    take("control", 0.02)
    params = SEEDED | {"max_new_tokens": 400}
    assert output_ids(serve(engine, 0, 2, params)) == output_ids(
        serve(make_engine(target), 0, 2, params)
    )
    assert spent["control"] == pytest.approx(spent["results"] / 4, abs=0.021)
    assert spent["control"] > 0.05


def test_it_goes_on_learning_across_weight_updates(small):
    """As under RL, every text is from older weights by the time that it is trained on."""
    engine, tensors = learner(small), load_file(small / "model.safetensors")
    steps = []
    for first in range(3):
        serve(engine, first, 50, SHORT | {"max_new_tokens": 4})
        engine.update_weights_from_tensor(tensors)
        steps.append(engine.train_draft()["steps"])
    assert 0 == steps[0] < steps[1] < steps[2]


def test_a_reset_returns_the_pages_of_running_requests(target, head):
    engine = learner(target, head)
    next(stream := engine.generate(input_ids=[1, 2], sampling_params=SHORT, stream=True))
    store = client_of(engine).core.training.planner.recorder.store
    assert store.counts().held
    client_of(engine).reset()
    assert not store.counts().held
    stream.close()


def test_requests_without_speculation_are_not_learned_from(target, head):
    engine = learner(target, head)
    serve(engine, 0, 100, SHORT | {"speculative": False, "max_new_tokens": 4})
    assert engine.train_draft()["steps"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [("DSPARK", {}), ("DFLASH", {}), ("DSPARK", {"tp_size": 2, "device": "cpu"})],
)
def test_a_block_drafter_learns(tmp_path, target, algorithm, settings, monkeypatch):
    if algorithm == "DFLASH":  # it starts almost untrained, so it needs a new drafter's rate too
        target = with_few_tokens(target, tmp_path / "target")
        monkeypatch.setattr("outrider.workers.training.online._LAST_RATE", 5e-3)
    first = tiny.save_files(tmp_path / "first", briefly_trained(target, algorithm)[0].export())
    own = settings | {"speculative_online_training_dir": str(tmp_path / "online")}
    engine = learner(target, first, **own)
    serve(engine, 1, 300)
    assert engine.train_draft()["swaps"] >= 1
    before = serve(make_engine(target, first), 2, 32)
    for learned in (engine, make_engine(target, tmp_path / "online")):
        after = serve(learned, 2, 32)
        assert tokens_a_step(after) > 1.05 * tokens_a_step(before)
        assert output_ids(after) == output_ids(before)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout", [{"tp_size": 2}, {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}]
)
def test_several_ranks_learn_together(small, learned, tmp_path, layout):
    own = layout | {"device": "cpu", "speculative_online_training_dir": str(tmp_path)}
    with learner(small, **own) as engine:
        before = serve(engine, 0, 32)
        serve(engine, 1, 300)
        engine.train_draft()
        after = tokens_a_step(serve(engine, 2, 32))
        assert output_ids(serve(engine, 0, 32)) == output_ids(before) == output_ids(learned[2])
    assert after > 1.3 * tokens_a_step(before)
    with learner(small, **own) as resumed:
        assert tokens_a_step(serve(resumed, 2, 32)) == pytest.approx(after, rel=0.03)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Gemma3", "Qwen3Moe", "Qwen3_5"])
def test_it_trains_on_every_kind_of_cache(families, hybrids, family):
    engine = learner((families | hybrids)[family])
    before = serve(engine, 0, 80, SHORT | {"max_new_tokens": 4})
    assert engine.train_draft()["steps"] > 0
    assert output_ids(serve(engine, 0, 8, SHORT | {"max_new_tokens": 4})) == output_ids(before[:8])


@pytest.mark.slow
def test_a_folder_that_cannot_be_written_only_loses_the_saving(small, tmp_path, caplog):
    engine = learner(small, speculative_online_training_dir=str(folder := tmp_path / "head"))
    shutil.rmtree(folder)
    folder.touch()
    serve(engine, 1, 120)
    with caplog.at_level(logging.ERROR):
        assert engine.train_draft()["swaps"] >= 1
    assert "serves, but was not saved" in caplog.text


@pytest.mark.slow
def test_the_labels_follow_a_weight_update_under_tp(small, tmp_path):
    tensors = {name: x.flip(0) for name, x in load_file(small / "model.safetensors").items()}
    with learner(tiny.edited_copy(small, tmp_path, tensors), tp_size=2, device="cpu") as own:
        own.update_weights_from_disk(small)
        before = serve(own, 0, 32)
        serve(own, 1, 300)
        own.train_draft()
        assert tokens_a_step(serve(own, 2, 32)) > 1.3 * tokens_a_step(before)


@pytest.mark.slow
def test_each_replica_of_a_server_learns_in_its_idle_time(small, tmp_path):
    flags = f"""--model-path {small} --device cpu --dtype float32 --dp-size 2
    --max-total-tokens 4096 --speculative-num-steps 3 --speculative-online-training
    --speculative-online-training-batch-tokens 256 --speculative-online-training-dir head"""
    with Server(tmp_path, *flags.split()) as server:

        def ask(first, count):
            body = {"input_ids": prompts(first, count), "sampling_params": SHORT}
            return server.call("/generate", body)[1]

        def learned():
            return [replica["online_training"] for replica in server.info()["replicas"]]

        server.wait_until_ready()
        wait_until(lambda: len(learned()) == 2, 120)
        before = ask(0, 32)
        for first in range(1, 7):
            ask(first, 100)
        wait_until(lambda: all(own["gain"] > 1.1 for own in learned()), 240, pause=1)
        assert tokens_a_step(ask(7, 32)) > 1.1 * tokens_a_step(before)
        assert output_ids(ask(0, 32)) == output_ids(before)
        assert server.call("/metrics")[1].count("\noutrider_online_training_gain{") == 2
    assert {path.name for path in (tmp_path / "head").glob("[!.]*")} == {
        "config.json",
        "model.safetensors",
    }


def test_what_cannot_be_trained_is_refused(target, head, tmp_path):
    normed = tiny.edited_copy(head, tmp_path / "normed", norm_before_residual=True)
    embeddings = load_file(target / "model.safetensors")["model.embed_tokens.weight"]
    embedded = tiny.edited_copy(head, tmp_path / "own", {"embed_tokens.weight": embeddings})
    quantized, _ = fp8.save_copies(head, tmp_path, "per row")
    gelu = tiny.edited_copy(head, tmp_path / "gelu", hidden_act="gelu_pytorch_tanh")
    for drafter, settings, message in [
        (None, {"speculative_algorithm": "NGRAM"}, "cannot train this NGRAM drafter"),
        (normed, {}, "cannot train this EAGLE3 drafter"),
        (embedded, {}, "differs in embed_tokens.weight"),
        (gelu, {}, "an activation other than SiLU"),
        (quantized, {}, "is quantized, so it cannot be trained"),
        (head, {"speculative_draft_placement": "dedicated", "device": "cpu"}, "colocated"),
        (None, {"speculative_algorithm": "NONE", "shape": None}, "needs speculation"),
        (head, {"speculative_online_training": False}, "needs --speculative-online-training"),
    ]:
        with pytest.raises(ConfigError, match=message):
            learner(target, drafter, **settings)
    with pytest.raises(RequestError, match="online training owns the drafter"):
        learner(target, head).update_weights_from_disk(head, selector="draft")
    with pytest.raises(RequestError, match="needs speculative_online_training"):
        make_engine(target).train_draft()
