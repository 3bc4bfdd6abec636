"""A 4-bit checkpoint gives the logits of its dequantized weights."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from outrider.configs.errors import ConfigError
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.weights.checkpoint import Checkpoint
from tests.support import four_bit, fp8, tiny
from tests.support.engines import GREEDY, make_engine
from tests.workers.models.forward import reference, run
from tests.workers.ranks import SAME_PROCESS, run_on_ranks

# Half of 96 is no multiple of MXFP4's group of 32.
SIZES = {"hidden_size": 96, "intermediate_size": 96, "moe_intermediate_size": 96, "head_dim": 16}
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save_target(tmp_path_factory.mktemp("source"), "Qwen3Moe", **SIZES, vocab_size=288)


def assert_close(actual, expected, format_name=""):
    # compressed-tensors rounds its dequantized NVFP4 to bfloat16.
    tolerance = 5e-3 if format_name == "nvfp4" else 1e-5
    assert (actual - expected).norm() / expected.norm() < tolerance


@pytest.mark.parametrize("format_name", four_bit.FORMATS)
def test_each_format_as_its_library_writes_it(source, tmp_path, format_name):
    packed, widened = four_bit.save_copies(source, tmp_path, format_name, ("_proj", "lm_head"))
    weights = Checkpoint(packed, CPU, torch.float32)
    for name, expected in load_file(widened / "model.safetensors").items():
        actual = weights.read(name.removeprefix("model."), tuple(expected.shape))
        assert_close(actual, expected, format_name)
    weights.check_all_read()
    if format_name != "nvfp4":  # where that rounding may change an expert
        assert_close(run(packed, Groups())[0], reference(widened).logits[0])


def check_sharded(rank, folder, expected):
    world = Group(dist.group.WORLD)
    assert_close(run(folder, Groups(world, world, world), device=CPU)[0], expected)


@SAME_PROCESS
def test_a_shard_may_cut_a_group(source, tmp_path):
    packed, widened = four_bit.save_copies(source, tmp_path, "mxfp4")
    run_on_ranks(2, check_sharded, packed, reference(widened).logits[0])


def test_fp8_attention_and_lm_head_beside_4_bit_mlps(source, tmp_path):
    packed, widened = four_bit.save_copies(source, tmp_path, "int4", (".mlp.experts", ".mlp.up"))
    in_fp8, all_widened = fp8.save_copies(
        widened, tmp_path / "8", "per row", [".mlp."], ["lm_head"]
    )
    tensors = load_file(in_fp8 / "model.safetensors")
    fields = four_bit.FORMATS["int4"][0]
    groups = fields["config_groups"] | {"1": {"weights": {"type": "float", "num_bits": 8}}}
    mixed = tiny.edited_copy(
        packed,
        tmp_path / "mixed",
        {name: x for name, x in tensors.items() if ".mlp." not in name},
        quantization_config=fields | {"config_groups": groups},
    )
    assert tensors["lm_head.weight"].dtype == torch.float8_e4m3fn
    assert_close(run(mixed, Groups())[0], reference(all_widened).logits[0])
    ours, theirs = (
        make_engine(f, device="cpu").generate("Hi", GREEDY) for f in (mixed, all_widened)
    )
    assert ours["output_ids"] == theirs["output_ids"]


def words(*nibbles):
    value = sum(nibble << 4 * place for place, nibble in enumerate(nibbles))
    return torch.tensor([[value - (value >> 31 << 32)]], dtype=torch.int32)


def read_layer(target, folder, shape, **parts):
    tensors = {f"x.{name}": x.contiguous() for name, x in parts.items()}
    weights = Checkpoint(tiny.edited_copy(target, folder, tensors), CPU, torch.float32)
    return weights.read("x.weight", shape).tolist()


def test_layouts_by_hand_for_the_libraries_that_may_be_absent(target, tmp_path):
    scales, ones = torch.full((1, 8), 2.0), words(*[1] * 8)
    awq = {"qweight": words(0, 2, 4, 6, 1, 3, 5, 15), "qzeros": ones, "scales": scales}
    expected = [[2 * (code - 1)] for code in (*range(7), 15)]
    assert read_layer(target, tmp_path, (8, 1), **awq) == expected
    gptq = awq | {"qweight": words(*range(8, 16)).expand(1, 8)}
    assert read_layer(target, tmp_path, (8, 8), **gptq) == [list(range(12, 28, 2))] * 8
    modelopt = {
        "weight": torch.tensor([[0x71, 0xAF]], dtype=torch.uint8),
        "weight_scale": torch.tensor([[1, 4]]).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(0.5),
    }
    assert read_layer(target, tmp_path, (1, 4), **modelopt) == [[0.25, 3, -12, -2]]


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"scales": None}, "has only the tensors qweight, qzeros"),
        ({"qzeros": None}, "no 4-bit format"),
        ({"g_idx": torch.arange(8).flip(0)}, "desc_act"),
    ],
)
def test_a_layer_that_is_not_whole_is_named(target, tmp_path, parts, cause):
    whole = {"qweight": words(1).expand(1, 8), "qzeros": words(1), "scales": torch.ones(1, 8)}
    given = {name: x for name, x in (whole | parts).items() if x is not None}
    with pytest.raises(ConfigError, match=f"^x .*{cause}"):
        read_layer(target, tmp_path, (8, 8), **given)
