"""Metrics against known traffic on two replicas, the log, and the files that query them."""

import json
import re
import shutil
import subprocess
from functools import partial
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from outrider.cluster.metrics.log_format import starts_an_entry
from tests.support import tiny
from tests.support.servers import wait_until

pytestmark = pytest.mark.xdist_group("api")
ROOT = Path(__file__).parents[3]
FILES = ROOT / "deploy" / "monitoring"


def scrape(server):
    families = text_string_to_metric_families(server.call("/metrics")[1])
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    named = (sample for sample in samples if sample.name == f"outrider_{name}")
    found = [sample.value for sample in named if labels.items() <= sample.labels.items()]
    assert found, (name, labels)
    return sum(found)


def generate(server, prompts, num_tokens):
    params = {"max_new_tokens": num_tokens, "temperature": 0, "ignore_eos": True}
    _, results = server.call("/generate", {"input_ids": prompts, "sampling_params": params})
    return [result["meta_info"] for result in results]


def test_values_follow_known_traffic(server):
    generate(server, tiny.prompts(5), 20)  # the `spec_*` metrics appear with the first tree
    wait_until(lambda: server.info()["pages"]["held"] == 0)
    before, prompts = scrape(server), tiny.prompts(*[70] * 6, seed=11)
    metas = generate(server, prompts, 30) + generate(server, prompts[:1], 30)
    server.call("/generate", {})
    server.call("/health_generate")
    after = scrape(server)

    def grown(name, **labels):
        return total(after, name, **labels) - total(before, name, **labels)

    num_steps = sum(meta["spec_verify_ct"] for meta in metas)
    expected = {
        "prompt_tokens_total": 7 * 70,
        "cached_tokens_total": 68,
        "generation_tokens_total": 7 * 30,
        "step_tokens_total": 7 * 29,
        "verify_steps_total": num_steps,
        "requests_total": 7,
        "time_to_first_token_seconds_count": 7,
        "inter_token_latency_seconds_count": 7 * 29,
        "request_latency_seconds_count": 7,
        "request_queue_time_seconds_count": 7,
        "request_prompt_tokens_sum": 7 * 70,
        "request_generation_tokens_sum": 7 * 30,
        "preemptions_total": 0,
        "replica_restarts_total": 0,
    }
    assert {name: grown(name) for name in expected} == expected
    assert grown("requests_total", finish_reason="length") == 7
    assert grown("http_responses_total", code="400") == 1
    assert [grown("request_prompt_tokens_bucket", le=le) for le in ("50.0", "100.0")] == [0, 7]
    assert 0 < grown("request_queue_time_seconds_sum") < grown("time_to_first_token_seconds_sum")
    assert {sample.labels["model_name"] for sample in after} == {"tiny"}
    assert server.call("/version")[1] == {"version": version("outrider")}
    assert total(after, "build_info", version=version("outrider")) == 1
    assert grown("request_latency_seconds_sum") == pytest.approx(
        grown("time_to_first_token_seconds_sum") + grown("inter_token_latency_seconds_sum"), rel=0.2
    )
    # A request may ride one more step, and its last accepted tokens may be cut.
    assert num_steps <= grown("spec_offered_total", depth="1") <= num_steps + 7
    assert grown("spec_accepted_total") >= 7 * 29 - num_steps
    assert grown("spec_accepted_total", depth="1") > grown("spec_accepted_total", depth="3") > 0

    info = server.info()
    assert (total(after, "replicas"), total(after, "kv_pages")) == (2, info["pages"]["total"])
    assert total(after, "kv_pages", state="held") == total(after, "requests_running") == 0
    for replica in (each["name"] for each in info["replicas"]):
        assert grown("verify_steps_total", replica=replica) > 0
        assert total(after, "spec_offered_total", replica=replica, depth="4") > 0
        assert total(after, "tree_shape", replica=replica, dimension="nodes") == 10
        assert total(after, "tokens_per_step", replica=replica) > 1
        assert total(after, "rank_memory_bytes", replica=replica, rank="0") > 2**27
        wait_until(lambda: total(scrape(server), "rank_step_seconds", replica=replica) > 0)  # noqa: B023


def queries():
    rules = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"][0]["rules"]
    panels = json.loads((FILES / "dashboard.json").read_text())["panels"]
    return [each["expr"] for each in rules + [t for panel in panels for t in panel["targets"]]]


def test_every_query_and_the_docs_name_real_metrics(server):
    generate(server, tiny.prompts(5), 20)
    labels = {sample.name: set(sample.labels) for sample in scrape(server)}
    for query in queries():
        names = re.findall(r"outrider_\w+", query)
        assert names
        assert set(names) <= labels.keys(), query
        used = re.findall(r"by \((\w+)\)", query) + re.findall(r"\{(\w+)=", query)
        assert set(used) <= {"job"}.union(*(labels[name] for name in names)), query
    families = {re.sub("_(bucket|count|sum)$", "", name) for name in labels}
    assert set(re.findall(r"outrider_\w+", (ROOT / "docs/monitoring.md").read_text())) == families


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_prometheus_takes_the_files_and_the_queries(tmp_path):
    rules = [{"record": "q", "expr": q.replace("$__rate_interval", "1m")} for q in queries()]
    (tmp_path / "r.yaml").write_text(yaml.safe_dump({"groups": [{"name": "a", "rules": rules}]}))
    subprocess.run(["promtool", "check", "config", FILES / "prometheus.yaml"], check=True)
    subprocess.run(["promtool", "check", "rules", tmp_path / "r.yaml"], check=True)


def test_the_log_has_a_status_line_one_notice_and_no_prompt(server):
    server.call("/v1/completions", {"prompt": "a private matter", "ignore_eos": True})
    line = (
        r"\d+ running, \d+ waiting, [\d,]+ tokens/s, [\d.]+ a step, tree \(4,3,10\), KV \d+% held"
    )
    wait_until(lambda: re.search(line, server.log.read_text()), 30)
    log = server.log.read_text()
    assert log.count("--attention-backend fa3 (it takes cudnn or triton), --cuda-graph-max-bs") == 1
    assert "private" not in log
    assert all(starts_an_entry(line) or line[0] == "\t" for line in log.splitlines()), log


def test_a_response_has_one_id_and_the_clients_own_is_kept(server):
    create = partial(server.client.completions.with_raw_response.create, model="tiny", prompt="a")
    reply = create()
    assert reply.headers.get_list("x-request-id") == [reply.parse().id]
    reply = create(extra_headers={"X-Request-Id": "mine"})
    assert reply.headers.get_list("x-request-id") == ["mine"]
    line = rf"INFO \[api\] POST /v1/completions status=200 .*=mine response_id={reply.parse().id} "
    wait_until(lambda: re.search(line, server.log.read_text()))


def test_profiling_is_off_without_its_flag(server):
    status, reply = server.call("/start_profile", b"")
    assert (status, "--torch-profiler-dir" in reply["error"]["message"]) == (400, True)
