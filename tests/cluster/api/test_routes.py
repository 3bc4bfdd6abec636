"""The routes, through Serve's proxy and the `openai` client, and the server's limits."""

import contextlib
import dataclasses
import ipaddress
import json
import os
import signal
import time
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch

from outrider.cli.bench import serving
from outrider.cli.main import main
from outrider.cluster.api.admin import PROCESS_GROUPS
from outrider.workers.distributed.groups import Groups
from tests.cluster.api.conftest import CONTEXT, LIMITS
from tests.support import tiny
from tests.support.engines import SEEDED
from tests.support.servers import wait_until

pytestmark = pytest.mark.xdist_group("api")
HELLO = [{"role": "user", "content": "Hello"}]
OPENAI_SEEDED = {"temperature": 0.9, "top_p": 0.9, "seed": 7, "max_tokens": 40}
OPENAI_SEEDED["extra_body"] = {"top_k": 30, "min_p": 0.01, "ignore_eos": True}
ENDLESS = {"prompt": "Hi", "max_tokens": CONTEXT, "ignore_eos": True}


if torch.cuda.is_available():  # the shared server's two replicas cannot be on one GPU

    @pytest.fixture(scope="module")
    def server(start_server):
        with start_server(f"{LIMITS} --max-running-requests 64") as server:
            yield server.wait_until_ready()


def wait_until_idle(server):
    wait_until(lambda: server.info()["requests"] == {"running": 0, "waiting": 0})
    pages = server.info()["pages"]
    assert (pages["held"], pages["free"] + pages["cached"]) == (0, pages["total"])


def test_chat_whole_and_streamed(server, plain):
    expected = plain.chat(HELLO, SEEDED)
    request = {"model": "default", "messages": HELLO, **OPENAI_SEEDED}
    whole = server.client.chat.completions.create(**request)
    assert (whole.model, whole.choices[0].finish_reason) == ("tiny", "length")
    assert whole.choices[0].message.content == expected["text"]

    request |= {"max_completion_tokens": request.pop("max_tokens")}
    *chunks, last = server.client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected["text"]
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (12, 40, 52)


def test_completions_with_a_stop_string(server, plain):
    text = plain.generate("Hi", SEEDED)["text"]
    stop = next(text[i : i + 2] for i in range(6, 30) if text[i : i + 2].isascii())
    request = {"model": "tiny", "prompt": "Hi", "stop": [stop, "never"], **OPENAI_SEEDED}
    whole = server.client.completions.create(**request).choices[0]
    chunks = [c.choices[0] for c in server.client.completions.create(**request, stream=True)]
    assert whole.text == "".join(chunk.text for chunk in chunks) == text[: text.index(stop)]
    assert whole.finish_reason == chunks[-1].finish_reason == "stop"
    wait_until_idle(server)


def test_several_prompts_and_choices(server, plain):
    prompts = tiny.prompts(3, 4)
    reply = server.client.completions.create(model="tiny", prompt=prompts, n=2, **OPENAI_SEEDED)
    assert [choice.text for choice in reply.choices] == [
        plain.generate(input_ids=prompt, sampling_params=SEEDED | {"sampling_seed": seed})["text"]
        for prompt in prompts
        for seed in (7, 8)
    ]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (7, 160)


def test_generate(server, plain):
    body = {"input_ids": tiny.prompts(50, seed=3)[0], "sampling_params": SEEDED}
    expected = plain.generate(**body)
    (_, cold), (_, warm) = server.call("/generate", body), server.call("/generate", body)
    for result, num_cached in ((cold, 0), (warm, 48)):
        meta = result["meta_info"]
        assert (result["text"], result["output_ids"]) == (expected["text"], expected["output_ids"])
        assert meta["finish_reason"] == {"type": "length", "length": 40}
        assert (meta["prompt_tokens"], meta["cached_tokens"]) == (50, num_cached)
        assert (
            meta["spec_accept_length"] == meta["completion_tokens"] / meta["spec_verify_ct"] > 1.2
        )

    *_, last, done = server.call("/generate", body | {"stream": True})[1].strip().split("\n\n")
    assert json.loads(last.removeprefix("data: "))["text"] == expected["text"]
    assert done == "data: [DONE]"
    _, batch = server.call("/generate", {"text": ["a", "b"], "sampling_params": [SEEDED] * 2})
    assert [r["text"] for r in batch] == [r["text"] for r in plain.generate(["a", "b"], SEEDED)]


def test_message_forms_give_the_same_prompt(server):
    def ask(*messages):
        reply = server.client.chat.completions.create(
            model="tiny", messages=messages, **OPENAI_SEEDED
        )
        return reply.usage.prompt_tokens, reply.choices[0].message.content

    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert ask(
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ) == ask(*HELLO, {"role": "assistant", "content": ""})


def test_fields_that_ask_for_nothing_are_accepted(server):
    ignored = {"frequency_penalty": 0.0, "logprobs": False, "user": "u", "stop": None, "tools": []}
    assert (
        server.call("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1} | ignored)[0]
        == 200
    )


BAD_REQUESTS = [
    ("/v1/completions", b"{", 400, "Invalid JSON"),
    ("/v1/completions", b"[]", 400, "object"),
    ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
    ("/v1/completions", {"prompt": ""}, 400, "empty"),
    ("/v1/completions", {"prompt": []}, 400, "empty"),
    ("/v1/completions", {"prompt": [1, 260]}, 400, "260"),
    ("/v1/completions", {"prompt": [-1]}, 400, "-1"),
    ("/v1/completions", {"prompt": [1] * CONTEXT, "stream": True}, 400, "context length"),
    ("/v1/completions", {"prompt": "a", "temperature": -1}, 400, "temperature"),
    ("/v1/completions", {"prompt": "a", "top_p": 1.5}, 400, "top_p"),
    ("/v1/completions", {"prompt": "a", "top_k": 2**40}, 400, "top_k"),
    ("/v1/completions", {"prompt": "a", "seed": 2**70}, 400, "seed"),
    ("/v1/completions", {"prompt": "a", "max_tokens": -2}, 400, "max_tokens"),
    ("/v1/completions", {"prompt": "a", "stop_token_ids": [2**70]}, 400, "stop_token_ids"),
    ("/v1/completions", {"prompt": "a", "logprobs": 129}, 400, "logprobs"),
    ("/v1/completions", {"prompt": "a", "presence_penalty": 2.5}, 400, "presence_penalty"),
    ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "other"),
    ("/v1/chat/completions", {"messages": []}, 400, "messages"),
    ("/v1/chat/completions", {"messages": [{"role": "x", "content": "a"}]}, 400, "role"),
    ("/v1/chat/completions", {"messages": [{"role": "user", "content": [{}]}]}, 400, "type text"),
    ("/v1/completions", {"prompt": ["a"] * 200, "n": 128}, 400, "25600 completions"),
    ("/generate", {}, 400, "text or input_ids"),
    ("/generate", {"text": "a", "sampling_params": {"regex": "a("}}, 400, "regex"),
    ("/nowhere", None, 404, "Not Found"),
]


def test_bad_requests_are_named_and_spare_a_healthy_stream(server, plain):
    healthy = server.client.completions.create(
        model="tiny", prompt="Hi", stream=True, **OPENAI_SEEDED | {"max_tokens": CONTEXT}
    )
    text = next(healthy).choices[0].text
    for path, body, status, cause in BAD_REQUESTS:
        actual, reply = server.call(path, body)
        assert (actual, reply["error"]["type"]) == (status, "invalid_request_error"), body
        assert cause in reply["error"]["message"]
    assert server.info()["requests"]["running"] == 1
    with healthy:
        while len(text) < 400:
            text += next(healthy).choices[0].text
    assert text[:400] == plain.generate("Hi", SEEDED | {"max_new_tokens": 500})["text"][:400]
    wait_until_idle(server)


def test_models_health_and_server_info(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.call("/health")[0] == 200
    info = server.info()
    assert info["max_running_requests"] * len(info["replicas"]) == 64
    assert info["speculative_algorithm"] == "EAGLE3"
    assert [rank["replica"] for rank in info["ranks"]] == [r["name"] for r in info["replicas"]]
    for rank in info["ranks"]:
        assert (rank["role"], rank["rank"], rank["node"]) == ("target", 0, "127.0.0.1")
        assert rank["pid"] in {process.pid for process in server.processes()}


def test_server_info_has_a_key_for_each_process_group():
    assert {field.name for field in dataclasses.fields(Groups)} == set(PROCESS_GROUPS)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hi", "long " * 6000], ids=["decoding", "prefilling"])
def test_a_client_that_leaves_frees_its_pages(server, stream, prompt):
    with server.send(
        "/v1/completions", ENDLESS | {"prompt": f"{stream}{prompt}", "stream": stream}
    ):
        wait_until(lambda: server.info()["pages"]["held"])
        steps = server.info()["num_steps"]
    wait_until_idle(server)
    assert server.info()["num_steps"] - steps < 500  # finishing would take a thousand or more


def test_64_streams_are_batched_then_queued_then_refused(server):
    connections = [server.send("/v1/completions", ENDLESS | {"stream": True}) for _ in range(66)]
    wait_until(lambda: server.info()["requests"] == {"running": 64, "waiting": 2}, 60)
    with pytest.raises(openai.RateLimitError) as refusal:
        server.client.completions.create(model="tiny", prompt="Hi")
    assert refusal.value.response.headers["Retry-After"] == "1"
    assert server.call("/health")[0] == 200
    for connection in connections:
        connection.close()
    wait_until_idle(server)


def test_a_burst_cannot_overfill_the_queue(server):
    body = ENDLESS | {"stream": True, "n": 30}  # there is room for two of these
    connections = [server.send("/v1/completions", body) for _ in range(6)]
    assert sorted(c.recv(12)[9:] for c in connections) == [b"200"] * 2 + [b"429"] * 4
    for connection in connections:
        connection.close()
    wait_until_idle(server)


def test_a_seeded_request_in_a_crowd(server, plain):
    def ask(prompt):
        return server.client.completions.create(model="tiny", prompt=prompt, **OPENAI_SEEDED)

    prompts = tiny.prompts(*range(1, 25))
    with ThreadPoolExecutor(24) as pool:
        texts = [reply.choices[0].text for reply in pool.map(ask, prompts)]
    assert texts == [r["text"] for r in plain.generate(input_ids=prompts, sampling_params=SEEDED)]


def test_bench_against_the_server(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"{server.client.api_key}\n")  # as read from a file
    (tmp_path / "p").write_text('{"prompt": "Once"}\n{"turns": ["Hi"]}')
    flags = f"--url {server.url}/v1 --prompts {tmp_path}/p --output {tmp_path}/out.json"
    assert main(f"bench {flags} --concurrency 2 --max-new-tokens 30 --ignore-eos".split()) == 0
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert row["requests"] == 8
    assert row["tokens a step"] > 1.2


def test_a_workload_against_the_server(server, tmp_path, monkeypatch, capsys):
    flags = f"bench --url {server.url} --workloads burst-2 --output {tmp_path}/out.json".split()
    assert main(flags) == 1
    assert "failed: status 401" in capsys.readouterr().err
    monkeypatch.setenv("OPENAI_API_KEY", server.client.api_key)
    monkeypatch.setattr("outrider.cli.bench.serving.TOKEN_IDS", range(200))
    before = server.info()["num_output_tokens"]
    assert main(flags) == 0
    (row,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (row["workload"], row["requests"]) == ("burst", 16)
    assert server.info()["num_output_tokens"] - before == 8 * (16 + 1)  # and the warm-up

    def cut_short(model, prompt, seed, settings, request=serving._request):
        return request(model, prompt, seed, settings.model_copy(update={"max_new_tokens": 4}))

    monkeypatch.setattr(serving, "_request", cut_short)
    assert main(flags) == 1
    assert "an answer ended after 4 of 8 tokens" in capsys.readouterr().err


def test_a_long_prefill_is_not_a_stall(server):
    pids = [rank["pid"] for rank in server.info()["ranks"]]
    with server.send("/v1/completions", ENDLESS | {"prompt": "slow " * 6500}):
        wait_until(lambda: server.info()["pages"]["held"])
        held = [replica["pages"]["held"] for replica in server.info()["replicas"]]
        rank = psutil.Process(pids[held.index(max(held))])
        for _ in range(6):  # longer than the watchdog's time in all, with progress in between
            rank.suspend()
            time.sleep(2)
            assert server.call("/health")[0] == 200
            num_steps = server.info()["num_steps"]
            rank.resume()
            wait_until(lambda: server.info()["num_steps"] > num_steps)  # noqa: B023
    wait_until_idle(server)
    assert [rank["pid"] for rank in server.info()["ranks"]] == pids


@pytest.mark.slow
def test_a_restarted_api_replica_serves_again(server):
    (replica,) = (
        p for p in server.processes() if "ServeReplica:outrider:Api" in " ".join(p.cmdline())
    )
    replica.kill()
    replica.wait()

    def serves():
        with contextlib.suppress(urllib.error.URLError):  # the port was that process's
            return server.call("/v1/completions", {"prompt": "Hi", "max_tokens": 1})[0] == 200

    wait_until(serves, 90)


def test_every_socket_is_on_loopback_and_ray_is_contained(server):
    for process in server.processes():
        for connection in process.net_connections():
            address = ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
            assert address.is_loopback, (process.cmdline(), connection)
    (head,) = (p for p in server.processes() if "dashboard.py" in " ".join(p.cmdline()))
    assert head.environ()["http_proxy"] == "http://127.0.0.1:9"
    assert head.environ()["RAY_USAGE_STATS_ENABLED"] == "0"


def test_sigterm_drains_and_leaves_no_process(server):
    """The last test of the folder's last file, since it ends the shared server."""
    ranks = [psutil.Process(rank["pid"]) for rank in server.info()["ranks"]]
    request = {"model": "tiny", "prompt": "Hi", "stream": True, **OPENAI_SEEDED}
    wait_until_idle(server)
    for rank in ranks:
        rank.suspend()  # so that a short stream is still open, however fast the machine
    with ThreadPoolExecutor() as pool:
        chunks = pool.submit(lambda: list(server.client.completions.create(**request)))
        wait_until(lambda: any(server.info()["requests"].values()))
        os.killpg(server.process.pid, signal.SIGTERM)  # as `timeout` and systemd do
        wait_until(lambda: server.call("/health")[0] == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            server.client.completions.create(**request)
        for rank in ranks:
            rank.resume()
    assert chunks.result()[-1].choices[0].finish_reason == "length"
    assert server.process.wait(30) == 0
    assert server.processes() == []
