"""A draft head's config is read for what its layers need, and other drafts are refused by name."""

import json

import pytest

from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from tests.support import tiny

PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
NULLS = (
    *("attention_bias", "mlp_bias", "hidden_act", "tie_word_embeddings", "use_cache", "head_dim"),
    *("rope_theta", "rms_norm_eps", "max_position_embeddings", "num_hidden_layers", "model_type"),
    *("initializer_range", "vocab_size", "v_head_dim", "num_key_value_heads"),
)
LAYER = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 6, "vocab_size": 260}


def read(target, folder, fields, is_nested=False):
    """The draft's config. No weights are read."""
    layer = LAYER | fields
    config = {"transformer_layer_config": layer} if is_nested else layer
    (folder / "config.json").write_text(json.dumps({"draft_vocab_size": 100} | config))
    paths = {"model_path": str(target), "speculative_draft_model_path": str(folder)}
    settings = Settings.parse(paths | {"load_format": "dummy"})
    return resolve(settings, Hardware(0, False)).draft.config


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "fields",
    [
        *({name: None} for name in NULLS),
        {"rope_parameters": {"rope_type": None, "rope_theta": None}},
        {"layer_types": ["full_attention"] * 36},
        {"layer_types": ["linear_attention", "full_attention"]},
        {"sliding_window": 0, "use_sliding_window": False},
        {"eos_token_id": -1, "pad_token_id": [1, 2]},
        {"num_experts": 0, "qk_rope_head_dim": 0, "text_config": {"head_dim": 0}},
        {"partial_rotary_factor": 0.5},
        {"rope_parameters": PLAIN_ROPE | {"partial_rotary_factor": 0.25}},
        {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}},
        {"rope_parameters": {"full_attention": PLAIN_ROPE, "sliding_attention": {"rope_theta": 5}}},
        {"quantization_config": {"quant_method": "awq", "bits": 4}},
    ],
    ids=json.dumps,
)
def test_null_fields_and_the_targets_fields_change_nothing(target, tmp_path, fields, is_nested):
    assert read(target, tmp_path, fields, is_nested) == read(target, tmp_path, {}, is_nested)


def test_a_null_option_does_not_hide_the_one_at_the_top_level(target, tmp_path):
    assert read(target, tmp_path, {"fc_norm": True, "eagle_config": {"fc_norm": None}}).fc_norm


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"hidden_act": "relu"}, "hidden_act 'relu' is not supported"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ({"rope_theta": "high"}, "rope_theta"),
        ({"rope_parameters": 7}, "rope_parameters"),
        ({"num_attention_heads": "6"}, "num_attention_heads"),
        ({"hidden_size": "48", "head_dim": 8}, "hidden_size: Input should be"),
        ({"layer_types": 3}, "layer_types"),
        ({"layer_types": ["sliding_attention"], "sliding_window": -1}, "sliding_window"),
    ],
)
def test_a_field_that_the_layers_read_is_still_checked(target, tmp_path, fields, cause):
    with pytest.raises(ConfigError, match=cause):
        read(target, tmp_path, fields, is_nested=True)


@pytest.mark.parametrize(
    "name",
    [
        "DFlash2BeamDraftModel",
        "DominoDraftModel",
        "PEagleDraftModel",
        "Eagle3DeepseekV2ForCausalLM",
    ],
)
def test_another_kind_of_draft_is_refused_from_its_config(target, tmp_path, name):
    with pytest.raises(ConfigError, match=f"is a {name}, which is not supported"):
        read(target, tmp_path, {"architectures": [name]})


def test_a_head_without_a_draft_vocabulary_is_not_taken_for_eagle3(target, tmp_path):
    head = tiny.edited_copy(target, tmp_path, num_hidden_layers=1, draft_vocab_size=None)
    paths = {"model_path": str(target), "speculative_draft_model_path": str(head)}
    config = resolve(Settings.parse(paths | {"load_format": "dummy"}), Hardware(0, False))
    assert config.draft.algorithm == "EAGLE"
