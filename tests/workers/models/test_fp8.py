import json

import pytest
import torch

from outrider.configs.errors import ConfigError
from outrider.workers.distributed.groups import Groups
from tests.support import fp8, tiny
from tests.support.engines import GREEDY, make_engine, output_ids
from tests.workers.models.forward import kept_quantized, reference, run, run_context

UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("family", "format_name", "spared"),
    [
        ("DeepseekV3", "deepseek", ()),
        ("Qwen3Moe", "deepseek", ("k_proj",)),
        ("Glm4Moe", "per row", ()),
        ("Gemma3", "per tensor", ()),
        ("DeepseekV2", "compressed blocks", ("shared_experts",)),
    ],
)
def test_logits_equal_those_of_the_same_values_in_float32(
    families, tmp_path, family, format_name, spared
):
    folder, widened = fp8.save_copies(families[family], tmp_path, format_name, spared)
    expected, context = reference(widened).logits[0], kept_quantized(folder, Groups())
    for (logits,) in (run(folder, Groups()), run_context(context)):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-5)
    assert context.weights.num_bytes < 0.6 * (widened / "model.safetensors").stat().st_size


@pytest.mark.parametrize("in_config", [None, {}, {"quant_method": "modelopt"}])
def test_modelopts_fp8(target, tmp_path, in_config):
    folder, widened = fp8.save_copies(target, tmp_path, "per tensor")
    fields = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    kv_scale = {"model.layers.0.self_attn.k_proj.k_scale": torch.tensor(2.0)}
    config = None if in_config is None else fields | in_config
    folder = tiny.edited_copy(folder, tmp_path / "modelopt", kv_scale, quantization_config=config)
    if in_config is None:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": fields}))
    (logits,) = run(folder, Groups())
    torch.testing.assert_close(logits, reference(widened).logits[0], atol=1e-4, rtol=1e-5)


def test_rounding_at_load_gives_what_a_checkpoint_by_rows_holds(tmp_path):
    model = tiny.save_target(tmp_path / "model", attention_bias=True, mlp_bias=True)
    _, widened = fp8.save_copies(model, tmp_path, "per row")
    (logits,) = run_context(kept_quantized(model, Groups(), "fp8"))
    torch.testing.assert_close(logits, reference(widened).logits[0], atol=1e-4, rtol=1e-5)

    rounded, expected, exact = (
        output_ids(engine.generate(input_ids=tiny.prompts(5, 70, 9), sampling_params=GREEDY))
        for engine in (make_engine(model, quantization="fp8"), *map(make_engine, (widened, model)))
    )
    assert rounded == expected != exact


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"tensors": {f"{UP}_scale_inv": None}}, "up_proj.weight is torch.float8_e4m3fn"),
        ({"tensors": {f"{UP}_scale_inv": torch.ones(2, 5)}}, r"should have \[5, 2\]"),
        ({"tensors": {UP: torch.ones(80, 48)}}, "has a scale, but is torch.float32"),
        ({"quantization_config": None}, "o_proj.weight is torch.float8_e4m3fn"),
        ({"quantization_config": {"quant_method": "fp8"}}, r"should have \[48, 1\]"),
    ],
)
def test_a_wrong_scale_is_named(target, tmp_path, edit, cause):
    folder, _ = fp8.save_copies(target, tmp_path, "deepseek")
    with pytest.raises(ConfigError, match=cause):
        run(tiny.edited_copy(folder, tmp_path / "edited", **edit), Groups())
