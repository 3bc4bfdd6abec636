import io
import json
import re
import socket
from importlib.metadata import version

import pytest

from tests.support.commands import run
from tests.support.engines import GREEDY, make_engine


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("serve --no-such-flag", "unrecognized arguments: --no-such-flag"),
        ("serve --port many", "--port: Input should be a valid integer"),
        ("serve --page-size 0", "--page-size"),
        (
            "serve --speculative-algorithm eagel",
            "these are: NONE, DFLASH, DSPARK, EAGLE, EAGLE3, MTP, NEXTN, NGRAM",
        ),
        ("serve --config /no/such.yaml", "cannot read /no/such.yaml"),
        ("generate hi --model-path ./nowhere", "the folder ./nowhere does not exist"),
        ("generate hi --temperature -1", "temperature"),
        ("serve --nnodes 2 --tp 2", "needs --ray-address, or --dist-init-addr"),
        ("serve --dist-init-addr 10.0.0.1", "--dist-init-addr: must be HOST:PORT"),
        ("serve --node-rank 2 --nnodes 2", "--node-rank 2 must be under --nnodes 2"),
        ("generate hi --dp-size 2 --device cpu", "replicas need `outrider serve`"),
        ("train-draft", "--output: Field required"),
    ],
)
def test_bad_input_is_one_line_and_a_failure(capsys, words, cause):
    code, _, errors = run(capsys, *words.split())
    assert code in (1, 2)
    assert errors.startswith("outrider: error: ")
    assert errors.count("\n") == 1
    assert cause in errors


def test_version(capsys):
    assert run(capsys, "--version") == (0, f"outrider {version('outrider')}\n", "")


def test_help_is_grouped_and_leaves_out_what_is_ignored(capsys):
    _, text, _ = run(capsys, "serve", "--help")
    groups = dict(re.findall(r"^(\S[^:\n]*):\n((?:  .*\n)+)", text, re.M))
    assert "--hf-overrides JSON" in groups["model"]
    assert "--enable-expert-parallel" in groups["parallelism and nodes"]
    assert "--speculative-config JSON" in groups["speculative decoding"]
    assert "--context-length N" in groups["batching and memory"]
    assert "--port N" in groups["HTTP server"]
    assert re.findall(r"^  (-\S+)", groups["options"], re.M) == ["-h,", "--dry-run", "--config"]


def test_a_port_in_use(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        code, _, errors = run(capsys, "serve", "--port", port)
    assert code == 1
    assert f"port {port}: Address already in use" in errors


def test_generate(capsys, monkeypatch, target):
    engine = make_engine(target)
    flags = f"--model {target} --dtype float32 --max-total-tokens 512 --temperature 0 --ignore-eos"
    flags += " --max-new-tokens 40 --disable-cuda-graph --json"
    _, printed, _ = run(capsys, "generate", "One", "Two", *flags.split())
    expected = engine.chat([[{"role": "user", "content": text}] for text in ("One", "Two")], GREEDY)
    assert [json.loads(line)["text"] for line in printed.strip().split("\n")] == [
        r["text"] for r in expected
    ]

    monkeypatch.setattr("sys.stdin", io.StringIO("One\n"))
    _, printed, _ = run(capsys, "generate", "--raw", *flags.split())
    assert json.loads(printed)["text"] == engine.generate("One", GREEDY)["text"]
