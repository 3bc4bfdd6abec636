"""A key that was meant to be there is never silently missing, and never locks everyone out."""

from contextlib import nullcontext

import pytest

from outrider.cli.main import main
from outrider.cluster import Engine, serve_app
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings, read_settings_file

VARIABLES = ["OUTRIDER_API_KEY", "VLLM_API_KEY"]
NO_MODEL = "/no/such/model"  # where a server stops that has accepted its key


@pytest.fixture
def serve(capsys, monkeypatch):
    """Returns the error of `outrider serve`."""
    monkeypatch.setattr("outrider.cli.serve.interrupt_on_signals", lambda: None)
    monkeypatch.setattr(
        "outrider.cluster.serve.bootstrap.head.claim_port", lambda *_: nullcontext()
    )
    monkeypatch.setattr("outrider.cluster.serve.bootstrap.head.ray_session", lambda *_: None)

    def run(*flags):
        assert main(["serve", "--model-path", NO_MODEL, *map(str, flags)]) == 1
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("line", ["api-key:", "api_key: null", "api-key: ''", 'api-key: " \\n"'])
def test_a_blank_key_in_a_config_file(serve, tmp_path, line):
    (path := tmp_path / "c.yaml").write_text(line)
    assert "is blank" in serve("--config", path)
    assert NO_MODEL in serve("--config", path, "--api-key", "hush")


@pytest.mark.parametrize("value", ["", " \n"])
@pytest.mark.parametrize("variable", VARIABLES)
def test_a_blank_variable(serve, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    assert f"{variable} is blank" in serve()
    assert NO_MODEL in serve("--api-key", "hush")
    with pytest.raises(ConfigError, match=f"{variable} is blank"):
        serve_app({"model-path": NO_MODEL})


@pytest.mark.parametrize("value", [None, "", "\t"])
def test_a_blank_key_in_a_serve_config(value):
    with pytest.raises(ConfigError, match=r"--api-key:? is blank"):
        serve_app({"model-path": NO_MODEL, "api-key": value})


@pytest.mark.parametrize("key", ["hush\nhush", "hush\x7f", "\ufeffhush", "hush\udcff"], ids=ascii)
def test_a_key_that_no_client_could_send_is_refused_without_quoting_it(serve, monkeypatch, key):
    monkeypatch.setenv("OUTRIDER_API_KEY", key)
    error = serve()
    assert "OUTRIDER_API_KEY has a line break or another unprintable character" in error
    assert "hush" not in error


def test_white_space_around_a_key_is_dropped(monkeypatch, tmp_path):
    (path := tmp_path / "c.yaml").write_text("api-key: |\n  two words\n")
    monkeypatch.setenv("OUTRIDER_API_KEY", " two words\r\n")
    for values in ({}, {"api_key": "two words\n"}, read_settings_file(path)):
        assert Settings.parse(values).api_key.get_secret_value() == "two words"


def test_what_serves_no_http_needs_no_key(monkeypatch, tmp_path, target):
    monkeypatch.setenv("OUTRIDER_API_KEY", "")
    (path := tmp_path / "c.yaml").write_text(f"api-key:\nmodel: {target}\nmax-total-tokens: 64")
    assert main(["generate", "Hi", f"--config={path}", "--max-new-tokens=1", "--device=cpu"]) == 0
    Engine(model_path=str(target), api_key=None, max_total_tokens=64, device="cpu").shutdown()
