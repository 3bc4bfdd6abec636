"""After any kind of update, an engine gives what a fresh one would on the same weights."""

import pytest
import torch

from outrider.configs.errors import OutriderError
from tests.support import mtp, tiny
from tests.support.engines import GREEDY, SEEDED, client_of, make_engine, tokens_a_step
from tests.support.trainer import Trainer, in_buckets, perturbed, tensors_of

PROMPTS = tiny.prompts(7, 70)  # the second fills pages and a recurrent block, which are cached
SLOW = pytest.mark.slow


def rollouts(engine):
    params = SEEDED | {"max_new_tokens": 12}
    results = engine.generate(input_ids=PROMPTS, sampling_params=params, return_logprob=True)
    return [row[:2] for result in results for row in result["meta_info"]["output_token_logprobs"]]


def same_as(rows):
    return [[pytest.approx(logprob, abs=1e-4), token] for logprob, token in rows]


def trainer_of(engine):
    size = client_of(engine).config.topology.world_size
    return Trainer(lambda route, **fields: getattr(engine, route)(**fields), size)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Qwen3Next", {}),
        ("Glm4Moe", {"quantization": "fp8"}),
        pytest.param("Qwen3Next", {"tp_size": 2, "ep_size": 2}, marks=SLOW),
        pytest.param("Glm4Moe", {"tp_size": 2, "quantization": "fp8"}, marks=SLOW),
        pytest.param("NemotronH", {"tp_size": 2}, marks=SLOW),
        pytest.param("DeepseekV3", {"tp_size": 2, "attn_dp_size": 2}, marks=SLOW),
    ],
)
def test_each_kind_of_update_equals_a_fresh_engine(families, hybrids, tmp_path, family, settings):
    if 0 < torch.cuda.device_count() < settings.get("tp_size", 1):
        settings = settings | {"device": "cpu"}
    old = (families | hybrids)[family]
    new = perturbed(old, tmp_path / "new")
    one_rank = {name: settings[name] for name in settings.keys() & {"quantization", "device"}}
    fresh = rollouts(make_engine(new, **one_rank))
    with make_engine(old, speculative_algorithm="NGRAM", shape=None, **settings) as engine:
        before = rollouts(engine)
        assert before != same_as(fresh)
        engine.update_weights_from_tensor(tensors_of(new).items(), weight_version="1")
        assert rollouts(engine) == same_as(fresh)
        engine.update_weights_from_disk(old)
        assert rollouts(engine) == same_as(before)
        trainer = trainer_of(engine)
        for bucket in in_buckets(tensors_of(new)):
            trainer.send(bucket, weight_version="3")
        trainer.close()
        assert rollouts(engine) == same_as(fresh)
        assert engine.generate(input_ids=[1])["meta_info"]["weight_version"] == "3"


def test_a_bad_update_changes_nothing(target, families, tmp_path):
    engine, new = make_engine(target), tensors_of(perturbed(target, tmp_path / "new"))
    before, last = rollouts(engine), "model.norm.weight"
    for change, cause in [
        ({"model.layers.9.mlp.up_proj.weight": new[last]}, "layers.9.mlp.up_proj.weight"),
        ({last: new[last][1:]}, r"has shape \[47\], and should have \[48\]"),
        ({last: new[last].int()}, "only a linear layer may be quantized"),
        ({last: new[last].to("meta")}, "the weights cannot be read"),
        ({last: [1.0]}, "not the name of a torch tensor"),
    ]:
        with pytest.raises(ValueError, match=cause):
            engine.update_weights_from_tensor(new | change, weight_version="bad")
    odd = tiny.edited_copy(target, tmp_path / "odd", quantization_config="x")
    for folder, cause in [
        (tmp_path / "nowhere", "not a folder with a config.json"),
        ("x" * 300, "the weights cannot be read"),
        (odd, "cannot be read|config.json is not valid"),  # by transformers' version
        (families["Glm4Moe"], "is another model"),
        (tiny.edited_copy(target, tmp_path / "eps", rms_norm_eps=0.1), "rms_norm_eps differs"),
        (tiny.edited_copy(target, tmp_path / "cut", {last: None}), "lacks the tensor norm.weight"),
    ]:
        with pytest.raises(ValueError, match=cause):
            engine.update_weights_from_disk(folder)
    trainer = trainer_of(engine)
    with pytest.raises(ValueError, match="no use for: unknown"):
        trainer.send(new | {"unknown": new[last]})
    assert (rollouts(engine), engine.weight_version) == (same_as(before), "default")
    trainer.send(new)  # the group is still in step
    trainer.close()
    assert rollouts(engine) != same_as(before)


def test_a_broadcast_that_breaks_off_serves_nothing_until_it_is_whole(target, tmp_path):
    engine, new = make_engine(target), perturbed(target, tmp_path / "new")
    first, second, third = in_buckets(tensors_of(new))
    trainer = trainer_of(engine)
    trainer.send(first)
    with pytest.raises(ValueError, match="the broadcast broke off"):
        trainer.send(second, fault=trainer.close)
    trainer = trainer_of(engine)
    for bucket in (second, third, first):
        with pytest.raises(ValueError, match="the weights are incomplete"):
            rollouts(engine)
        trainer.send(bucket)
    trainer.close()
    assert rollouts(engine) == same_as(rollouts(make_engine(new)))


def test_a_refusal_in_the_middle_of_a_pause_leaves_no_mixture(target, tmp_path):
    engine, new = make_engine(target), tensors_of(folder := perturbed(target, tmp_path / "new"))
    before, (name, tensor) = rollouts(engine), next(iter(new.items()))

    def update_in_a_pause(*parts):
        engine.pause_generation()
        with pytest.raises(ValueError, match=r"paused|incomplete"):
            rollouts(engine)
        try:
            for part in parts:
                engine.update_weights_from_tensor(part)
        finally:
            engine.continue_generation()

    with pytest.raises(ValueError, match="unknown"):
        update_in_a_pause({"unknown": tensor})
    assert rollouts(engine) == same_as(before)
    with pytest.raises(ValueError, match="unknown"):
        update_in_a_pause({name: tensor}, {"unknown": tensor})
    with pytest.raises(ValueError, match="incomplete"):
        rollouts(engine)
    update_in_a_pause(new)
    engine.update_weight_version("whole")
    assert (rollouts(engine), engine.weight_version) == (
        same_as(rollouts(make_engine(folder))),
        "whole",
    )


def test_a_tied_model_that_starts_with_random_weights(tmp_path):
    folder = tiny.save_target(tmp_path, tie_word_embeddings=True)
    engine, tensors = make_engine(folder, load_format="dummy"), tensors_of(folder)
    tied = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    engine.update_weights_from_tensor(tensors | tied)
    assert rollouts(engine) == same_as(rollouts(make_engine(folder)))


def steps_of(engine):
    engine.flush_cache()
    return tokens_a_step(engine.generate(input_ids=PROMPTS, sampling_params=GREEDY))


def test_a_versions_name_may_be_a_steps_number(target):
    engine = make_engine(target)
    engine.update_weights_from_disk(target, weight_version=0)
    assert engine.weight_version == "0"


def test_a_draft_head_is_updated_alone(target, head, tmp_path):
    engine, trained = make_engine(target, head), tensors_of(head)
    before, good = rollouts(engine), steps_of(engine)
    zeros = {name: x * 0 for name, x in trained.items() if x.is_floating_point()}
    engine.update_weights_from_tensor(zeros, selector="draft", weight_version="unused")
    assert steps_of(engine) < 0.8 * good
    assert (rollouts(engine), engine.weight_version) == (same_as(before), "default")
    engine.update_weights_from_disk(head, selector="draft")
    assert steps_of(engine) == good
    vocabulary = (trained["d2t"] + torch.arange(240)).flip(0)
    flipped = {
        "d2t": vocabulary - torch.arange(240),
        "lm_head.weight": trained["lm_head.weight"].flip(0),
    }
    engine.update_weights_from_tensor(flipped, selector="draft")
    assert steps_of(engine) == good
    partial = tiny.edited_copy(head, tmp_path, {"fc.weight": None})
    with pytest.raises(ValueError, match="lacks the tensor fc"):
        engine.update_weights_from_disk(partial, selector="draft")
    with pytest.raises(ValueError, match="no drafter with weights"):
        make_engine(target).update_weights_from_disk(head, selector="draft")


@pytest.mark.parametrize("placement", ["colocated", pytest.param("dedicated", marks=SLOW)])
def test_the_mtp_layer_is_updated_with_its_model(families, tmp_path, placement):
    new = mtp.save_with_layer(tmp_path / "new", families["DeepseekV3"])
    zeros = {name: x * 0 for name, x in tensors_of(new).items() if "eh_proj" in name}
    old = tiny.edited_copy(new, tmp_path / "old", zeros)
    flags = {"speculative_algorithm": "NEXTN", "device": "cpu"}
    good = steps_of(make_engine(new, **flags))
    with make_engine(old, speculative_draft_placement=placement, **flags) as engine:
        engine.update_weights_from_disk(new, selector="target")
        assert steps_of(engine) < good
        engine.update_weights_from_disk(new)
        assert steps_of(engine) == good


def test_an_update_ends_an_open_stream(target):
    engine = make_engine(target)
    stream = engine.generate(input_ids=PROMPTS, sampling_params=GREEDY, stream=True)
    next(stream)
    engine.update_weights_from_disk(target)
    with pytest.raises(OutriderError, match="ended by a later call"):
        list(stream)
