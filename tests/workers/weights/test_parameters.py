"""New weights load in place, by name, and give what a fresh model would."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from outrider.configs.errors import ConfigError
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.models.decoder import Decoder
from outrider.workers.weights.checkpoint import Checkpoint, NamedTensors
from tests.support import four_bit, fp8, tiny
from tests.support.trainer import perturbed
from tests.workers.models.forward import TOKENS, OneRequest, kept_quantized
from tests.workers.ranks import SAME_PROCESS, run_on_ranks

CPU = torch.device("cpu")


def logits_of(model):
    """Those of the LM head, and of the copies that a drafter makes of it."""
    hidden, _ = OneRequest(model)(TOKENS[:12], 0)
    return torch.cat([head.logits(hidden) for head in model.heads], dim=1)


def load(folder, groups, quantization=None, ep_size=1):
    context = replace(kept_quantized(folder, groups, quantization, CPU), ep_size=ep_size)
    model = Decoder(context, 12)
    model.heads = [model.lm_head, model.lm_head.subset(torch.arange(9, 40)), model.lm_head.in_fp8()]
    return model


def check_reload(old, new, groups, quantization=None, ep_size=1):
    model, fresh = (load(folder, groups, quantization, ep_size) for folder in (old, new))
    assert not logits_of(model).equal(logits_of(fresh))
    model.parameters.load(kept_quantized(new, Groups(), device=CPU).weights)
    model.parameters.refresh()
    assert logits_of(model).equal(logits_of(fresh)), new.name


def check_on_two_ranks(rank, cases):
    world = Group(dist.group.WORLD)
    for old, new, quantization in cases:
        check_reload(old, new, Groups(world, world, world), quantization, 1 + ("Moe" in new.name))


@SAME_PROCESS
def test_every_family_and_format_at_tp_2(families, hybrids, tmp_path):
    cases = [
        (old, perturbed(old, tmp_path / name), None) for name, old in (families | hybrids).items()
    ]
    cases.append((families["Glm4Moe"], tmp_path / "Glm4Moe", "fp8"))
    pair = (families["DeepseekV3"], tmp_path / "DeepseekV3")
    cases.append(
        (*(fp8.save_copies(f, tmp_path / f"8{n}", "deepseek")[0] for n, f in enumerate(pair)), None)
    )
    wide = tiny.save_target(tmp_path / "wide", hidden_size=96, intermediate_size=96)
    pair = (wide, perturbed(wide, tmp_path / "wide2"))
    cases.append(
        (*(four_bit.save_copies(f, tmp_path / f"4{f.name}", "int4")[0] for f in pair), None)
    )
    run_on_ranks(2, check_on_two_ranks, cases)


def test_prepacked_and_tied_weights_a_tensor_at_a_time(tmp_path):
    sizes = {"hidden_size": 264, "intermediate_size": 264, "num_hidden_layers": 1}
    old = tiny.save_target(tmp_path / "old", tie_word_embeddings=True, **sizes)
    new = perturbed(old, tmp_path / "new")
    model = load(old, Groups())
    logits_of(model)
    for name, tensor in load_file(new / "model.safetensors").items():
        model.parameters.load(NamedTensors({name: tensor}, {}, "the update", CPU, torch.float32))
    model.parameters.refresh()
    assert logits_of(model).equal(logits_of(load(new, Groups())))


def test_unquantized_weights_are_rounded_for_fp8_and_refused_for_4_bits(target, tmp_path):
    new = perturbed(target, tmp_path / "new")
    model = load(fp8.save_copies(target, tmp_path / "old", "per row")[0], Groups())
    model.parameters.load(kept_quantized(new, Groups(), device=CPU).weights)
    model.parameters.refresh()
    assert logits_of(model).equal(logits_of(load(new, Groups(), "fp8")))

    model = load(four_bit.save_copies(target, tmp_path, "int4")[0], Groups())
    with pytest.raises(ConfigError, match="_proj is not quantized as it was"):
        model.parameters.check(Checkpoint(new, CPU, torch.float32))
