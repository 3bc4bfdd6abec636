"""A 4-bit checkpoint gives the logits of its dequantized weights."""

import math
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoTokenizer
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from outrider.configs.errors import ConfigError
from outrider.kernels.dispatch import Op
from outrider.workers.distributed.groups import Group, Groups
from outrider.workers.weights.checkpoint import Checkpoint
from tests.support import four_bit, fp8, tiny
from tests.support.engines import GREEDY, make_engine
from tests.workers.models.forward import TOKENS, kept_quantized, reference, run, run_context
from tests.workers.ranks import SAME_PROCESS, run_on_ranks

# Half of 96 is no multiple of MXFP4's group of 32.
SIZES = {"hidden_size": 96, "intermediate_size": 96, "moe_intermediate_size": 96, "head_dim": 16}
REAL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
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
        expected, context = reference(widened).logits[0], kept_quantized(packed, Groups())
        assert_close(run(packed, Groups())[0], expected)
        assert_close(run_context(context)[0], expected)
        assert context.weights.num_bytes < 0.3 * (widened / "model.safetensors").stat().st_size


def check_sharded(rank, folder, expected):
    world = Group(dist.group.WORLD)
    assert_close(run(folder, Groups(world, world, world), device=CPU)[0], expected)
    context = kept_quantized(folder, Groups(world, world, world), device=CPU)
    assert_close(run_context(context)[0], expected)


@SAME_PROCESS
def test_a_shard_may_cut_a_group(source, tmp_path):
    packed, widened = four_bit.save_copies(source, tmp_path, "mxfp4")
    run_on_ranks(2, check_sharded, packed, reference(widened).logits[0])


def save_gpt_oss(folder):
    """With experts in MXFP4 as published, and with transformers' reading of those."""
    source = tiny.save_target(folder / "source", "GptOss", **SIZES, num_hidden_layers=2)
    packed, widened = {}, {}
    for name, weight in load_file(source / "model.safetensors").items():
        if weight.ndim == 3:
            groups = (len(weight), weight.shape[2], weight.shape[1] // 32)
            blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            scales = torch.randint(119, 124, groups, dtype=torch.uint8)
            packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    mxfp4 = {"quant_method": "mxfp4"}
    return (
        tiny.edited_copy(source, folder / "packed", packed, quantization_config=mxfp4),
        tiny.edited_copy(source, folder / "widened", widened),
    )


@SAME_PROCESS
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_gpt_oss_as_published_sharded_and_through_the_kernels(tmp_path, monkeypatch):
    packed, widened = save_gpt_oss(tmp_path)
    expected = reference(widened).logits[0]
    run_on_ranks(2, check_sharded, packed, expected)
    monkeypatch.setattr(Op, "__call__", lambda op, *arguments: op.kernel(*arguments))
    monkeypatch.setattr("outrider.kernels.attention.paged_tiling._PROGRAMS_TO_FILL_GPU", 1)
    assert_close(run_context(kept_quantized(packed, Groups()), tokens=TOKENS[:4])[0], expected[:4])


@pytest.mark.slow
@pytest.mark.parametrize("format_name", ["int4", "nvfp4"])
def test_real_weights_have_the_perplexity_that_transformers_gives_them(tmp_path, format_name):
    source = Path(snapshot_download(REAL_MODEL, allow_patterns=["*.json", "model.safetensors"]))
    packed, widened = four_bit.save_copies(source, tmp_path, format_name)
    tokens = AutoTokenizer.from_pretrained(source).encode(Path("docs/design.md").read_text())[:512]
    scored = make_engine(packed, chunked_prefill_size=512).generate(
        input_ids=tokens,
        sampling_params={"max_new_tokens": 0},
        return_logprob=True,
        logprob_start_len=0,
    )
    logprobs = [row[0] for row in scored["meta_info"]["input_token_logprobs"][1:]]
    loss = F.cross_entropy(reference(widened, tokens).logits[0, :-1], torch.tensor(tokens[1:]))
    ours, theirs = math.exp(-sum(logprobs) / len(logprobs)), math.exp(loss)
    print(f"perplexity in {format_name}: {ours:.3f} here, {theirs:.3f} in transformers")
    assert ours == pytest.approx(theirs, rel=0.005)


@pytest.mark.parametrize("names_fp8", [True, False])
def test_fp8_attention_and_lm_head_beside_4_bit_mlps(source, tmp_path, names_fp8):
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
        quantization_config=fields | {"config_groups": groups} if names_fp8 else fields,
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
        ({"scales": torch.ones(0, 8)}, "no 4-bit format"),
    ],
)
def test_a_layer_that_is_not_whole_is_named(target, tmp_path, parts, cause):
    whole = {"qweight": words(1).expand(1, 8), "qzeros": words(1), "scales": torch.ones(1, 8)}
    given = {name: x for name, x in (whole | parts).items() if x is not None}
    with pytest.raises(ConfigError, match=f"^x .*{cause}"):
        read_layer(target, tmp_path, (8, 8), **given)


@pytest.mark.parametrize("zeros", [None, torch.zeros(8, 1, dtype=torch.int8)])
def test_missing_or_unpacked_zero_points_are_not_guessed(target, tmp_path, zeros):
    groups = {"0": {"weights": {"type": "int", "num_bits": 4, "symmetric": False}}}
    fields = four_bit.FORMATS["int4"][0] | {"config_groups": groups}
    source = tiny.edited_copy(target, tmp_path / "source", quantization_config=fields)
    parts = {"weight_packed": words(1).expand(8, 1), "weight_shape": torch.tensor([8, 8])}
    parts |= {"weight_scale": torch.ones(8, 1)} | (
        {} if zeros is None else {"weight_zero_point": zeros}
    )
    with pytest.raises(ConfigError, match=r"^x .*(only the tensors|not packed)"):
        read_layer(source, tmp_path / "model", (8, 8), **parts)
