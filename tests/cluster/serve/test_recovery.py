"""Failover: streams outlive their ranks, their engine core and their node."""

import contextlib
import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support import hosts, loopback, tiny
from tests.support.servers import Server, wait_until

pytestmark = pytest.mark.slow

LENGTH = 300
# Each has state beyond its tokens, which the next replica has to rebuild.
SAMPLING_MODES = [
    {"temperature": 0},
    {"temperature": 1, "top_p": 0.9},
    {"temperature": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
    {"temperature": 1, "regex": "([a-z]{3}[0-9]{2},){100}", "ignore_eos": False},
    {"temperature": 1, "logprobs": 2, "echo": True},
]
FLAGS = """--device cpu --dtype float32 --max-total-tokens 8192 --speculative-num-steps 2
--speculative-eagle-topk 2 --speculative-num-draft-tokens 4 --watchdog-timeout 10"""
POISON = """
from outrider.workers.drafters import Candidates, Drafter

class Poison(Drafter):
    def propose(self, progress, roots, shape, kv):
        if 666 in roots.sampling.seeds[roots.rows]:
            raise RuntimeError("bad seed")
        return Candidates.chain(roots.tokens[:, None].expand(-1, shape.depth))
"""


@pytest.fixture(scope="module")
def flags(target, head):
    return [*FLAGS.split(), "--model-path", target, "--speculative-draft-model-path", head]


@pytest.fixture(scope="module")
def server(tmp_path_factory, flags):
    layout = ["--tp", 2, "--max-running-requests", 16, "--max-queued-requests", 1]
    with Server(tmp_path_factory.mktemp("server"), *flags, *layout) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def undisturbed(server):
    with streams(server) as results:
        pass
    return results


def read_stream(server, number, on_first_chunk=lambda: None, **fields):
    chunks = server.client.completions.create(
        model="default",
        prompt=tiny.prompts(5 + number)[0],
        max_tokens=LENGTH,
        stream=True,
        stream_options={"include_usage": True},
        extra_body={"ignore_eos": True, "seed": number}
        | SAMPLING_MODES[number % len(SAMPLING_MODES)]
        | fields,
    )
    first = next(chunks)
    on_first_chunk()
    *choices, usage = [chunk.usage or chunk.choices[0] for chunk in (first, *chunks)]
    return {
        "text": "".join(choice.text for choice in choices),
        "num_tokens": usage.completion_tokens,
        "logprobs": [n for c in choices if c.logprobs for n in c.logprobs.token_logprobs],
    }


@contextlib.contextmanager
def streams(server):
    """Opens sixteen streams. The list that it yields has their results after the block."""
    results, have_begun = [], threading.Semaphore(0)
    with ThreadPoolExecutor(16) as pool:
        futures = [pool.submit(read_stream, server, n, have_begun.release) for n in range(16)]
        assert all(have_begun.acquire(timeout=120) for _ in futures)
        yield results
        results += [future.result() for future in futures]


def assert_same(results, undisturbed):
    for result, expected in zip(results, undisturbed, strict=True):
        assert result == expected | {"logprobs": pytest.approx(expected["logprobs"], abs=1e-3)}
        assert result["num_tokens"] == LENGTH


def num_failovers(server, num_open=16):
    return server.log.read_text().count(f"A replica with {num_open} open requests has failed")


def ranks_of(server):
    return [psutil.Process(rank["pid"]) for rank in server.info()["ranks"]]


@pytest.mark.parametrize(
    "fault",
    [
        "kill a rank",
        "freeze a rank",
        "kill the engine core",
    ],
)
def test_streams_go_on_as_if_nothing_had_happened(server, undisturbed, fault):
    ranks, before = ranks_of(server), num_failovers(server)
    (core,) = (p for p in server.processes() if "outrider:Router" in " ".join(p.cmdline()))
    with streams(server) as results:
        {
            "kill a rank": ranks[1].kill,
            "freeze a rank": ranks[1].suspend,
            "kill the engine core": core.kill,
        }[fault]()
        wait_until(lambda: server.call("/health")[0] == 503, 60)
        late = server.send("/v1/completions", {"prompt": "Hi", "max_tokens": 1, "stream": True})
        assert late.recv(12) == b"HTTP/1.1 200"  # it has the one place in the queue
        assert server.call("/v1/completions", {"prompt": "Hi"})[0] == 429
        with late, late.makefile() as lines:
            assert '"finish_reason":"length"' in next(n for n in lines if n.startswith("data"))
    assert_same(results, undisturbed)
    assert num_failovers(server) == before + 1
    assert server.call("/health")[0] == 200
    wait_until(lambda: server.info()["pages"]["held"] == 0)
    wait_until(lambda: not {*ranks, core} & {*server.processes()}, 30)


def test_a_request_that_kills_ranks_fails_alone(tmp_path, target, monkeypatch):
    (tmp_path / "poison.py").write_text(POISON)
    (info := tmp_path / "poison-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: poison\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[outrider.drafters]\npoison = poison:Poison")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    flags = "--speculative-algorithm poison --speculative-num-steps 1 --dtype float32 --device cpu"
    with Server(tmp_path, "--model-path", target, *flags.split()) as server:
        with streams(server.wait_until_ready()) as expected:
            pass
        error = r"keeps making replicas fail.*rank 0 failed"
        with streams(server) as results, pytest.raises(openai.APIError, match=error):
            read_stream(server, 0, seed=666)
        assert_same(results, expected)
        metrics = server.call("/metrics")[1]
        assert re.search(r"outrider_replica_restarts_total\{.*\} [34]\.0", metrics)
        assert "RuntimeError: bad seed" in server.log.read_text()


def test_a_replacement_that_cannot_start_says_why_and_is_tried_again(tmp_path, target):
    model = tiny.edited_copy(target, tmp_path / "model")
    with Server(tmp_path, "--model-path", model, "--device", "cpu") as server:
        (rank,) = ranks_of(server.wait_until_ready())
        hidden = (model / "model.safetensors").rename(tmp_path / "hidden")
        rank.kill()
        wait_until(lambda: "could not start, and will be tried" in server.log.read_text(), 120)
        assert "model.safetensors" in server.log.read_text().splitlines()[-1]
        hidden.rename(model / "model.safetensors")
        assert read_stream(server, 0)["num_tokens"] == LENGTH


@pytest.mark.parametrize(
    "device",
    [pytest.param("cuda", marks=pytest.mark.gpu), "cpu"],
)
def test_a_rank_that_is_stuck_in_a_collective_is_replaced_too(tmp_path, monkeypatch, flags, device):
    with loopback.cluster(tmp_path, monkeypatch, 2, num_gpus=int(device == "cuda")) as address:
        layout = ["--ray-address", address, "--nnodes", 2, "--tp", 2, "--device", device]
        with Server(tmp_path, *flags, *layout, "--max-running-requests", 16) as server:
            with streams(server.wait_until_ready()) as expected:
                ranks = ranks_of(server)
            with streams(server) as results:
                ranks[1].kill()
            assert_same(results, expected)
            # Not counted: the nodes share a log folder, so each forwards every line.
            assert num_failovers(server)
            assert re.search(r"_replica_restarts_total\S* 1.0\n", server.call("/metrics")[1])
            wait_until(lambda: not any(rank.is_running() for rank in ranks), 30)


def test_a_dedicated_draft_is_replaced(tmp_path, flags, undisturbed):
    with Server(tmp_path, *flags, "--speculative-draft-placement", "dedicated") as server:
        _, draft = ranks_of(server.wait_until_ready())
        with streams(server) as results:
            draft.kill()
        assert_same(results, undisturbed)
        assert num_failovers(server) == 1


@contextlib.contextmanager
def nodes_serving(tmp_path_factory, count, *flags):
    """Every host but the first is --node-rank 1. Ray gives a node up after 10 s, and not 60."""
    line = ["--nnodes", 2, "--tp", 2, "--dist-init-addr", "10.77.0.1:5000", *flags]
    with hosts.network(tmp_path_factory, count) as nodes, contextlib.ExitStack() as stack:
        for node in nodes:
            node.environment |= {
                "RAY_health_check_timeout_ms": 3000,
                "RAY_health_check_period_ms": 1000,
                "RAY_health_check_failure_threshold": 3,
            }
        for node in nodes[1:]:
            stack.enter_context(node.serve(*line, "--node-rank", 1))
        server = stack.enter_context(nodes[0].serve(*line))
        with nodes[0].entered():
            yield nodes, server.wait_until_ready()


def set_link(nodes, number, state):
    nodes[0].run("ip", "link", "set", f"port{number}", state)


def test_a_spare_takes_the_place_of_a_node_that_is_cut_off(tmp_path_factory, flags, undisturbed):
    with nodes_serving(tmp_path_factory, 3, *flags) as (nodes, server):

        def addresses():
            return {rank["node"] for rank in server.info()["ranks"]}

        lost = 1 if nodes[1].address in addresses() else 2
        with streams(server) as results:
            set_link(nodes, lost, "down")
        assert_same(results, undisturbed)
        assert num_failovers(server) == 1
        assert addresses() == {nodes[0].address, nodes[3 - lost].address}


def test_a_replica_does_not_wait_for_a_dead_node_that_it_does_not_need(tmp_path_factory, flags):
    with nodes_serving(tmp_path_factory, 2, *flags, "--tp", 1, "--dp", 2) as (nodes, server):
        expected = read_stream(server, 0)
        set_link(nodes, 1, "down")
        wait_until(lambda: "has been marked dead" in server.log.read_text(), 120)
        (rank,) = nodes[0].processes("WorkerActor")
        rank.kill()
        assert read_stream(server, 0) == expected


def test_past_the_deadline_all_fail_and_the_node_is_still_welcome(
    tmp_path_factory, flags, undisturbed
):
    with nodes_serving(tmp_path_factory, 2, *flags, "--recovery-timeout", 5) as (nodes, server):
        error = "not back after --recovery-timeout 5 s"
        with pytest.raises(openai.APIError, match=error), streams(server):
            set_link(nodes, 1, "down")
        status, reply = server.call("/v1/completions", {"prompt": "Hi"})
        assert (status, error in reply["error"]["message"]) == (503, True)

        wait_until(lambda: not nodes[1].processes("raylet"), 400, pause=1)
        wait_until(lambda: not nodes[1].processes("WorkerActor"), 30)  # once it sees that
        set_link(nodes, 1, "up")
        wait_until(lambda: server.call("/health")[0] == 200, 300, pause=1)
        assert_same([read_stream(server, 1)], undisturbed[1:2])
