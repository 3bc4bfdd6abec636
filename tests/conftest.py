import os

# Tests run side by side, and threads that wait for each other on busy cores are very slow.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests start hundreds of processes, and each would spend a second compiling the source.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

import pytest
import torch

# Triton reads this when a kernel is defined, so it comes before any import of ours.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.support import tiny


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the groups in this hook too
def pytest_collection_modifyitems(items):
    for item in items:
        # A file's tests run in one process, which builds their shared fixtures once.
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Step costs that were measured under test load must not reach the user's cache."""
    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME  # which would move with the cache otherwise
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    """A tiny random Llama with a byte-level tokenizer."""
    return tiny.save_target(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def families(tmp_path_factory):
    """The same for each family that is more than a Llama."""
    return {name: tiny.save_target(tmp_path_factory.mktemp(name), name) for name in tiny.FAMILIES}


@pytest.fixture(scope="session")
def hybrids(tmp_path_factory):
    """The same for each family that has recurrent layers."""
    return {name: tiny.save_target(tmp_path_factory.mktemp(name), name) for name in tiny.HYBRIDS}


@pytest.fixture(scope="session")
def head(tmp_path_factory, target):
    """A head for `target` that is right often enough to exercise deep paths and siblings."""
    return tiny.save_trained_head(tmp_path_factory.mktemp("head"), target)
