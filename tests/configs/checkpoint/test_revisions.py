"""The revisions of a draft and of a tokenizer, against a mock hub on loopback."""

import json
import shutil

import pytest

from outrider.configs.engine import Hardware, localize, resolve
from outrider.configs.settings import Settings
from tests.support import tiny
from tests.support.hub import FIRST_COMMIT, LATER_COMMIT, NAME


@pytest.fixture
def resolved(served):
    served.main = LATER_COMMIT

    def resolved(**values):
        """As on a cluster, where each node downloads the files for itself."""
        settings = Settings.parse(values | {"ray_address": "auto"})
        return localize(resolve(settings, Hardware(0, False)))

    return resolved


@pytest.mark.parametrize("revision", [None, FIRST_COMMIT])
def test_a_drafts_revision(served, resolved, target, revision):
    shutil.copytree(target, served.folder, dirs_exist_ok=True)
    config = resolved(model=target, speculative_config={"model": NAME, "revision": revision})
    assert config.draft.folder.name == (revision or LATER_COMMIT)
    assert {commit for _, commit, _ in served.downloads} == {revision or LATER_COMMIT}


def test_a_draft_that_is_given_as_the_model_keeps_its_revision(served, resolved, target):
    path = tiny.save_random_head(served.folder, target) / "config.json"
    named = {"speculators_config": {"verifier": {"name_or_path": str(target)}}}
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    config = resolved(model=NAME, revision=FIRST_COMMIT)
    assert (config.folder, config.draft.folder.name) == (target, FIRST_COMMIT)


@pytest.mark.parametrize("revision", [None, FIRST_COMMIT])
def test_a_tokenizers_revision_comes_without_its_weights(served, resolved, target, revision):
    shutil.copytree(target, served.folder, dirs_exist_ok=True)
    config = resolved(model=target, tokenizer=NAME, tokenizer_revision=revision)
    assert (config.folder, config.tokenizer_folder.name) == (target, revision or LATER_COMMIT)
    assert (config.tokenizer_folder / "tokenizer.json").exists()
    assert not served.downloads
