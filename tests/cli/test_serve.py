"""How a server starts and ends."""

import contextlib
import os
import re
import signal
import urllib.error

import psutil
import pytest
import torch

from outrider.cluster.metrics.log_format import starts_an_entry
from outrider.cluster.serve.bootstrap.processes import kill
from tests.support import tiny
from tests.support.engines import GREEDY, output_ids
from tests.support.servers import Server, wait_until

# Python runs this first in every process. The delays are longer than Ray's own limits.
BUSY_HOST = """
import sys, time

if any(name in word for word in sys.orig_argv for name in ("/agent.py", "/agent/main.py")):
    time.sleep(45)

def delay(event, arguments):
    if event == "open" and str(arguments[0]).endswith("page.html"):
        time.sleep(25)  # the API server

sys.addaudithook(delay)
"""


def statuses_until_healthy(server):
    """What the port answers from the start, other than refusing connections."""
    seen = set()

    def is_healthy():
        assert server.process.poll() is None, server.log.read_text()
        with contextlib.suppress(urllib.error.URLError):
            seen.add(server.call("/health")[0])
        return 200 in seen

    wait_until(is_healthy, 240, pause=0.05)
    return seen


def test_the_default_server_answers_and_ends_on_ctrl_c(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # no step costs yet
    with Server(tmp_path) as server:
        assert statuses_until_healthy(server) == {503, 200}
        server.wait_until_ready()
        phases = ["downloading", "Starting Ray", "Placing", "Loading the weights", "Measuring"]
        phases += ["capturing CUDA graphs"] * torch.cuda.is_available()
        assert [phase for phase in phases if phase not in server.log.read_text()] == []
        chunks = server.client.chat.completions.create(
            model="default",
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=30,
            stream=True,
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
        assert server.info()["speculative_algorithm"] == "EAGLE3"
        if not torch.cuda.is_available():
            assert sum(p.memory_info().rss for p in server.processes()) < 6 * 2**30

        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        assert server.process.wait(30) == 0
        assert server.processes() == []
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_replicas_share_the_load_and_a_stalled_one_is_replaced(tmp_path, target):
    flags = ["--model-path", target, "--dp-size", 2, "--device", "cpu", "--watchdog-timeout", 5]
    flags += ["--dtype", "float32"]
    with Server(tmp_path, *flags) as server:
        server.wait_until_ready()
        body = {"input_ids": tiny.prompts(*[100] * 6), "sampling_params": GREEDY}
        _, cold = server.call("/generate", body)
        assert [r["num_output_tokens"] for r in server.info()["replicas"]] == [120, 120]
        _, warm = server.call("/generate", body | {"input_ids": body["input_ids"][::-1]})
        assert [result["meta_info"]["cached_tokens"] for result in warm] == [96] * 6

        def names():
            return {replica["name"] for replica in server.info()["replicas"]}

        victim, spared = server.info()["ranks"]
        psutil.Process(victim["pid"]).suspend()
        assert output_ids(server.call("/generate", body)[1]) == output_ids(cold)
        assert (server.call("/health")[0], names()) == (200, {spared["replica"]})
        assert re.search(r"_replica_restarts_total\S* 1.0\n", server.call("/metrics")[1])
        wait_until(lambda: len(names()) == 2, 120, pause=1)
        assert output_ids(server.call("/generate", body)[1]) == output_ids(cold)


@pytest.mark.slow
def test_an_error_inside_a_rank_is_one_message(tmp_path, target):
    model = tiny.edited_copy(target, tmp_path / "model", {"model.norm.weight": None})
    with Server(tmp_path, "--model-path", model) as server:
        wait_until(lambda: not server.processes(), 240)
        assert server.process.wait() == 1
        log = server.log.read_text()
        assert log.endswith(f"outrider: error: {model} lacks the tensor norm.weight\n")
        assert "Traceback" not in log


@pytest.mark.slow
def test_a_ray_that_cannot_start_is_one_message(tmp_path, target, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", "/dev/null")
    monkeypatch.setenv("HOME", str(tmp_path))  # which has no Ray token yet
    with Server(tmp_path, "--model-path", target) as server:
        assert server.process.wait(240) == 1
        log = server.log.read_text()
        *entries, error = log.splitlines()
        assert all(map(starts_an_entry, entries)), log
        assert re.match("outrider: error: Ray could not start: .*/dev/null", error)
        assert (tmp_path / ".ray" / "auth_token").exists()


@pytest.mark.slow
def test_a_replica_that_dies_during_start_up_is_one_message(tmp_path, target):
    def find(title):
        with contextlib.suppress(psutil.Error):
            return [p for p in server.processes() if title in " ".join(p.cmdline())]

    with Server(tmp_path, "--model-path", target) as server:
        wait_until(lambda: find("WorkerActor"), 240)[0].suspend()
        kill(wait_until(lambda: find("ServeReplica:outrider:Router")))
        assert server.process.wait(240) == 1
        log = server.log.read_text()
        assert "Traceback" not in log
        assert log.splitlines()[-1].startswith("outrider: error: ")


@pytest.mark.slow
def test_a_busy_host_starts_late_and_says_so(tmp_path, target, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(BUSY_HOST)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{os.getcwd()}")
    with Server(tmp_path, "--model-path", target, "--dist-timeout", 300) as server:
        assert statuses_until_healthy(server) <= {200, 503}
        assert [server.call(path)[0] for path in ("/health", "/no-such-route")] == [200, 404]
        assert "Still starting the API server" in server.log.read_text()
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "number",
    [signal.SIGTERM, signal.SIGHUP],
    ids=lambda n: n.name,
)
def test_a_signal_during_start_up(tmp_path, target, number):
    with Server(tmp_path, "--model-path", target) as server:
        wait_until(lambda: len(server.processes()) > (3 if number == signal.SIGTERM else 9), 240)
        if signal.getsignal(number) == signal.SIG_IGN:
            pytest.skip("the server inherits nohup")
        os.killpg(server.process.pid, number)
        wait_until(lambda: not server.processes(), 60)
        assert server.process.wait() == 130
        assert "Traceback" not in server.log.read_text()


@pytest.mark.slow
def test_nothing_outlives_a_kill_for_long(tmp_path, target, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # too long for a Unix socket's path
    with Server(tmp_path, "--model-path", target) as server:
        server.wait_until_ready()
        agents = {p for p in server.processes() if p.cmdline()[0].strip().endswith("Agent")}
        server.process.kill()
        # Ray's two agents hold neither the device nor the port, and take a minute to end.
        wait_until(lambda: set(server.processes()) <= agents, 15)
        wait_until(lambda: not server.processes(), 75)
