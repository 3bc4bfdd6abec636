"""What the benchmark scripts share: random checkpoints, server processes and the report."""

import asyncio
import base64
import importlib
import json
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

from tests.support.engines import make_engine
from tests.support.servers import free_port, wait_until

ROOT = Path(__file__).parents[2]
SIZES = {"hidden_size": 128, "intermediate_size": 32, "moe_intermediate_size": 32}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16, "vocab_size": 2048}


@pytest.fixture
def harness(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: importlib.import_module(f"harness.{name}")


@pytest.mark.parametrize("shape", ["qwen3-30b-a3b", "gpt-oss-20b"])
def test_a_random_checkpoint_routes_evenly_in_its_last_layer(harness, tmp_path, shape):
    experts = {"num_experts" if "qwen" in shape else "num_local_experts": 16}
    config = json.loads((ROOT / "configs/shapes" / shape / "config.json").read_text())
    config |= SIZES | experts | {"num_hidden_layers": 20, "num_experts_per_tok": 2}
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    harness("random_checkpoint").save_random_checkpoint(tmp_path)
    engine = make_engine(tmp_path, enable_return_routed_experts=True, context_length=1024)
    reply = engine.generate(
        input_ids=list(range(500)),
        sampling_params={"max_new_tokens": 1},
        return_routed_experts=True,
    )
    routed = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
    counts = np.bincount(routed.reshape(-1, 20, 2)[:, -1].ravel(), minlength=16)
    assert counts.mean() / 2 < counts.min() <= counts.max() < 2 * counts.mean()


def test_a_server_that_dies_shows_its_log_and_leaves_no_process(harness, tmp_path, capsys):
    code = "import subprocess as s; print(s.Popen(['sleep', '60']).pid); exit(3)"
    command, log = [sys.executable, "-c", code], tmp_path / "log"
    server = harness("server_process").ServerProcess(command, free_port(), log, {})
    with pytest.raises(ChildProcessError, match="status 3") as failure:
        asyncio.run(server.wait_until_ready())
    orphan = psutil.Process(int(log.read_text()))
    server.give_up(failure.value)
    assert str(orphan.pid) in capsys.readouterr().out
    wait_until(lambda: not orphan.is_running() or orphan.status() == psutil.STATUS_ZOMBIE)


def test_the_mean_is_of_the_last_pairs_without_speculation(harness, tmp_path):
    results = [
        {"case": case, "workload": workload, "engine": engine, "tokens/s": speed}
        for case, workload, engine, speed in [
            ("8b", "chat-1", "Outrider", 1.0),
            ("8b", "chat-1", "Outrider", 80.0),
            ("8b", "chat-1", "SGLang", 10.0),
            ("8b", "rag-1", "Outrider", 5.0),
            ("moe", "rag-1", "Outrider", 5.0),
            ("moe", "rag-1", "SGLang", 10.0),
            ("eagle3", "chat-1", "Outrider", 70.0),
            ("eagle3", "chat-1", "SGLang", 10.0),
        ]
    ]
    report = harness("versus_report")
    pairs = report.pair_up([*results, {"case": "8b", "engine": "SGLang", "error": "died"}])
    assert report.summary(pairs).endswith(
        "of 2 workloads of Llama and Qwen3 without speculation: 2.00"
    )
    report.draw(pairs, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").stat().st_size
