import gzip
import json
import shutil

import pytest
import torch

from outrider.workers.control import ControlCall, ControlReply, StartProfile, StopProfile
from tests.support.engines import GREEDY, make_engine


@pytest.fixture(scope="module")
def engine(target):
    return make_engine(target)


def call(engine, command):
    engine._client.reset()
    (reply,) = engine._client.core.control(ControlCall(command))
    return reply


def events_in(path):
    with gzip.open(path) as file:
        return json.load(file)["traceEvents"]


def test_a_profile_has_the_steps_and_changes_no_output(engine, tmp_path):
    expected = engine.generate("Hi", GREEDY)["output_ids"]
    assert call(engine, StopProfile()) == ControlReply()
    assert call(engine, StartProfile(str(tmp_path / "new"))) == ControlReply()
    assert "already running" in call(engine, StartProfile(str(tmp_path))).error
    assert engine.generate("Hi", GREEDY | {"max_new_tokens": 3})["output_ids"] == expected[:3]
    path = call(engine, StopProfile()).value
    assert [*map(str, (tmp_path / "new").iterdir())] == [path]
    assert {"step 0", "step 2"} <= {event["name"] for event in events_in(path)}
    has_kernels = any(event.get("cat") == "kernel" for event in events_in(path))
    assert has_kernels == torch.cuda.is_available()


def test_a_profile_of_some_steps_ends_by_itself(engine, tmp_path):
    call(engine, StartProfile(str(tmp_path), num_steps=2))
    engine.generate("Hi", GREEDY | {"max_new_tokens": 5})
    (path,) = tmp_path.iterdir()
    names = {event["name"] for event in events_in(path)}
    assert {name for name in names if name.startswith("step ")} == {"step 0", "step 1"}
    assert call(engine, StopProfile()) == ControlReply()


def test_a_folder_that_cannot_be_written_harms_no_request(engine, tmp_path, caplog):
    assert "cannot write to /dev/null/a" in call(engine, StartProfile("/dev/null/a")).error
    call(engine, StartProfile(str(tmp_path / "gone"), num_steps=1))
    shutil.rmtree(tmp_path / "gone")
    assert len(engine.generate("Hi", GREEDY | {"max_new_tokens": 3})["output_ids"]) == 3
    assert "The profile is lost: cannot write" in caplog.text
