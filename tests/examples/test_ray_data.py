"""The Ray Data example, on a Ray head that the product starts."""

import json
import subprocess
import sys

import pytest

from outrider import Engine

# In a process of its own, since the head's environment must be set before Ray is imported.
ON_A_HEAD = """
import os, subprocess, sys
from outrider.cluster.serve.bootstrap.head import ray_session
from outrider.configs.settings import Settings

with ray_session(Settings.parse({}), num_gpus=0, num_cpus=4):
    import ray
    os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address
    subprocess.run([sys.executable, *sys.argv[1:]], check=True)
"""


@pytest.mark.slow
def test_it_answers_every_row_as_an_engine_does(target, tmp_path, pytestconfig):
    rows = [{"id": n, "question": f"What is {n} squared?"} for n in range(12)]
    source, output = tmp_path / "questions.jsonl", tmp_path / "answers"
    source.write_text("".join(json.dumps(row) + "\n" for row in rows))
    example = ["examples/ray_data.py", target, source, output, "--gpus=0", "--max-tokens=8"]
    command = [sys.executable, "-c", ON_A_HEAD, *example]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=600)

    with Engine(model_path=str(target), device="cpu") as engine:
        chats = [[{"role": "user", "content": row["question"]}] for row in rows]
        results = engine.chat(chats, {"temperature": 0, "max_new_tokens": 8})
    written = [
        json.loads(line) for file in output.iterdir() for line in file.read_bytes().splitlines()
    ]
    assert sorted(written, key=lambda row: row["id"]) == [
        row | {"answer": result["text"]} for row, result in zip(rows, results, strict=True)
    ]
