"""The access log and the traces, around a route that generates on a model of the replicas."""

import asyncio
import subprocess
import sys
from itertools import pairwise

import pytest
from fastapi import FastAPI, Response
from fastapi.testclient import TestClient

from outrider.cluster.api.http.access_log import AccessLogMiddleware
from outrider.cluster.api.http.middleware import add_middleware
from outrider.cluster.metrics.tracing import Tracer
from outrider.configs.settings import Settings
from tests.support.collector import Collector, attributes_of
from tests.support.replicas import Cluster, new_state

TRACE, CALLER = "ab" * 16, "cd" * 8
OK, ERROR = 0, 2  # of a span


def client_of(tracer=None, **flags):
    """`/run/0` gives three tokens to each of two choices, and `/run/1` fails them in the queue."""
    app, cluster = FastAPI(), Cluster(1, 0)
    cluster.stats.tracer = tracer
    add_middleware(app, Settings(**flags), cluster.stats)
    app.get("/health")(lambda: None)

    @app.post("/run/{fails}")
    async def run(fails: bool):
        states = [new_state(name, length=5, prompt=(7, 8)) for name in "ab"]
        with cluster.client.submit(states, cluster.stats) as collector:
            if fails:
                collector.fail("it broke")
            for _ in range(0 if fails else 3):
                cluster.step()
        return Response(status_code=503 if fails else 200, headers={"X-Request-Id": "cmpl-1"})

    return TestClient(app)


@pytest.fixture
def log(caplog):
    """Returns the entries so far."""
    caplog.set_level("INFO", "outrider")
    return lambda: [{"message": record.getMessage(), **record.fields} for record in caplog.records]


def test_a_line_has_the_ids_and_the_counts_but_no_text(log):
    client_of().post("/run/0?prompt=private", content="private", headers={"X-Request-Id": "mine"})
    (line,) = log()
    assert isinstance(line.pop("seconds"), float)
    assert line == {
        "message": "POST /run/0",
        "status": 200,
        "client": "testclient",
        "request_id": "mine",
        "response_id": "cmpl-1",
        "prompt_tokens": 4,
        "output_tokens": 6,
    }


def test_a_failure_is_logged_with_the_clients_id_even_without_the_access_log(log):
    client_of(disable_access_log=True).post("/run/1", headers={"X-Request-Id": "mine"})
    assert log() == [
        {"message": f"Request {name} failed: it broke", "request_id": "mine"} for name in "ab"
    ]


def test_refusals_are_logged_as_one_word_each_and_good_probes_are_not(log):
    client = client_of(api_key="hush")
    client.get("/health")
    client.get("/metrics")
    client.get("/a%0Ab%20c", headers={"X-Request-Id": "a status=200" + "x" * 999})
    assert [(line["message"], line["status"]) for line in log()] == [
        ("GET /metrics", 401),
        ("GET /a%0Ab%20c", 401),
    ]
    assert log()[1]["request_id"] == "a%20status=200" + "x" * 244


def test_a_client_that_leaves_before_the_answer(log):
    async def cancelled(*_):
        raise asyncio.CancelledError

    scope = {"type": "http", "method": "POST", "path": "/generate", "headers": []}
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(AccessLogMiddleware(cancelled, True, None)(scope, None, None))
    assert [line["status"] for line in log()] == [499]


@pytest.mark.parametrize(
    "endpoint", ["127.0.0.1:{grpc}", "grpc://127.0.0.1:{grpc}", "http://127.0.0.1:{http}/v1/traces"]
)
def test_spans_continue_the_callers_trace(endpoint):
    with Collector() as collector:
        client = client_of(tracer := Tracer(endpoint.format(**collector.ports), "tiny"))
        client.get("/health")
        client.post("/run/0", headers={"traceparent": f"00-{TRACE}-{CALLER}-01"})
        client.post("/run/0", headers={"traceparent": f"00-{'1' * 32}-{CALLER}-00"})  # unsampled
        tracer.flush()
    assert {span.trace_id.hex() for span in collector.spans()} == {TRACE}
    (http,) = collector.spans("POST /run/{fails}")
    assert (http.parent_span_id.hex(), http.status.code) == (CALLER, OK)
    choices = collector.spans("llm_request")
    assert [attributes_of(choice)["gen_ai.request.id"] for choice in choices] == ["a", "b"]
    for choice in choices:
        assert choice.parent_span_id == http.span_id
        expected = {
            "usage.prompt_tokens": 2,
            "usage.completion_tokens": 3,
            "response.model": "tiny",
        }
        assert {name: attributes_of(choice)[f"gen_ai.{name}"] for name in expected} == expected
        stages = [span for span in collector.spans() if span.parent_span_id == choice.span_id]
        assert [span.name for span in stages] == ["tokenize", "queue", "prefill", "decode"]
        edges = [choice.start_time_unix_nano, *(span.end_time_unix_nano for span in stages)]
        assert [(s.start_time_unix_nano, s.end_time_unix_nano) for s in stages] == [
            *pairwise(edges)
        ]
        assert edges == sorted(edges)
        assert edges[-1] == choice.end_time_unix_nano


def test_a_failed_request_has_error_spans_and_only_the_stages_that_it_reached():
    with Collector() as collector:
        tracer = Tracer(f"127.0.0.1:{collector.ports['grpc']}", "tiny")
        client_of(tracer).post("/run/1", headers={"traceparent": "malformed"})
        tracer.flush()
    assert {span.name: span.status.code for span in collector.spans()} == {
        "POST /run/{fails}": ERROR,
        "llm_request": ERROR,
        "tokenize": OK,
        "queue": OK,
    }


def test_malformed_trace_headers_stay_out_of_the_log(caplog):
    headers = dict.fromkeys(("baggage", "tracestate"), "private matter")
    with Collector() as collector:
        tracer = Tracer(f"127.0.0.1:{collector.ports['grpc']}", "tiny")
        client_of(tracer).post(
            "/run/0", headers=headers | {"traceparent": f"00-{TRACE}-{CALLER}-01"}
        )
        tracer.flush()
    assert {span.trace_id.hex() for span in collector.spans()} == {TRACE}
    assert "private" not in caplog.text


@pytest.mark.slow
def test_the_api_loads_no_tracing_code_unless_it_is_asked_to():
    code = "import sys, outrider.cluster.serve.api_deployment; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "outrider.cluster.api.http.access_log" in modules
    assert "outrider.cluster.metrics.tracing" not in modules
