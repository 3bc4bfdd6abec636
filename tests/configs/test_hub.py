"""Download failures, against a mock hub on loopback."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub.utils import filter_repo_objects

from outrider.configs import hub
from outrider.configs.errors import ConfigError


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


def test_an_exported_prediction_layer_is_downloaded(tmp_path, monkeypatch):
    def download(*_, allow_patterns, **__):
        files = ["config.json", "nextn_layer_parameters.safetensors", "pytorch_model.bin"]
        for name in filter_repo_objects(files, allow_patterns=allow_patterns):
            (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download)
    names = {path.name for path in hub.fetch_draft(hub.Origin("org/layer"), None).iterdir()}
    assert names == {"config.json", "nextn_layer_parameters.safetensors"}
