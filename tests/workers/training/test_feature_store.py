"""What steps record for online training is what a prefill of the same text computes."""

import re
import weakref

import pytest
import torch
import torch.distributed as dist

from outrider.cluster.core import inproc_client
from outrider.cluster.core.uniproc_executor import UniprocExecutor
from outrider.configs.errors import ConfigError
from outrider.configs.speculative.tree_shape import NO_SPECULATION
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.models.decoder import Decoder
from outrider.workers.training.data import collate
from tests.support import tiny
from tests.support.engines import (
    GREEDY,
    SEEDED,
    coordinator_of,
    make_engine,
    output_ids,
    recorded_texts,
    tokens_a_step,
    worker_of,
)
from tests.support.trainer import tensors_of
from tests.workers.ranks import SAME_PROCESS, run_on_ranks

ONLINE = {"speculative_online_training": True, "speculative_online_training_share": 0}
PROMPTS = tiny.prompts(1, 7, 16, 70, 130)  # the last two take several chunks


@torch.inference_mode()
def check_against_prefill(engine, texts):
    trainer = worker_of(engine)._online_trainer
    frozen = trainer._frozen
    expected = frozen([texts] * frozen.group.size)
    actual = frozen.label(collate(texts, worker_of(engine).device), *trainer.store.read(texts))
    is_input = torch.tensor([n < len(t.slots) for t in texts for n in range(len(t.tokens))])
    is_answer, close = expected.text.is_answer, {"atol": 1e-3, "rtol": 1e-3}
    torch.testing.assert_close(actual.features[is_input], expected.features[is_input], **close)
    torch.testing.assert_close(actual.labels[is_answer], expected.labels[is_answer], **close)
    assert actual.best[is_answer].equal(expected.best[is_answer])


def serve_and_check(engine, prompts, params=SEEDED, **options):
    """Each request must leave its whole text."""
    num_before = len(recorded_texts(engine))
    results = engine.generate(input_ids=prompts, sampling_params=params, **options)
    texts = recorded_texts(engine)
    assert [(text.tokens, text.prompt_length) for text in texts[num_before:]] == [
        (prompt + output, len(prompt))
        for prompt, output in zip(prompts, output_ids(results), strict=True)
    ]
    check_against_prefill(engine, texts)
    return results


@pytest.mark.parametrize("page_size", [16, 3])
def test_trees_chunks_prefix_hits_and_split_steps(target, head, page_size):
    engine = make_engine(target, head, page_size=page_size, **ONLINE)
    assert tokens_a_step(serve_and_check(engine, PROMPTS, GREEDY)) > 1.5
    hits = serve_and_check(engine, [[*prompt, 5] for prompt in PROMPTS[3:]])
    assert all(result["meta_info"]["cached_tokens"] >= 64 for result in hits)
    serve_and_check(engine, tiny.prompts(9, 20, seed=1), return_logprob=True)


def test_an_unrecorded_request_does_not_write_to_its_rows_earlier_pages(target, head):
    engine = make_engine(target, head, **ONLINE)
    serve_and_check(engine, PROMPTS)
    others = tiny.prompts(30, 30, 30, 30, seed=1)
    engine.generate(input_ids=others, sampling_params=GREEDY | {"speculative": False})
    check_against_prefill(engine, recorded_texts(engine))


def test_steps_that_do_not_speculate(target, head, monkeypatch):
    engine = make_engine(target, head, **ONLINE)
    tuner = coordinator_of(engine).tuner
    monkeypatch.setattr(tuner, "choose", lambda load: NO_SPECULATION)
    monkeypatch.setattr(tuner, "observe", lambda *step: False)
    assert tokens_a_step(serve_and_check(engine, PROMPTS)) < 1.05


def test_a_text_starts_after_a_cached_prefix_that_was_not_recorded(target, head):
    engine, prompt = make_engine(target, head, **ONLINE), PROMPTS[3]
    engine.generate(input_ids=prompt, sampling_params=GREEDY | {"speculative": False})
    result = engine.generate(input_ids=prompt, sampling_params=GREEDY)
    (text,) = recorded_texts(engine)
    assert (text.tokens, text.prompt_length) == (prompt[64:] + result["output_ids"], 6)

    engine.flush_cache()
    engine.generate(input_ids=prompt, sampling_params=GREEDY)
    whole, store = recorded_texts(engine)[1], worker_of(engine)._online_trainer.store
    check_against_prefill(engine, [whole])
    for own, expected in zip(store.read([text]), store.read([whole]), strict=True):
        torch.testing.assert_close(own, expected[64:], atol=1e-3, rtol=1e-3)


def test_a_sample_that_ends_before_the_one_that_computed_their_prompt_has_it_too(target, head):
    engine, params = make_engine(target, head, **ONLINE), [SEEDED, SEEDED | {"max_new_tokens": 3}]
    results = serve_and_check(engine, [PROMPTS[4]] * 2, params)
    assert results[1]["meta_info"]["cached_tokens"] > 0


def test_a_preempted_request_leaves_a_text_for_each_run(target, head):
    engine = make_engine(target, head, max_total_tokens=200, **ONLINE)
    prompts, params = tiny.prompts(20, 20, 20, 20), GREEDY | {"max_new_tokens": 70}
    engine.generate(input_ids=prompts, sampling_params=params)
    texts = recorded_texts(engine)
    assert coordinator_of(engine).counts().num_preemptions > 0
    assert len(texts) > len(prompts)
    assert sum(text.answer_length for text in texts) <= 4 * 70
    check_against_prefill(engine, texts)


def check_on_two_ranks(rank, target, head):
    group = Group(dist.group.WORLD)
    groups = Groups(world=group, attention=group, mlp=group)
    inproc_client.MultiprocExecutor = lambda config: UniprocExecutor(config, groups, 2)
    serve_and_check(make_engine(target, head, tp_size=2, device="cpu", **ONLINE), PROMPTS)


@SAME_PROCESS
def test_each_rank_records_under_tp(target, head):
    run_on_ranks(2, check_on_two_ranks, target, head)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["Gemma3", "DeepseekV3", "Qwen3_5"])
def test_other_kinds_of_cache(families, hybrids, family):
    engine = make_engine((families | hybrids)[family], speculative_algorithm="EAGLE3", **ONLINE)
    serve_and_check(engine, PROMPTS)


@pytest.mark.gpu
def test_cuda_graphs_record_before_and_after_a_sleep(target, head, monkeypatch):
    engine = make_engine(target, head, enable_sleep_mode=True, **ONLINE)
    prompts = PROMPTS[2:]  # few enough chunks for a graph
    for _ in range(2):
        with monkeypatch.context() as patch:
            patch.setattr(Decoder, "__call__", None)  # so that no step can run eagerly
            results = engine.generate(input_ids=prompts, sampling_params=GREEDY)
        assert tokens_a_step(results) > 1.2
        texts = recorded_texts(engine)
        assert len(texts) == len(prompts)
        check_against_prefill(engine, texts)
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert not worker_of(engine)._online_trainer.store.features.any()  # it was unmapped


def test_a_sleep_forgets_the_texts_and_a_weight_update_keeps_them(target, head):
    engine = make_engine(target, head, enable_sleep_mode=True, **ONLINE)
    serve_and_check(engine, PROMPTS[3:])
    texts = recorded_texts(engine)
    engine.update_weights_from_tensor({n: 1.1 * x for n, x in tensors_of(target).items()})
    assert recorded_texts(engine) == texts
    for _ in range(2):  # the second has a hit, which must not get the old weights' features
        engine.generate(input_ids=PROMPTS[3], sampling_params=GREEDY)
    check_against_prefill(engine, recorded_texts(engine)[2:])

    engine.release_memory_occupation(["kv_cache"])
    engine.resume_memory_occupation()
    assert not recorded_texts(engine)
    serve_and_check(engine, PROMPTS[3:])


def test_a_shutdown_frees_the_store_at_once(target, head):
    engine = make_engine(target, head, **ONLINE)
    store = weakref.ref(worker_of(engine)._online_trainer.store)
    engine.shutdown()
    assert store() is None


def test_the_trainer_and_the_store_stay_within_the_memory_share(target, head, monkeypatch):
    monkeypatch.setattr("outrider.workers.training.online.memory_bytes", lambda *_: total)

    def num_bytes(share):
        own = ONLINE | {"speculative_online_training_memory_share": share}
        trainer = worker_of(make_engine(target, head, device="cpu", **own))._online_trainer
        return trainer.num_bytes

    total = 2**40
    total = num_bytes(0.5)  # all that it has a use for
    assert 0.49 * total < num_bytes(0.5) <= 0.5 * total
    with pytest.raises(ConfigError, match=r"memory-share from 0\.01 to at least") as error:
        num_bytes(0.01)
    advised = float(re.search(r"at least ([\d.]+)", str(error.value))[1])
    assert (advised - 0.011) * total < num_bytes(advised) <= advised * total
