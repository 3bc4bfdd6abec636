"""A server with all of the operator's flags: TLS, two keys, a JSON log, traces and profiles."""

import gzip
import json
import signal
import ssl
import subprocess
from pathlib import Path
from unittest import mock

import httpx2
import pytest
from ray.serve.config import HTTPOptions

from outrider.cluster.serve import launch, ray_internals
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from tests.support.collector import Collector, attributes_of
from tests.support.servers import Server

ADMIN, USER = {"Authorization": "Bearer admin-secret"}, {"x-api-key": "user-secret"}


def certificate(folder, *options):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    subprocess.run([*command.split(), *options], cwd=folder, check=True, capture_output=True)
    return {"ssl_certfile": str(folder / "cert.pem"), "ssl_keyfile": str(folder / "key.pem")}


def test_tls_files_are_checked_before_the_server_starts(tmp_path):
    files = certificate(tmp_path, "-nodes")
    Settings(**files).check_tls_files()
    with pytest.raises(ConfigError, match="No such file"):
        Settings(**files | {"ssl_keyfile": str(tmp_path / "none")}).check_tls_files()
    with pytest.raises(ConfigError, match="unencrypted key"):
        Settings(**certificate(tmp_path, "-passout", "pass:hush")).check_tls_files()


def test_tls_is_refused_where_serve_already_runs_without_it(monkeypatch):
    client = mock.Mock(http_config=HTTPOptions(host="127.0.0.1", port=30000))
    monkeypatch.setattr(ray_internals, "_get_global_client", lambda **_: client)
    monkeypatch.setattr(launch, "serve", mock.MagicMock())
    with launch._serve_instance(mock.Mock(settings=Settings())):
        launch.serve.start.assert_not_called()
    config = mock.Mock(settings=Settings(ssl_certfile="cert.pem", ssl_keyfile="key.pem"))
    with pytest.raises(ConfigError, match="--port 30000, and no --ssl-certfile"):
        launch._serve_instance(config).__enter__()


@pytest.mark.slow
def test_everything_at_once(tmp_path, target):
    trust = ssl.create_default_context(cafile=certificate(tmp_path, "-nodes")["ssl_certfile"])
    flags = f"--model-path {target} --device cpu --tp-size 2 --dp-size 2 --max-total-tokens 999"
    flags += " --ssl-certfile cert.pem --ssl-keyfile key.pem --admin-api-key admin-secret"
    flags += " --public-metrics --log-format json --torch-profiler-dir profiles"
    flags += " --allowed-origins https://ui.test --otlp-traces-endpoint 127.0.0.1:{grpc}"
    with (
        Collector() as collector,
        Server(tmp_path, *flags.format(**collector.ports).split(), key="user-secret") as server,
    ):
        url = f"https://127.0.0.1:{server.wait_until_ready().port}"
        with httpx2.Client(base_url=url, verify=trust, timeout=120, trust_env=False) as http:
            assert http.get("/metrics").status_code == 200
            preflight = {"Origin": "https://ui.test", "Access-Control-Request-Method": "POST"}
            assert http.options("/v1/completions", headers=preflight).status_code == 200
            assert http.post("/start_profile", headers=USER).status_code == 403
            elsewhere = {"output_dir": str(tmp_path / "elsewhere")}
            assert http.post("/start_profile", headers=ADMIN, json=elsewhere).status_code == 400
            assert http.post("/start_profile", headers=ADMIN).status_code == 200

            body = {"prompt": ["private", "matter"], "max_tokens": 4, "stream": True}
            reply = http.post("/v1/completions", json=body, headers=USER | {"X-Request-Id": "mine"})
            assert reply.text.endswith("data: [DONE]\n\n")
            assert http.post("/flush_cache", headers=ADMIN).status_code == 200
            profiles = http.post("/stop_profile", headers=ADMIN).json()["traces"]
            assert http.post("/stop_profile", headers=ADMIN).status_code == 400
            ranks = http.get("/server_info", headers=USER).json()["ranks"]
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(120) == 0

    assert sorted(map(Path, profiles)) == sorted((tmp_path / "profiles").iterdir())
    assert len(profiles) == len(ranks) == 4
    for rank in ranks:
        (path,) = (path for path in profiles if f"-pid{rank['pid']}-rank{rank['rank']}-" in path)
        assert b'"step 0"' in gzip.decompress(Path(path).read_bytes())

    (span,) = collector.spans("POST /v1/completions")
    assert attributes_of(span)["outrider.request_id"] == "mine"
    assert [each.parent_span_id for each in collector.spans("llm_request")] == [span.span_id] * 2
    assert collector.spans("GET /server_info")  # the last, which only the shutdown has sent

    text = server.log.read_text()
    log = [json.loads(line) for line in text.splitlines()]
    names = {f"{rank['replica']} rank {rank['rank']}" for rank in ranks}
    names |= {f"{rank['replica']} core" for rank in ranks}
    assert {entry["process"] for entry in log} == {"cli", "api", *names}
    assert f"Outrider is ready at {url}" in text
    (access,) = (entry for entry in log if entry.get("request_id") == "mine")
    assert (access["message"], access["prompt_tokens"]) == ("POST /v1/completions", 13)
    for secret in ("private", "user-secret", "admin-secret"):
        assert secret not in text + str(collector.exports)
