import pytest

from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings


@pytest.mark.parametrize(
    ("given", "names"), [(None, []), ("a b", ["a b"]), (["b", "a"], ["b", "a"])]
)
def test_served_model_names(given, names):
    assert Settings.parse({"served_model_name": given}).served_model_names == names


@pytest.mark.parametrize(
    "given",
    [
        '["https://a.test", "http://[::1]:3000"]',
        ['["https://a.test"]', "http://[::1]:3000"],
        ["https://A.test/", "http://[::1]:3000"],
        ["https://a.test:443", "http://[::1]:3000"],
    ],
)
def test_origins(given):
    settings = Settings.parse({"allowed_origins": given})
    assert settings.allowed_origins == ["https://a.test", "http://[::1]:3000"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("served-model-name", ["a", ""]),
        ("allowed-origins", "a.test"),
        ("allowed-origins", "https://a.test/page"),
        ("allowed-origins", "[*]"),
        ("allowed-origins", "http://a.test:99999"),
        ("otlp-traces-endpoint", ""),
        ("otlp-traces-endpoint", "localhost"),
        ("otlp-traces-endpoint", "http://localhost/"),
        ("otlp-traces-endpoint", "localhost:0"),
        ("otlp-traces-endpoint", "localhost:99999"),
        ("otlp-traces-endpoint", "localhost:4318/v1/traces"),
        ("ssl-certfile", "without-a-key.pem"),
        ("admin-api-key", ""),
    ],
)
def test_a_bad_value_is_refused_by_its_flag(name, value):
    with pytest.raises(ConfigError, match=f"--{name}"):
        Settings.parse({name: value})


@pytest.mark.parametrize(
    "endpoint", ["[::1]:4317", "http://a.test:4317/", "https://a.test", "http://a.test/v1/traces"]
)
def test_a_collectors_address(endpoint):
    assert Settings.parse({"otlp_traces_endpoint": endpoint}).otlp_traces_endpoint == endpoint


def test_the_admin_key_comes_from_the_environment_and_is_never_shown(monkeypatch):
    monkeypatch.setenv("OUTRIDER_ADMIN_API_KEY", "hush\n")
    assert Settings().admin_api_key.get_secret_value() == "hush"
    assert "admin_api_key" not in Settings().model_dump()
    monkeypatch.setenv("OUTRIDER_ADMIN_API_KEY", " ")
    with pytest.raises(ConfigError, match="OUTRIDER_ADMIN_API_KEY is blank"):
        Settings().check_api_key()


@pytest.mark.parametrize("variable", ["SGLANG_TORCH_PROFILER_DIR", "VLLM_TORCH_PROFILER_DIR"])
def test_the_peers_variables_name_the_profilers_folder(monkeypatch, variable):
    monkeypatch.setenv(variable, "traces")
    assert Settings().torch_profiler_dir == "traces"
