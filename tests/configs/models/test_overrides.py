import json

import pytest

from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import read_model_config
from outrider.configs.settings import Settings
from tests.support import tiny
from tests.support.engines import GREEDY, make_engine

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LINEAR = {"rope_type": "linear", "factor": 2.0}
STYLES = {
    "older": {"rope_theta": 5e5, "rope_scaling": LINEAR},
    "newer": {"rope_parameters": LINEAR | {"rope_theta": 5e5}},
}


def resolved(folder, overrides):
    settings = Settings.parse({"model": folder, "hf_overrides": overrides, "load_format": "dummy"})
    return resolve(settings, Hardware(0, False))


@pytest.mark.parametrize("is_multimodal", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_rope_overrides_under_either_name(target, tmp_path, style, is_multimodal):
    fields = json.loads((target / "config.json").read_text())
    del fields["rope_parameters"]
    fields |= STYLES[style]
    fields = {"model_type": "llama", "text_config": fields} if is_multimodal else fields
    (tmp_path / "config.json").write_text(json.dumps(fields))
    for overrides, rope in (
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 5e5}),
        ({"rope_parameters": YARN | {"rope_theta": 7}}, YARN | {"rope_theta": 7}),
        ({"rope_theta": 7}, LINEAR | {"rope_theta": 7}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 5e5}),
        ({"rms_norm_eps": 0.1}, LINEAR | {"rope_theta": 5e5}),
    ):
        assert read_model_config(tmp_path, overrides).rope == rope
        assert read_model_config(tmp_path, {"text_config": overrides}).rope == rope


def test_an_override_gives_the_output_of_an_edited_config(target, tmp_path):
    def generate(folder, **settings):
        with make_engine(folder, **settings) as engine:
            return engine.generate(None, GREEDY, tiny.prompts(30)[0])["output_ids"]

    fields = {"rope_parameters": YARN | {"rope_theta": 100}}
    edited = generate(tiny.edited_copy(target, tmp_path, **fields))
    assert generate(target, hf_overrides=fields, context_length="2K") == edited != generate(target)


def test_a_misspelled_override_gets_a_warning(target, caplog):
    config = resolved(target, {"rope_scalling": YARN, "rope_theta": 7, "eos_token_id": 5})
    assert caplog.messages == [
        "--hf-overrides: rope_scalling is not in config.json, and has no effect"
    ]
    assert config.eos_token_ids == {5, tiny.EOS}


@pytest.mark.parametrize("overrides", [{"hidden_size": "big"}, {"text_config": 1}])
def test_an_override_of_the_wrong_type(target, overrides):
    with pytest.raises(ConfigError, match=f"is not valid: {next(iter(overrides))}"):
        resolved(target, overrides)
