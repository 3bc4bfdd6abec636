"""Every row of the tables of other engines' flags."""

import contextlib
import random

import pytest

from outrider.configs.bench import BenchSettings
from outrider.configs.compat.aliases import ALIASES, COMMAND_LINE_ALIASES, field_name
from outrider.configs.compat.ignored import IGNORED
from outrider.configs.compat.translation import KEYED_FLAGS, PEER_FLAGS
from outrider.configs.compat.unsupported import UNSUPPORTED
from outrider.configs.compat.vllm import CONVERTERS
from outrider.configs.errors import ConfigError, UnsupportedError, as_flag
from outrider.configs.settings import Settings
from outrider.configs.training import TrainingSettings
from tests.support.commands import parse

VALUES = {"switch": "", "one": "0.5", "several": "0.5 2"}


def line_of(table):
    values = (flag.others[0] if flag.others else VALUES[flag.arity] for flag in table.values())
    return " ".join(["m", *map("{} {}".format, map(as_flag, table), values)])


def test_no_name_has_two_meanings():
    names = [*BenchSettings.model_fields, *ALIASES, *IGNORED, *UNSUPPORTED, *CONVERTERS]
    assert sorted(names) == sorted(set(names))
    targets = {field_name(flag.partition("=")[0]) for flag in COMMAND_LINE_ALIASES.values()}
    assert targets | {*ALIASES.values()} <= {*Settings.model_fields, *PEER_FLAGS, *KEYED_FLAGS}


def test_an_ignored_flag_changes_no_setting_and_is_in_the_notice(caplog):
    assert parse(line_of(IGNORED)) == Settings(model_path="m")
    (notice,) = caplog.messages
    assert notice.startswith(f"Ignoring {', '.join(map(as_flag, IGNORED))}:")


def test_only_another_engines_attention_backend_is_ignored(caplog):
    assert parse("m --attention-backend triton").attention_backend == "triton"
    assert not caplog.messages
    assert parse("m --attention-backend ROCM_AITER_FA").attention_backend is None
    assert "Ignoring --attention-backend ROCM_AITER_FA (it takes cudnn or triton)" in caplog.text


def test_a_flag_is_refused_with_its_feature_unless_its_value_is_harmless():
    with pytest.raises(UnsupportedError) as error:
        parse(line_of(UNSUPPORTED))
    features = {
        flag.strip(","): line.partition("Outrider has no ")[2]
        for line in str(error.value).split("\n")[1:]
        for flag in line.partition(" not supported")[0].split()[:-1]
    }
    assert features == {as_flag(name): flag.heading for name, flag in UNSUPPORTED.items()}
    for name, flag in UNSUPPORTED.items():
        for value in flag.harmless:
            assert Settings.parse({name: value}) == Settings()


def test_keywords_may_be_python_values():
    settings = Settings.parse(
        {
            "speculative_config": {"model": "d", "revision": 1234567, "parallel_drafting": False},
            "pipeline_parallel_size": 1,
            "lora_paths": None,
            "hf_overrides": None,
        }
    )
    assert settings == Settings(
        speculative_draft_model_path="d", speculative_draft_model_revision="1234567"
    )


def test_training_takes_aliases_but_no_flags_of_a_server():
    assert TrainingSettings.parse({"output": "o", "tensor-parallel-size": 2}).tp_size == 2
    with pytest.raises(ConfigError, match=r"--enable-metrics: unknown\n  --block-size: unknown"):
        TrainingSettings.parse({"output": "o", "enable_metrics": True, "block_size": 1})


def test_no_values_raise_anything_but_a_config_error():
    rng = random.Random(0)
    names = [*Settings.model_fields, *ALIASES, *CONVERTERS, *sorted(KEYED_FLAGS), "enable_lora"]
    names += ["no_enforce_eager", "hf_overrides.a.b", "limit_mm_per_prompt.a", "runner.a", "a.", ""]
    values = [
        None,
        True,
        0,
        2,
        -1,
        1e999,
        "",
        "2",
        "9k",
        "auto",
        "[",
        "{}",
        [],
        [{}],
        {"model": []},
    ]
    for _ in range(400):
        flags = {rng.choice(names): rng.choice(values) for _ in range(4)}
        with contextlib.suppress(ConfigError):
            Settings.parse(flags | {"enable_expert_parallel": rng.random() < 0.5})
