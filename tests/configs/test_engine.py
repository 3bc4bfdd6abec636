import json
import pickle

import pytest

from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from outrider.configs.speculative.resolve import BUNDLED_HEAD
from tests.support import tiny

CPU = Hardware(num_gpus=0, has_cpu_bfloat16=False)


def resolved(hardware=CPU, **values):
    return resolve(Settings.parse(values), hardware)


def test_the_bundled_head_is_used_only_for_its_own_model(target):
    assert resolved().draft.folder == BUNDLED_HEAD
    assert resolved(speculative_algorithm="none").draft is None
    assert resolved(model_path=str(target)).draft is None
    with pytest.raises(ConfigError, match="needs --speculative-draft-model-path"):
        resolved(model_path=str(target), speculative_algorithm="EAGLE3")


def test_device_and_dtype():
    def choice(*hardware, **values):
        config = resolved(Hardware(*hardware), **values)
        return config.device, config.dtype

    assert choice(False, False) == ("cpu", "float32")
    assert choice(False, True) == ("cpu", "bfloat16")
    assert choice(True, False) == ("cuda", "bfloat16")
    assert choice(True, False, device="cpu", dtype="half") == ("cpu", "float16")
    with pytest.raises(ConfigError, match="sees no GPU"):
        resolved(device="cuda")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM is not supported"),
        ({"quantization_config": {"quant_method": "quark"}}, r"quantized \(quark\)"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "'dynamic'",
        ),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"architectures": "LlamaForCausalLM"}, "architectures"),
        ({"rope_parameters": {"rope_theta": "1e4"}}, "rope_parameters.rope_theta"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"eos_token_id": "256"}, "eos_token_id"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"draft_vocab_size": 9}, "is a draft head"),
        ({"max_position_embeddings": 64}, "--context-length is 100, but the model has 64"),
    ],
)
def test_a_model_that_cannot_be_served(target, tmp_path, fields, cause):
    with pytest.raises(ConfigError, match=cause):
        resolved(model_path=str(tiny.edited_copy(target, tmp_path, **fields)), context_length=100)


def test_the_end_tokens_of_a_multimodal_configs_text_model(target, tmp_path):
    text = json.loads((target / "config.json").read_text()) | {"eos_token_id": 7}
    folder = tiny.edited_copy(target, tmp_path, eos_token_id=None, text_config=text)
    assert resolved(model_path=str(folder)).eos_token_ids == {7, tiny.EOS}


def test_ranks_get_the_engines_settings_and_not_the_servers(target, monkeypatch):
    monkeypatch.setenv("OUTRIDER_API_KEY", "hush")
    config = resolved(model_path=str(target), port=1234, page_size=4)
    assert b"hush" in pickle.dumps(config)
    assert b"hush" not in pickle.dumps(config.for_ranks())
    assert config.for_ranks().effective_settings() == config.effective_settings() | {"port": 30000}
    # A CPU's KV cache is sized by whether --mem-fraction-static was given.
    assert "mem_fraction_static" not in config.for_ranks().settings.model_fields_set


def test_a_kv_cache_dtype_must_be_the_one_that_is_used(target):
    assert resolved(model=target, kv_cache_dtype="float32").dtype == "float32"
    with pytest.raises(ConfigError, match="bfloat16 is not supported with --dtype float32"):
        resolved(model=target, kv_cache_dtype="bfloat16")
