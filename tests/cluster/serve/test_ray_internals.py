"""A Ray release that changes a private name must fail loudly."""

import inspect
import re
import runpy
import tomllib
from pathlib import Path

import pytest
import ray
from packaging.requirements import Requirement
from ray.serve._private import deployment_state

from outrider.cluster.serve import ray_internals


@pytest.mark.parametrize(
    "name",
    [
        "ray._common.constants.HEAD_NODE_RESOURCE_NAME",
        "ray._private.parameter.RayParams",
        "ray._private.services.start_ray_process",
        "ray._private.state.available_resources_per_node",
        "ray._private.worker.print_to_stdstream",
        "ray._private.worker.print_worker_logs",
        "ray.serve._private.replica.MessageQueue",
        "ray.serve._private.replica.add_port_to_grpc_server",
        "ray.serve._private.constants.HTTP_PROXY_TIMEOUT",
        "ray.serve.context._get_global_client",
    ],
)
def test_a_missing_name_fails_the_import(name, monkeypatch):
    monkeypatch.delattr(name)
    with pytest.raises(ImportError, match=name.rpartition(".")[2]):
        runpy.run_path(ray_internals.__file__)


def test_serve_still_reports_a_failed_start_in_these_words():
    report = deployment_state.DeploymentState.record_replica_startup_failure
    assert f"A replica {ray_internals.START_FAILURE_TEXT} with" in inspect.getsource(report)


def test_no_other_file_imports_a_private_name():
    private = re.compile(r"^\s*(from|import) ray\b.*[. ]_", re.MULTILINE)
    files = (path for folder in ("cli", "cluster") for path in Path(folder).rglob("*.py"))
    assert [path.name for path in files if private.search(path.read_text())] == ["ray_internals.py"]


def test_ray_is_pinned_to_the_tested_minor_version():
    dependencies = tomllib.loads(Path("pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (r.specifier for r in map(Requirement, dependencies) if r.name == "ray")
    major, minor = ray.__version__.split(".")[:2]
    assert ray.__version__ in allowed
    assert f"{major}.{int(minor) + 1}" not in allowed


def test_node_parameters_outrank_those_that_ray_init_passes():
    with ray_internals.node_parameters(metrics_export_port=20_001):
        assert (
            ray_internals.parameter.RayParams(metrics_export_port=None).metrics_export_port
            == 20_001
        )
