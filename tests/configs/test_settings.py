import pytest

from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings, read_settings_file


@pytest.mark.parametrize(
    "raw",
    [
        b"model-path: m\npage_size: 4\n",
        b"\xef\xbb\xbf--model: m\r\n\r\npage-size: '4'  # a comment\r\n",
        "model_path: m\npage-size: 4\n".encode("utf-16"),
        b'{"model-path": "m", "page-size": 4}',
    ],
)
def test_config_files_as_people_save_them(tmp_path, raw):
    (tmp_path / "c.yaml").write_bytes(raw)
    assert Settings.parse(read_settings_file(tmp_path / "c.yaml")) == Settings(
        model_path="m", page_size=4
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("page-sise: 4", "--page-sise: unknown"),
        ("port: yes", "--port"),
        ("- port", "must map flag names"),
        ("port: [", "not valid YAML"),
        ("page-size: 4\npage_size: 8", "sets page-size twice"),
        ("tp: 4\ntensor-parallel-size: 8", "sets tp-size twice"),
        ("hf-overrides: &a {b: *a}", "contains itself"),
        ("random-seed: 1", "use seed"),
        ("chunked-prefill-size: 0", "must be positive, or -1"),
    ],
)
def test_a_bad_config_file(tmp_path, text, cause):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        Settings.parse(read_settings_file(tmp_path / "c.yaml"))


def test_yaml_does_not_reinterpret_values(tmp_path):
    text = "revision: 0123\nserved-model-name: 1.10\npage-size: 010\nport:\ndisable-cuda-graph: yes"
    (tmp_path / "c.yaml").write_text(text)
    assert Settings.parse(read_settings_file(tmp_path / "c.yaml")) == Settings(
        revision="0123", served_model_name="1.10", page_size=10, disable_cuda_graph=True
    )


@pytest.mark.parametrize(
    "text",
    [
        "speculative-config: {model: d, revision: 0123, num_speculative_tokens: 2}\n"
        "hf-overrides:\n  rope_theta: 1e6\n  name: '7'\n"
        "default-chat-template-kwargs:\n  enable_thinking: off\n  effort: none\n"
        "no-enable-prefix-caching: true\nenable-lora: false\nmax-model-len: 32k",
        """speculative_config: '{"model":"d","revision":"0123","num_speculative_tokens":2}'\n"""
        """hf_overrides: '{"rope_theta": 1e6, "name": "7"}'\n"""
        "default-chat-template-kwargs.enable_thinking: false\n"
        "default-chat-template-kwargs.effort: none\n"
        "enable-prefix-caching: no\nmax_model_len: 32000",
    ],
)
def test_a_file_of_vllms_flags(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text)
    assert Settings.parse(read_settings_file(tmp_path / "c.yaml")) == Settings(
        speculative_draft_model_path="d",
        speculative_draft_model_revision="0123",
        speculative_num_steps=2,
        speculative_eagle_topk=1,
        hf_overrides={"rope_theta": 1e6, "name": "7"},
        default_chat_template_kwargs={"enable_thinking": False, "effort": "none"},
        disable_radix_cache=True,
        context_length=32000,
    )
