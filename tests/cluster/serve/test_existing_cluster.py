"""`--ray-address`, on two Ray nodes of three CPUs that the tests share."""

import re
import shutil
import signal

import pytest

from outrider.cluster import Engine
from tests.support import hosts, tiny
from tests.support.engines import GREEDY, SEEDED, make_engine, output_ids, verify_steps, worker_of
from tests.support.servers import COMMAND, wait_until

pytestmark = pytest.mark.slow

ATTACHED = ["--ray-address", "10.77.0.1:6379"]
TWO_NODES = [*ATTACHED, "--nnodes", 2, "--tp", 2]
BUSY_HOST = """
import os, sys, time

def delay(event, arguments):
    if event == "socket.bind" and arguments[1][1:2] == ({port},) and "serve" not in sys.orig_argv:
        time.sleep(65)  # Serve's proxy
    while event == "open" and str(arguments[0]).endswith("page.html") and os.path.exists("{hold}"):
        time.sleep(0.1)  # the API server

sys.addaudithook(delay)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with hosts.network(tmp_path_factory, 2) as nodes:
        nodes[0].start_ray("--head", "--include-dashboard=false")
        nodes[1].start_ray("--address=10.77.0.1:6379")
        yield nodes


@pytest.fixture
def nodes(cluster):
    yield cluster
    shutil.rmtree(cluster[1].overlay)
    cluster[1].overlay.mkdir()
    for actor in ("WorkerActor", "ServeReplica", "ServeController", "ProxyActor"):
        wait_until(lambda: not any(node.processes(actor) for node in cluster))  # noqa: B023


def stop(node, server):
    node.signal(server, signal.SIGINT)
    assert server.process.wait(60) == 0
    assert "Traceback" not in server.log.read_text()


def refusal(node, *flags, **environment):
    result = node.run(*COMMAND, "serve", *flags, check=False, **environment)
    assert (result.returncode, "Traceback" in result.stdout) == (1, False), result.stdout
    return result.stdout.splitlines()[-1]


def test_one_command_spreads_the_default_model_over_two_nodes(nodes):
    body = {"text": "The capital of France is", "sampling_params": GREEDY | {"max_new_tokens": 16}}
    plain = Engine(device="cpu", dtype="float32", speculative_algorithm="NONE")
    flags = [*TWO_NODES, "--dtype=float32", "--max-running-requests=1"]
    with nodes[0].serve(*flags) as server, nodes[0].entered():
        server.wait_until_ready()
        reply = server.call("/generate", body)[1]
        assert reply["text"] == plain.generate(*body.values())["text"]
        ranks, whole = server.info()["ranks"], worker_of(plain).weight_bytes
        assert {rank["node"] for rank in ranks} == {node.address for node in nodes}
        assert all(rank["weight_bytes"] < 0.6 * whole for rank in ranks)  # with the draft's
        stop(nodes[0], server)


def test_the_whole_topology_at_once(nodes, target, head):
    prompts, params = tiny.prompts(5, 150, 30, 1, 90, 20), [GREEDY, SEEDED] * 3
    expected = make_engine(target, head).generate(input_ids=prompts, sampling_params=params)
    flags = f"--model-path {target} --dtype float32 --chunked-prefill-size 64 --nnodes 2 --tp 4"
    flags += " --enable-dp-attention --dp-size 2 --speculative-draft-placement dedicated"
    flags += f" --speculative-draft-model-path {head} --speculative-num-steps 4"
    flags += " --speculative-eagle-topk 3 --speculative-num-draft-tokens 10"
    flags += " --speculative-ngram-merge off"
    with nodes[0].serve(*ATTACHED, *flags.split()) as server, nodes[0].entered():
        server.wait_until_ready()
        _, results = server.call("/generate", {"input_ids": prompts, "sampling_params": params})
        assert output_ids(results) == output_ids(expected)
        assert verify_steps(results) == verify_steps(expected)

        ranks = server.info()["ranks"]
        assert [rank["role"] for rank in ranks] == ["target"] * 4 + ["draft"] * 2
        assert [rank["attention_group"] for rank in ranks] == [0, 0, 1, 1, 0, 1]
        addresses = [rank["node"] for rank in ranks]
        assert addresses[0] == addresses[1] != addresses[2] == addresses[3]
        assert [len(node.processes("WorkerActor")) for node in nodes] == [3, 3]
        assert all(rank["groups"].pop("world") == [0, 1, 2, 3, 4, 5] for rank in ranks)
        assert all(rank["groups"].pop("mlp") == [0, 1, 2, 3] for rank in ranks[:4])
        assert [rank["groups"] for rank in ranks] == [
            {"attention": [0, 1], "peers": [0, 2], "features": [0, 4], "trees": [0, 1, 4]},
            {"attention": [0, 1], "peers": [1, 3], "trees": [0, 1, 4]},
            {"attention": [2, 3], "peers": [0, 2], "features": [2, 5], "trees": [2, 3, 5]},
            {"attention": [2, 3], "peers": [1, 3], "trees": [2, 3, 5]},
            {"features": [0, 4], "trees": [0, 1, 4]},
            {"features": [2, 5], "trees": [2, 3, 5]},
        ]
        stop(nodes[0], server)


def test_more_ranks_than_there_is_room_for(nodes, target):
    flags = [*ATTACHED, "--model-path", target, "--tp=4", "--dist-timeout=1"]
    result = nodes[0].run(*COMMAND, "serve", *flags, check=False)
    lack = "a replica needs 4 free CPU(s) on each of 1 node(s), but the cluster has 2 node(s): "
    lack += "10.77.0.1 with 3 of 3 free, 10.77.0.2 with 3 of 3 free\n"
    assert result.returncode == 1
    assert f"Waiting up to 1 s, since {lack}" in result.stdout
    assert f"outrider: error: {lack}" in result.stdout


def test_replicas_spread_over_the_nodes_and_leave_other_applications_alone(nodes, target):
    def python(code):
        start = "import ray; from ray import serve; ray.init('10.77.0.1:6379'); "
        return nodes[0].run("python", "-c", start + code).stdout

    flags = [*ATTACHED, "--model-path", target, "--nnodes=2", "--dp=2"]
    other = "serve.deployment(lambda: 1, name='A').bind(), name='other'"
    with nodes[0].serve(*flags) as server, nodes[0].entered():
        server.wait_until_ready()
        assert {rank["node"] for rank in server.info()["ranks"]} == {n.address for n in nodes}
        python(f"serve.run({other}, route_prefix=None)")
        stop(nodes[0], server)
    assert "['other']" in python("print(list(serve.status().applications))")
    advice = f"give --host 127.0.0.1 --port {server.port}, and no --ssl-certfile"
    assert refusal(nodes[0], *flags).endswith(advice)
    python(f"serve.run({other})")
    assert "is being used" in refusal(nodes[0], *flags, "--port", server.port)
    python("serve.shutdown()")


def test_a_busy_hosts_proxy_starts_late_and_answers_503(tmp_path_factory, target, monkeypatch):
    monkeypatch.setattr("tests.support.servers.free_port", lambda: 30000)
    with hosts.network(tmp_path_factory, 1) as (node,):
        (hold := node.overlay / "hold").touch()
        (node.overlay / "sitecustomize.py").write_text(BUSY_HOST.format(port=30000, hold=hold))
        node.start_ray("--head", "--include-dashboard=false")
        flags = [*ATTACHED, "--model-path", target, "--dist-timeout", 300]
        with node.serve(*flags) as server, node.entered():
            wait_until(lambda: "Loading the weights" in server.log.read_text(), 400, pause=1)
            assert [server.call(path)[0] for path in ("/health", "/v1/models")] == [503, 503]
            hold.unlink()
            server.wait_until_ready()
            assert [server.call(path)[0] for path in ("/health", "/no-such-route")] == [200, 404]
            assert "Still starting Ray Serve" in server.log.read_text()
            stop(node, server)


def test_a_rank_that_reports_loopback(nodes, target):
    error = refusal(nodes[0], *TWO_NODES, "--model-path", target, GLOO_SOCKET_IFNAME="lo")
    assert re.search(r"rank 0 on 10\.77\.0\.\d .* 127\.0\.0\.1, by GLOO_SOCKET_IFNAME=lo", error)


def test_a_rank_that_never_starts(nodes, target):
    (nodes[1].overlay / "zmq.py").write_text("import time; time.sleep(3600)")
    error = refusal(nodes[0], *TWO_NODES, "--model-path", target, "--dist-timeout=10")
    assert re.search(r"--dist-timeout 10 s, .*rank \d on 10\.77\.0\.2.* did not start", error)


def test_a_node_with_another_version(nodes, target):
    (about := nodes[1].overlay / "transformers-4.0.dist-info").mkdir()
    (about / "METADATA").write_text("Name: transformers\nVersion: 4.0\n")
    error = refusal(nodes[0], *TWO_NODES, "--model-path", target)
    assert "node 10.77.0.2 (host1) has transformers 4.0, but the head node has 5." in error


def test_a_node_that_lacks_the_models_folder(nodes, target):
    nodes[0].run("cp", "-r", target, "/tmp/only-here")
    error = refusal(nodes[0], *TWO_NODES, "--model-path", "/tmp/only-here")
    assert "on node 10.77.0.2 (host1), the folder /tmp/only-here does not exist" in error


@pytest.mark.parametrize("environment", [{"RAY_AUTH_TOKEN": "0" * 64}, {"HOME": "/tmp"}])
def test_a_wrong_or_missing_token(nodes, target, environment):
    assert "ray get-auth-token" in refusal(nodes[1], *ATTACHED, "--model", target, **environment)


def test_doctor(nodes):
    printed = nodes[1].run(*COMMAND, "doctor", *ATTACHED).stdout
    for n in range(2):
        node = re.escape(f"{nodes[n].address} (host{n})")
        assert re.search(f"{node}: outrider .* torch .* GLOO_SOCKET_IFNAME=eth{n}", printed)
        assert re.search(f"rank {n} on {node}: .* CPUs, .* GiB of disk .* gloo over TCP", printed)
    assert len(re.findall(r"all-reduce of \d+ KiB over 2 ranks: [\d.]+ ms", printed)) == 2
