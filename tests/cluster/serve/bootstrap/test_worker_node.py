"""Joining as in SGLang: the same command on every node, with --node-rank and --dist-init-addr."""

import contextlib
import re
import shutil
import signal
import socket
import subprocess
import time

import pytest

from outrider.cluster import Engine
from tests.support import hosts, hub, tiny
from tests.support.engines import GREEDY, make_engine
from tests.support.servers import COMMAND, wait_until

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TWO_NODES = ["--nnodes", 2, "--tp", 2, "--dist-init-addr", "10.77.0.1:5000"]


@pytest.fixture
def nodes(tmp_path_factory):
    with hosts.network(tmp_path_factory, 2) as nodes:
        yield nodes


def assert_told_to_get_the_token(server):
    assert server.process.wait(120) == 1
    assert "Run `ray get-auth-token` on its head" in server.log.read_text().splitlines()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "default"])
def test_a_node_joins_once_it_has_the_token_and_both_drain_on_sigterm(nodes, target, head, model):
    flags = {"dtype": "float32", "speculative_num_steps": 3, "speculative_eagle_topk": 1}
    if model == "tiny":
        flags |= {"model_path": str(target), "speculative_draft_model_path": str(head)}
    expected = Engine(device="cpu", **flags).chat(QUESTION, GREEDY)
    line = TWO_NODES + [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
    line += ["--dist-timeout", 300]
    with contextlib.ExitStack() as stack:
        first = stack.enter_context(nodes[0].serve(*line, "--node-rank", 0))
        with nodes[1].serve(*line, "--node-rank", 1, RAY_AUTH_TOKEN="0" * 64) as refused:
            assert_told_to_get_the_token(refused)
        second = stack.enter_context(nodes[1].serve(*line, "--node-rank", 1))
        stack.enter_context(nodes[0].entered())
        first.wait_until_ready()
        assert [rank["node"] for rank in first.info()["ranks"]] == [n.address for n in nodes]
        chunks = first.client.chat.completions.create(
            model="default",
            messages=QUESTION,
            temperature=0,
            max_tokens=40,
            stream=True,
            extra_body={"ignore_eos": True},
        )
        text = next(chunks).choices[0].delta.content
        (rank,) = nodes[1].processes("WorkerActor")
        rank.suspend()  # so that the stream is still open, however fast the machine
        for node, server in zip(nodes, (first, second), strict=True):
            node.signal(server, signal.SIGTERM)
        wait_until(lambda: first.call("/v1/completions", {"prompt": []})[0] == 503)
        rank.resume()
        assert (
            text + "".join(chunk.choices[0].delta.content for chunk in chunks) == expected["text"]
        )

        assert (first.process.wait(30), second.process.wait(30)) == (0, 0)
        wait_until(lambda: not any(node.processes() for node in nodes))
        assert "Traceback" not in first.log.read_text() + second.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("token", ["wrong", "missing"])
def test_a_node_without_the_token_is_told_how_to_get_it_and_is_missed_by_name(nodes, target, token):
    nodes[1].set_token("0" * 64)
    if token == "missing":
        shutil.rmtree(nodes[1].home / ".ray")
    line = [*TWO_NODES, "--model-path", target]
    with (
        nodes[1].serve(*line, "--node-rank", 1) as second,
        nodes[0].serve(*line, "--dist-timeout", 12) as first,
    ):
        assert_told_to_get_the_token(second)
        assert first.process.wait(120) == 1
        assert "--node-rank 1 has not joined at 10.77.0.1:5000" in first.log.read_text()
        wait_until(lambda: not any(node.processes() for node in nodes))


@pytest.mark.slow
def test_a_node_joins_again_if_its_ray_ends_but_not_if_it_never_started(nodes):
    nodes[0].start_ray("--head", "--port=5000", "--include-dashboard=false")
    line = [*TWO_NODES, "--node-rank=1"]
    # Ray raises an error of its own for the first, and the second stands for a fatal C++ check.
    for crash, cause in (("raise OSError('no room')", "no room"), ("os._exit(1)", "")):
        (nodes[1].overlay / "click.py").write_text(
            f"import os, sys\nif '--block' in sys.argv: {crash}\nraise ImportError"
        )
        result = nodes[1].run(*COMMAND, "serve", *line, check=False)
        assert result.returncode == 1
        assert cause in result.stdout.split("outrider: error: this node's Ray has ended:")[1]
        assert "Traceback" not in result.stdout
    (nodes[1].overlay / "click.py").unlink()

    def raylets():
        return [process for process in nodes[1].processes() if process.name() == "raylet"]

    def num_nodes_seen():
        code = "import ray; ray.init('10.77.0.1:5000'); print('seen', len(ray.nodes()))"
        return int(re.search(r"seen (\d+)", nodes[0].run("python", "-c", code).stdout)[1])

    with nodes[1].serve(*line) as second:
        wait_until(lambda: num_nodes_seen() == 2, 120, pause=3)
        time.sleep(5)  # `ray start` sees its node a little after the head does
        raylets()[0].kill()
        wait_until(lambda: num_nodes_seen() == 3, 120, pause=3)
        assert "This node's Ray has ended. It joins again" in second.log.read_text()


@pytest.mark.slow
def test_a_node_outlasts_a_short_cut_in_the_network(nodes, target):
    line, body = [*TWO_NODES, "--model-path", target], {"text": "Hi", "sampling_params": GREEDY}
    with (
        nodes[1].serve(*line, "--node-rank=1") as second,
        nodes[0].serve(*line) as first,
        nodes[0].entered(),
    ):
        expected = first.wait_until_ready().call("/generate", body)[1]["text"]
        nodes[1].run("sh", "-ec", "ip link set eth1 down; sleep 5; ip link set eth1 up")
        assert first.call("/generate", body)[1]["text"] == expected
        assert second.process.poll() is None


def test_a_head_that_vanishes_is_a_failure(nodes):
    with nodes[0].entered():
        head = socket.create_server((nodes[0].address, 5000))
    with head, nodes[1].serve(*TWO_NODES, "--node-rank=1") as second:
        wait_until(lambda: "Joining as" in second.log.read_text(), 120)
        head.close()
        assert second.process.wait(60) == 1
        assert "error: node 0 at 10.77.0.1:5000 has failed" in second.log.read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("end", "status"), [("error", 1), ("SIGKILL", 1), ("SIGINT", 0)])
def test_a_nodes_exit_status_tells_how_the_head_ended(nodes, target, tmp_path, end, status):
    model = tiny.edited_copy(
        target, tmp_path, {"model.norm.weight": None} if end == "error" else {}
    )
    line = [*TWO_NODES, "--model-path", model]
    with nodes[1].serve(*line, "--node-rank=1") as second, nodes[0].serve(*line) as first:
        if end != "error":
            nodes[0].signal(first.wait_until_ready(), signal.Signals[end])
        assert second.process.wait(240) == status
        assert "Traceback" not in first.log.read_text() + second.log.read_text()


@pytest.mark.slow
def test_a_node_ends_well_when_the_head_has_done_its_work(nodes):
    line = [*COMMAND, "doctor", *TWO_NODES]
    with subprocess.Popen(nodes[1].command(*line, "--node-rank=1")) as second:
        nodes[0].run(*line)
        assert second.wait(60) == 0


def test_a_head_that_never_comes(nodes):
    result = nodes[1].run(
        *COMMAND, "serve", *TWO_NODES, "--node-rank=1", "--dist-timeout=1", check=False
    )
    assert result.returncode == 1
    assert result.stdout.endswith("no Ray head answers at 10.77.0.1:5000\n")


def test_a_head_on_loopback(nodes, target):
    line = [*TWO_NODES, "--model-path", target, "--dist-init-addr=localhost:5000"]
    result = nodes[0].run(*COMMAND, "serve", *line, check=False)
    assert result.returncode == 1
    assert "--dist-init-addr localhost:5000 is a loopback address" in result.stdout


@pytest.mark.slow
def test_each_node_downloads_once_at_one_commit_however_long_it_takes(nodes, tmp_path):
    # Large enough that the hub's client has kept some of it when the connection is cut.
    model = tiny.save_target(tmp_path, intermediate_size=8000)
    expected = make_engine(model).generate("Hi", GREEDY)["text"]
    line = [*TWO_NODES, "--tp=4", "--model-path", hub.NAME, "--dtype=float32", "--dist-timeout=40"]
    for node in nodes:
        node.environment |= {"HF_HOME": node.home / "hf", "HF_HUB_OFFLINE": "0"}
    with nodes[0].entered(), hub.serving(model, nodes[0].address, cuts=True, delay=45) as served:
        only_here = {
            "HF_ENDPOINT": f"http://{nodes[0].address}:{served.server_port}",
            "HF_TOKEN": hub.TOKEN,
        }
        with nodes[1].serve(*line, "--node-rank=1"), nodes[0].serve(*line, **only_here) as first:
            first.wait_until_ready()
            assert (
                first.call("/generate", {"text": "Hi", "sampling_params": GREEDY})[1]["text"]
                == expected
            )
            assert hub.TOKEN not in str(first.info())
            for node in nodes:
                starts = [start for who, _, start in served.downloads if who == node.address]
                assert (len(starts), starts[0], starts[1] > 0) == (2, 0, True)
                found = node.run("grep", "-rl", hub.TOKEN, "/tmp/ray", "server.log", check=False)
                assert (found.returncode, found.stdout) == (1, "")
    assert {commit for _, commit, _ in served.downloads} == {hub.FIRST_COMMIT}
