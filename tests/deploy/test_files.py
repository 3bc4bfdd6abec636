"""Every file in deploy/ and every preset, against Ray's schemas and our settings."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml
from packaging.requirements import Requirement
from ray._common.utils import import_attr
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.scripts.scripts import start
from ray.serve.schema import ServeDeploySchema

from outrider.cluster import serve_app
from outrider.cluster.serve.bootstrap.env import LOOPBACK, SERVE_TUNING, ray_node_env
from outrider.configs.errors import ConfigError
from outrider.configs.models.model_config import read_model_config
from outrider.configs.settings import PRESETS, Settings, read_settings_file
from outrider.configs.topology import Topology, choose_topology
from tests.support.hosts import ray_environment

DEPLOY = Path("deploy")
ON_A_CLUSTER = {"ray_address": "auto"}
START_FLAGS = {flag for parameter in start.params for flag in parameter.opts}


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def topology_of(settings):
    shapes = {"70B": "llama-3.1-70b", "27B": "qwen3.5-27b", "35B": "qwen3.5-35b-a3b"}
    shapes |= {"31B": "gemma-4-31b", "-120b": "gpt-oss-120b", "-20b": "gpt-oss-20b"}
    shape = next((s for size, s in shapes.items() if size in settings.model_path), "llama-3.1-8b")
    model = read_model_config(Path("configs/shapes", shape))
    return choose_topology(
        settings, model, model if settings.speculative_draft_model_path else None
    )


def check_serve_config(config):
    """Returns its port and its settings."""
    schema = ServeDeploySchema.model_validate(config)
    (application,) = schema.applications
    assert import_attr(application.import_path) is serve_app
    assert schema.http_options.host == "0.0.0.0"
    return schema.http_options.port, Settings.parse(application.args | ON_A_CLUSTER)


def test_the_serve_config():
    port, settings = check_serve_config(load("serve.yaml"))
    assert (port, topology_of(settings)) == (30000, Topology(min_replicas=2, max_replicas=3))


def test_a_serve_config_cannot_set_what_serve_decides():
    with pytest.raises(ConfigError, match="port has no effect in a Serve config"):
        serve_app({"port": 8000})


@pytest.mark.parametrize("name", ["ray-up-on-premises.yaml", "ray-up-aws.yaml"])
def test_ray_up_files(name):
    config = load(name)
    validate_config(prepare_config(config))
    assert config["auth_mode"] == "token"
    (install,) = (command for command in config["setup_commands"] if "pip install" in command)
    assert "pip install -c ~/outrider/deploy/constraints.txt ~/outrider" in install
    for role in ("head", "worker"):
        (command,) = (c for c in config[f"{role}_start_ray_commands"] if "ray start" in c)
        assert "deploy/ray.env" in command
        assert set(re.findall(r"--[a-z-]+", command.partition("ray start")[2])) <= START_FLAGS
    if group := config["provider"].get("security_group"):
        assert group["IpPermissions"][0]["FromPort"] == load("serve.yaml")["http_options"]["port"]


def test_the_constraints_pin_every_dependency_to_a_version_that_it_allows():
    lines = (DEPLOY / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    dependencies = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    for requirement in map(Requirement, dependencies):
        assert pins[requirement.name] in requirement.specifier
    assert f"torch=={pins['torch']}\n" in Path("Makefile").read_text()
    assert load("rayservice.yaml")["spec"]["rayClusterConfig"]["rayVersion"] == pins["ray"]


def test_the_environment_file_matches_our_own_heads_environment():
    own = ray_node_env(LOOPBACK)
    contained = {
        name: own[name] for name in ("http_proxy", "grpc_proxy", "RAY_USAGE_STATS_ENABLED")
    }
    assert ray_environment() == SERVE_TUNING | contained | {"no_proxy": "127.0.0.1,localhost"}


def test_the_ray_service():
    spec = load("rayservice.yaml")["spec"]
    port, settings = check_serve_config(yaml.safe_load(spec["serveConfigV2"]))
    head, (workers,) = (spec["rayClusterConfig"][k] for k in ("headGroupSpec", "workerGroupSpecs"))
    for group in (head, workers):
        assert {f"--{name}" for name in group["rayStartParams"]} <= START_FLAGS
        pod = group["template"]["spec"]
        mounts = {m["mountPath"]: m["name"] for m in pod["containers"][0]["volumeMounts"]}
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        assert set(mounts.values()) == set(volumes)
        assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"
    assert {"name": "serve", "containerPort": port} in head["template"]["spec"]["containers"][0][
        "ports"
    ]
    num_gpus = workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"]
    topology = topology_of(settings)
    assert topology.world_size * topology.max_replicas == num_gpus * workers["replicas"]


def test_the_dockerfile():
    text = (DEPLOY / "Dockerfile").read_text()
    copied = {
        name for line in re.findall("^COPY (.*)", text, re.M) for name in shlex.split(line)[:-1]
    }
    project = tomllib.loads(Path("pyproject.toml").read_text())
    packages = [
        "outrider",
        *(path.name for path in Path("outrider").iterdir() if path.is_symlink()),
    ]
    files = ["pyproject.toml", project["project"]["readme"], "deploy/constraints.txt"]
    assert copied == {*files, *packages}
    assert "-c /src/constraints.txt /src" in text
    assert {"gcc", "libibverbs1", "ibverbs-providers", "librdmacm1"} <= set(text.split())
    assert re.search("^ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64", text, re.M)
    _, command, flag, value = json.loads(re.search("^ENTRYPOINT (.*)", text, re.M)[1])
    settings = Settings.parse({flag: value})
    assert (command, settings.host) == ("serve", "0.0.0.0")
    assert f"EXPOSE {settings.port}" in text


def test_presets():
    one_node = Topology(8, min_replicas=2, max_replicas=2)
    assert {
        preset.stem: topology_of(
            Settings.parse(read_settings_file(Path(preset.stem)) | ON_A_CLUSTER)
        )
        for preset in PRESETS.iterdir()
    } == {
        "gemma-4-31b": Topology(),
        "gpt-oss-120b": Topology(),
        "gpt-oss-20b": Topology(),
        "llama-3.1-8b-eagle3": Topology(),
        "llama-3.3-70b-replicas": one_node,
        "llama-3.3-70b-tp16": Topology(16, attn_dp_size=2, num_nodes=2),
        "qwen3.5-27b": Topology(),
        "qwen3.5-35b-a3b-fp8": Topology(),
    }
