"""Two API servers on one port behave as one, whichever of them a connection reaches."""

import contextlib
import http.client
import json
import re

import psutil
import pytest

from outrider.cluster.serve.bootstrap.processes import kill
from tests.support import tiny
from tests.support.servers import Server, wait_until

pytestmark = pytest.mark.slow

ENDLESS = {"prompt": "Once", "max_tokens": 30_000, "ignore_eos": True}
CAPACITY = 2 * 2 + 1


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    model = tiny.save_target(folder / "model", max_position_embeddings=2**15)
    flags = "--api-server-count 2 --dp-size 2 --max-running-requests 2 --max-queued-requests 1"
    flags += " --device cpu --max-total-tokens 70000"
    with Server(folder, model, *flags.split()) as server:
        yield server.wait_until_ready()


class Connection(http.client.HTTPConnection):
    def send_json(self, method, path, body=None):
        self.request(method, path, body and json.dumps(body))

    def call(self, method, path, body=None):
        self.send_json(method, path, body)
        return self.answer()

    def answer(self):
        response = self.getresponse()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, json.load(response) if is_json else response.read().decode()


def api_processes(server):
    return [p for p in server.processes() if "ServeReplica:outrider:Api" in " ".join(p.cmdline())]


@pytest.fixture
def connect(server):
    """Opens a connection to the first or the second API server."""
    with contextlib.ExitStack() as stack:

        def try_once(index):
            connection = stack.enter_context(
                contextlib.closing(Connection("127.0.0.1", server.port))
            )
            connection.call("GET", "/version")
            process = sorted(api_processes(server), key=lambda p: p.pid)[index]
            clients = [each.raddr for each in process.net_connections()]
            return connection.sock.getsockname() in clients and connection

        yield lambda index: wait_until(lambda: try_once(index))
    wait_until(lambda: not any(server.info()["requests"].values()))


def test_an_abort_reaches_the_other_servers_request(server, connect):
    one, other = connect(0), connect(1)
    one.send_json("POST", "/v1/completions", ENDLESS | {"rid": "mine"})
    wait_until(lambda: server.info()["requests"]["running"])
    assert other.call("POST", "/abort_request", {"rid": "mine"})[0] == 200
    assert one.answer()[1]["choices"][0]["finish_reason"] == "abort"


def test_the_queues_limit_is_for_both(server, connect):
    one, other, short = connect(0), connect(1), {"prompt": "a", "max_tokens": 1, "n": 2}
    one.send_json("POST", "/v1/completions", ENDLESS | {"n": CAPACITY - 1})
    wait_until(lambda: sum(server.info()["requests"].values()) == CAPACITY - 1)

    def is_refused():
        with contextlib.closing(probe := connect(1)):
            probe.sock.settimeout(1)  # it waits for a row if it was let in
            with contextlib.suppress(TimeoutError):
                return probe.call("POST", "/v1/completions", short)[0] == 429

    wait_until(is_refused)
    one.close()
    wait_until(lambda: other.call("POST", "/v1/completions", short)[0] == 200)


def test_a_stored_response_is_found_and_deleted_from_either(connect):
    one, other = connect(0), connect(1)
    large = {"metadata": {"note": "x" * 5 * 2**20}}  # more than one gRPC message holds
    body = {"input": "Hi", "max_output_tokens": 4}
    _, first = one.call("POST", "/v1/responses", body | large)
    path = f"/v1/responses/{first['id']}"
    assert other.call("GET", path) == one.call("GET", path) == (200, first)
    body |= {"previous_response_id": first["id"]}
    here, there = (each.call("POST", "/v1/responses", body)[1]["usage"] for each in (one, other))
    assert here["input_tokens"] == there["input_tokens"] > first["usage"]["input_tokens"]
    assert other.call("DELETE", path)[0] == 200
    assert one.call("GET", path)[0] == one.call("DELETE", path)[0] == 404


def test_a_conversation_returns_to_its_replica_through_either(server, connect):
    one, other, blocker = connect(0), connect(1), connect(0)
    blocker.send_json("POST", "/v1/completions", ENDLESS)  # so the prompt goes to the second choice
    wait_until(lambda: server.info()["requests"]["running"])
    body = {"prompt": tiny.prompts(700)[0], "max_tokens": 200, "ignore_eos": True}
    one.call("POST", "/v1/completions", body)
    blocker.close()
    wait_until(lambda: not server.info()["requests"]["running"])
    usage = other.call("POST", "/v1/completions", body)[1]["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] > 600


def test_the_metrics_have_a_series_for_each(connect):
    def counts():
        pattern = r'outrider_prompt_tokens_total\{api_server="(\d)".*\} (\S+)'
        text = connections[0].call("GET", "/metrics")[1]
        assert text.count("\noutrider_replica_restarts_total{") == 1
        return [float(count) for _, count in sorted(re.findall(pattern, text))]

    connections = [connect(0), connect(1)]
    before = counts()
    for connection in connections:
        connection.call("POST", "/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 1})
    assert counts() == [count + 3 for count in before] != []


def test_one_serves_while_the_other_is_replaced(server, connect):
    lost, kept = connect(0), connect(1)
    lost.send_json("POST", "/v1/completions", ENDLESS)
    kept.send_json("POST", "/v1/completions", ENDLESS | {"rid": "kept"})
    wait_until(lambda: server.info()["requests"]["running"] == 2)
    kill([killed := min(api_processes(server), key=lambda p: p.pid)])
    killed.wait()  # until then, a new connection could reach it too
    wait_until(lambda: server.info()["requests"]["running"] == 1)
    assert server.call("/abort_request", {"rid": "kept"})[0] == 200
    assert kept.answer()[0] == 200

    def are_both_listening():
        ports = [
            c.laddr.port
            for p in api_processes(server)
            for c in p.net_connections()
            if c.status == psutil.CONN_LISTEN
        ]
        return ports.count(server.port) == 2

    wait_until(are_both_listening, 240)
    wait_until(lambda: server.call("/metrics")[1].count("\noutrider_prompt_tokens_total{") == 2, 60)
    assert server.log.read_text().count("Traceback") == 0
