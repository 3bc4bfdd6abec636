"""Downloads and their failures, against a mock hub on loopback."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from outrider.configs import hub
from outrider.configs.errors import ConfigError
from tests import hub as mock_hub
from tests.servers import free_port


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        code = next(c for c in ("GatedRepo", "RevisionNotFound", "RepoNotFound") if c in self.path)
        self.send_response(404 if code == "RevisionNotFound" else 401)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("GatedRepo", "is gated, and HF_TOKEN is not set"),
        ("RevisionNotFound", "has no revision 'v2'"),
        ("RepoNotFound", "neither a folder nor a model on the hub"),
    ],
)
def test_a_refusal_is_explained(tmp_path, name, cause):
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("HF_")}
        environment |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
        }
        code = f"from outrider.configs.hub import *; fetch(Origin('org/{name}', 'v2'), ['*'], None)"
        run = subprocess.run(
            [sys.executable, "-c", code], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    assert cause in run.stderr.splitlines()[-1]


def test_a_folder_without_a_readable_config(tmp_path):
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        hub.read_json(tmp_path / "config.json")
    (tmp_path / "config.json").write_text('{"vocab')
    with pytest.raises(ConfigError, match="cannot read"):
        hub.read_json(tmp_path / "config.json")


@pytest.fixture(params=[True, False], ids=["hub", "mirror without the tree route"])
def served(request, tmp_path, monkeypatch):
    (folder := tmp_path / "repository").mkdir()
    with mock_hub.serving(folder, "127.0.0.1", has_tree=request.param) as served:
        served.main = mock_hub.LATER_COMMIT
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{served.server_port}")
        monkeypatch.setenv("HF_TOKEN", mock_hub.TOKEN)
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        yield served


def publish(served, *names):
    for name in names:
        (served.folder / name).write_text(name)


def contents(folder):
    return {path.read_text() for path in folder.iterdir()}


@pytest.mark.parametrize("pin", [False, True])
def test_weights_follow_the_metadata_and_are_downloaded_once(served, tmp_path, pin):
    publish(served, "config.json", "model.safetensors", "consolidated.safetensors")
    cache = str(tmp_path / "cache")
    origin, folder = hub.locate(hub.Origin(mock_hub.NAME), hub.METADATA_FILES, cache, pin)
    assert contents(folder) == {"config.json"}
    for _ in range(2):
        assert contents(hub.fetch(origin, hub.WEIGHT_FILES, cache)) == {
            "config.json",
            "model.safetensors",
        }
    assert [commit for _, commit, _ in served.downloads] == [served.main]


def test_without_the_hub_only_what_is_cached_opens(served, tmp_path, monkeypatch):
    publish(served, "config.json")
    origin, cache = hub.Origin(mock_hub.NAME), str(tmp_path / "cache")
    folder = hub.fetch(origin, hub.METADATA_FILES, cache)
    monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{free_port()}")
    assert hub.fetch(origin, hub.METADATA_FILES, cache) == folder
    with pytest.raises(ConfigError, match=r"its download failed: .*refused"):
        hub.fetch(origin, hub.METADATA_FILES, str(tmp_path / "empty"))


def test_only_a_trainers_logs_may_be_listed_and_not_served(served, tmp_path):
    origin, cache = hub.Origin(mock_hub.NAME), str(tmp_path / "cache")
    served.lost = ("all_results.json", "trainer_state.json", "generation_config.json")
    publish(served, "config.json", *served.lost)
    for _ in range(2):  # what the first try left in the cache does not pass for the whole
        with pytest.raises(ConfigError, match=r"404.*generation_config\.json"):
            hub.fetch(origin, hub.METADATA_FILES, cache)
    served.lost = served.lost[:2]
    folder = hub.fetch(origin, hub.METADATA_FILES, cache)
    assert contents(folder) == {"config.json", "generation_config.json"}


def test_an_exported_prediction_layer_is_downloaded(served, tmp_path):
    publish(served, "config.json", "nextn_layer_parameters.safetensors", "pytorch_model.bin")
    folder = hub.fetch_draft(hub.Origin(mock_hub.NAME), str(tmp_path / "cache"))
    assert contents(folder) == {"config.json", "nextn_layer_parameters.safetensors"}
