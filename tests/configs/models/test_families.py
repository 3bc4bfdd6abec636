import json

import pytest
import transformers

from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import read_model_config
from outrider.configs.settings import Settings
from tests.support import tiny

INT4 = {
    "config_groups": {"0": {"weights": {"type": "int", "num_bits": 4}}},
    "format": "int-quantized",
}


@pytest.mark.parametrize("name", ["Mamba2", "Jamba", "Lfm2", "RecurrentGemma"])
def test_other_recurrent_models_are_refused_by_name(name, tmp_path):
    config = getattr(transformers, f"{name}Config")(architectures=[f"{name}ForCausalLM"])
    config.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=f"{name}ForCausalLM is not supported; these are"):
        read_model_config(tmp_path)


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("Qwen3Moe", {"quantization_config": {"quant_method": "quark"}}, r"quantized \(quark\)"),
        ("Qwen3Moe", {"quantization_config": {"quant_method": "gptq", "bits": 8}}, "with bits 8"),
        (
            "Qwen3Moe",
            {"quantization_config": {"quant_method": "gptq", "desc_act": True}},
            "desc_act",
        ),
        *(
            ("Qwen3Moe", {"quantization_config": {"quant_method": method, key: value}}, cause)
            for method, key, value, cause in [
                ("awq", "version", "gemv", "gemv"),
                ("awq", "format", "gemv", "gemv"),
                ("gptq", "format", "marlin", "marlin"),
                ("gptq", "is_marlin_format", True, "marlin"),
                ("gptq", "dynamic", {"+:.*mlp.*": {"bits": 8}}, "with bits 8"),
                ("compressed-tensors", "sparsity_config", {"format": "sparse-bitmask"}, "sparse"),
            ]
        ),
        (
            "Qwen3Moe",
            {"quantization_config": {"quant_method": "compressed-tensors"} | INT4},
            r"quantized \(compressed-tensors int4 with format int-quantized\)",
        ),
        (
            "Qwen3Moe",
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128]}},
            "weight_block_size",
        ),
        ("Qwen3Moe", {"num_experts_per_tok": 8}, "num_experts_per_tok must be 1 to 7"),
        ("Qwen3Moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("DeepseekV2", {"topk_method": "noaux_tc"}, "topk_method 'noaux_tc' is not supported"),
        ("DeepseekV2", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("DeepseekV3", {"n_group": 5}, "n_group must divide"),
        ("DeepseekV3", {"n_group": 12}, "two experts or more"),
        ("DeepseekV3", {"scoring_func": "softmax"}, "scoring_func"),
        ("DeepseekV3", {"qk_rope_head_dim": 7}, "qk_rope_head_dim"),
        ("DeepseekV3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("Glm4Moe", {"hidden_act": "gelu"}, "hidden_act"),
        ("Gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("Qwen3_5", {"linear_num_key_heads": 4}, "key heads or groups must divide"),
        ("Qwen3_5", {"linear_conv_kernel_dim": 1}, "width must be 2 to 16"),
        ("Qwen3_5", {"linear_key_head_dim": 0}, "linear_key_head_dim"),
        ("Qwen3_5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("Qwen3_5", {"attn_output_gate": False}, "attn_output_gate"),
        ("NemotronH", {"time_step_limit": [0.0, 0.1]}, "time_step_limit"),
        ("NemotronH", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
    ],
)
def test_what_the_layers_do_not_compute_is_refused(
    families, hybrids, tmp_path, family, fields, cause
):
    with pytest.raises(ConfigError, match=cause):
        read_model_config(tiny.edited_copy((families | hybrids)[family], tmp_path, **fields))


@pytest.mark.parametrize(
    ("family", "flags", "cause"),
    [
        ("Gemma3", {"tp_size": 2, "ep_size": 2}, "the model has 0 routed experts"),
        ("Qwen3Moe", {"tp_size": 8, "attn_dp_size": 2, "ep_size": 8}, "has 7 routed experts"),
        ("Qwen3Moe", {"tp_size": 3, "ep_size": 2}, "--ep-size 2 must divide --tp-size 3"),
    ],
)
def test_an_ep_size_that_does_not_fit(families, family, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        resolve(Settings(model_path=str(families[family]), **flags), Hardware(0, False))


def test_deepseek_v3s_config_in_its_older_spelling(pytestconfig):
    model = read_model_config(pytestconfig.rootpath / "configs/shapes/deepseek-v3-5-layers")
    assert (model.head_dim, model.rotary_dim, model.max_position_embeddings) == (192, 64, 163840)
    assert model.attention_scale == pytest.approx(0.13523, rel=1e-4)
    assert (model.rope["rope_type"], model.fp8.block) == ("yarn", (128, 128))


def test_a_mistral_that_names_its_layers_has_windows_in_those_alone(tmp_path):
    kinds = ["full_attention", "sliding_attention"]
    config = {"model_type": "mistral", "num_hidden_layers": 2, "sliding_window": 9}
    (tmp_path / "config.json").write_text(json.dumps(config | {"layer_types": kinds}))
    assert read_model_config(tmp_path).windows == (None, 9)


def test_a_quantization_that_only_modelopts_file_names_is_refused(target, tmp_path):
    path = tiny.edited_copy(target, tmp_path) / "hf_quant_config.json"
    path.write_text(json.dumps({"quantization": {"quant_algo": "NVFP4_AWQ"}}))
    with pytest.raises(ConfigError, match=r"quantized \(modelopt NVFP4_AWQ\)"):
        read_model_config(tmp_path)


def test_an_unsupported_architecture_is_named_whatever_its_fields(target, tmp_path):
    tiny.edited_copy(target, tmp_path, architectures=["NewForCausalLM"], head_dim=0)
    with pytest.raises(ConfigError, match="NewForCausalLM is not supported"):
        read_model_config(tmp_path)


@pytest.mark.parametrize(
    "fields", [{"rope_theta": None}, {"draft_vocab_size": None}, {"sliding_window": 0}]
)
def test_a_field_that_says_nothing_changes_nothing(families, tmp_path, fields):
    model = families["Qwen3Moe"]
    edited = tiny.edited_copy(model, tmp_path, **fields)
    assert read_model_config(edited) == read_model_config(model)


@pytest.mark.parametrize(
    "fields", [{"num_local_experts": None}, {"rope_theta": None, "rope_parameters": None}]
)
def test_a_null_that_the_layers_need_is_refused(families, tmp_path, fields):
    with pytest.raises(ConfigError, match=r"num_experts|rope_theta"):
        read_model_config(tiny.edited_copy(families["Qwen3Moe"], tmp_path, **fields))


@pytest.mark.parametrize("value", [0, None])
def test_fields_that_only_other_families_read_may_hold_anything(families, tmp_path, value):
    """Qwen3-Coder's config has a shared expert of size 0."""
    names = ("shared_expert_intermediate_size", "conv_kernel", "n_groups", "rotary_dim")
    edited = tiny.edited_copy(families["Qwen3Moe"], tmp_path, **dict.fromkeys(names, value))
    assert read_model_config(edited) == read_model_config(families["Qwen3Moe"])


def test_gptqs_list_of_unquantized_layers_is_left_to_the_tensors(target, tmp_path):
    fields = {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn.*": {}, "lm_head": {}}}
    assert read_model_config(
        tiny.edited_copy(target, tmp_path, quantization_config=fields)
    ).four_bit
