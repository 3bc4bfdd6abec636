"""Runs each script in benchmarks/ on a tiny checkpoint, as far as a CPU can.

They reach past the public interface, so a refactoring could otherwise break one unnoticed.
"""

import ast
import json
import queue
import re
import signal
import sys
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType, SimpleNamespace

import psutil
import pytest
import torch

from outrider.configs.bench import BenchSettings
from outrider.configs.engine import Hardware
from outrider.configs.settings import Settings
from outrider.configs.speculative.tree_shape import NO_SPECULATION
from outrider.configs.workload import KINDS, RequestSizes
from outrider.workers.profiling import roofline
from tests.support import tiny
from tests.support.draft_heads import DIALECTS
from tests.support.engines import client_of, config_of, make_engine, worker_of

FOLDER = Path(__file__).parents[2] / "benchmarks"
SMALL = {"dtype": "float32", "max_running_requests": 2, "max_total_tokens": 1024}


@pytest.fixture
def load(monkeypatch):
    """Imports a script and replaces some of its globals. Its `run` is its command line."""
    monkeypatch.syspath_prepend(FOLDER)

    def load(name, **replaced):
        path, script = FOLDER / f"{name}.py", ModuleType(name)
        *definitions, if_main = ast.parse(path.read_text()).body

        def execute(statements):
            exec(compile(ast.Module(statements, []), path, "exec"), vars(script))

        def run(*arguments):
            monkeypatch.setattr(sys, "argv", [str(path), *map(str, arguments)])
            execute(if_main.body)

        monkeypatch.setitem(sys.modules, name, script)
        execute(definitions)
        for key, value in replaced.items():
            monkeypatch.setattr(script, key, value)
        script.run = run
        return script

    return load


@pytest.fixture(scope="module")
def shape(target, head, tmp_path_factory):
    """A model with its draft head beside it, as in configs/shapes/."""
    folder = tmp_path_factory.mktemp("shapes")
    (folder / "tiny-eagle3").symlink_to(head)
    return tiny.edited_copy(target, folder / "tiny", max_position_embeddings=8192)


@pytest.fixture(scope="module")
def terse(target, tmp_path_factory):
    """`target` with many end tokens, for the scripts that would let an answer grow long."""
    folder = tmp_path_factory.mktemp("terse")
    return tiny.edited_copy(target, folder, eos_token_id=list(range(0, 260, 12)))


@pytest.fixture
def questions(tmp_path):
    """Prompts in the format of MT-Bench and Spec-Bench."""
    lines = [{"category": name, "turns": [f"Try {name}."]} for name in ("rag", "summarization")]
    (path := tmp_path / "question.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.py")))
def test_each_names_its_own_command_and_has_a_test(load, name):
    assert f"python benchmarks/{name}.py" in load(name).__doc__
    assert f"test_{name}" in globals()


def test_acceptance(load, terse, head, questions, capsys):
    script = load("acceptance")
    script.FLAGS |= SMALL | {"model_path": terse}
    script.run(questions, head)
    figures = re.findall(r": (\d+\.\d+)", capsys.readouterr().out)
    assert [float(figure) > 1 for figure in figures] == [True] * 3


def test_context_length(load, shape, head, capsys):
    script = load("context_length", LENGTHS=(100, 400), NUM_REQUESTS=2, PASSAGE_WORDS=10)
    script.FLAGS |= SMALL | {"model_path": shape, "speculative_draft_model_path": head}
    script.PARAMS["max_new_tokens"] = 8
    script.run(128)
    short, long = map(int, re.findall(r"at (\d+)", printed := capsys.readouterr().out))
    assert (short < 400 - 15 <= long, len(re.findall(r"\d\.\d+", printed))) == (True, 4)


def test_determinism(load, terse, head):
    """Without the flag, which needs a GPU."""
    script = load("determinism", COMMON=SMALL | {"model_path": terse})
    tree = script.CASES["(3, 1, 4)"] | {"speculative_draft_model_path": head}
    script.CASES = {"plain": script.CASES["plain"], "tree": tree}
    rows = script.compare([[{"role": "user", "content": "Hi"}]], is_deterministic=False)
    assert [row["same tokens"] for row in rows] == [1] * 8


def test_draft_overlap(load, target, head):
    """Only its engine loop: the traces need a GPU."""
    script, plans = load("draft_overlap", NUM_REQUESTS=2), queue.Queue()
    engine = make_engine(target, head)
    script.route(worker_of(engine), config_of(engine), plans)
    assert any(len(plan.tree_rows) == 2 for plan in iter(plans.get_nowait, None))


def test_draft_losses(load, terse, tmp_path, capsys):
    script = load("draft_losses", NUM_STEPS=2)
    script.run(tmp_path, "--model-path", terse, "--num-conversations", 8, "--batch-tokens", 64)
    assert len(re.findall(r"\d\.\d+ \|$", capsys.readouterr().out, re.M)) == len(script.LOSSES)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_eagle_head(load, terse, tmp_path, dtype):
    flags = {"model_path": str(terse), "num_conversations": 16, "dtype": dtype}
    load("eagle_head", NUM_STEPS=2, BATCH_TOKENS=64).main(tmp_path, **flags)
    engine = make_engine(terse, tmp_path, speculative_token_map=tmp_path / "frequent.pt")
    assert config_of(engine).draft.algorithm == "EAGLE"


def test_features(load, target, shape, capsys):
    sizes = {"NUM_ROWS": 2, "PROMPT_LENGTH": 4, "NUM_WARM_STEPS": 1, "NUM_STEPS": 2}
    script = load("features", DEFAULT_MODEL=str(target), NUM_PASSES=1, **sizes)
    script.run(shape)
    printed = capsys.readouterr().out
    assert all(name in printed for name in script.CASES)


def test_fp8_perplexity(load, target, questions, capsys):
    settings = partial(Settings, model_path=str(target))
    load("fp8_perplexity", DEFAULT_MODEL=target, Settings=settings).run(questions)
    exact, *rounded = map(
        float, re.findall(r"(?:perplexity|fp8:) ([\d.]+)", capsys.readouterr().out)
    )
    assert [0 < abs(each / exact - 1) < 0.5 for each in rounded] == [True, True]


def test_host_time(load, target, tmp_path, capsys):
    script = load("host_time", NUM_PROMPTS={2: 2}, NUM_RUNS=1)
    model = tiny.edited_copy(target, tmp_path, vocab_size=9000)  # no rank reads its weights
    script.SETTINGS = script.SETTINGS.model_copy(update={"model_path": str(model)})
    script.run()
    assert "µs a token" in capsys.readouterr().out


def test_long_context(load, shape, capsys):
    """Only its engine's parts: the others time a GPU's kernels."""
    client, script = client_of(make_engine(shape, max_total_tokens=8192)), load("long_context")
    script.decode(client, 2, 150, 9)
    script.stream_beside_prefill(client, 200)
    assert re.search(r"2 x \(150 shared.*\nprefill of 200", capsys.readouterr().out)


def test_node_budget(load, target, head, capsys):
    script = load("node_budget", ANSWER_TOKENS=4)
    script.FLAGS |= SMALL | {"max_running_requests": 8}
    for name, kinds in script.TRAFFIC.items():  # to fit the tiny model's context
        script.TRAFFIC[name] = tuple((form[:200], temperature) for form, temperature in kinds)
    script.run(8, target, head)
    assert len(re.findall(r"\d\.\d+ \|$", capsys.readouterr().out, re.M)) == len(script.TRAFFIC)


def test_prefill(load, shape, capsys):
    load("prefill").run(shape, 70)
    assert "70 tokens" in capsys.readouterr().out


def test_model_steps(load, tmp_path, monkeypatch):
    monkeypatch.setattr(roofline, "read_bandwidth", lambda _: 1e9)

    def brief(**flags):
        return BenchSettings(**flags | {"num_steps": 2, "prompt_length": 4})

    model = tiny.save_target(tmp_path, "Qwen3Moe")
    (row,) = load("model_steps", BATCHES=(1,), BenchSettings=brief).measure(str(model))
    assert row["experts used"] == tiny.FAMILIES["Qwen3Moe"]["num_experts_per_tok"]


def test_rank_share(load, shape):
    on_cpu = {"Hardware": lambda *_: Hardware(0, False)}
    script = load("rank_share", SHAPE=str(shape), BATCHES=(1,), **on_cpu)
    (whole,), (half,) = (script.measure(tp_size, NO_SPECULATION) for tp_size in (1, 2))
    assert half["weights, GiB"] < 0.6 * whole["weights, GiB"]
    assert half["all-reduces"] == 2 * 4 + 1  # two a layer, and the embedding's


@pytest.mark.slow
def test_recovery(load, target, capsys):
    load("recovery", NUM_PASSES=1).run("--model-path", target, "--dtype", "float32")
    assert capsys.readouterr().out.count("the same text: True") == 2


@pytest.mark.slow
def test_heavy_requests(load, capsys):
    script = load("heavy_requests")
    script.CASES = dict(list(script.CASES.items())[:4])
    script.run()
    assert re.findall(r"\| (\d00) \|", capsys.readouterr().out) == ["200", "400", "400", "400"]


def test_self_tuning(load, terse, head, questions, capsys):
    settings = BenchSettings(model_path=str(terse), max_new_tokens=4, **SMALL)
    script = load("self_tuning", SETTINGS=settings, BUNDLED_HEAD=head, STREAMS=(1,), REPEATS=1)
    start = script.start
    script.start = lambda **flags: start(**flags or {"speculative_draft_model_path": str(head)})
    script.run(questions)
    assert "(3,1,4)" in capsys.readouterr().out


@pytest.mark.slow
def test_serving(load, shape, capsys):
    load("serving", SHAPE=shape, PROMPT_LENGTH=4, ANSWER_LENGTH=4).run()
    printed = capsys.readouterr().out
    assert "ready in" in printed
    assert "tokens/s" in printed


def test_sleep(load, target, capsys):
    script = load("sleep")
    script.FLAGS |= SMALL
    script.run(target)
    assert capsys.readouterr().out.count("answer: True") == 2


def test_spec_bench(load, target, head, questions, tmp_path, capsys):
    eagle = DIALECTS["eagle"].save(tmp_path / "eagle")
    torch.save(list(range(100)), eagle / "frequent.pt")
    script = load("spec_bench", SMALL=target, LARGE=target, EVERY=1)
    script.COMMON |= SMALL | {"model_path": target}
    script.SAMPLING["max_new_tokens"] = 4
    cases = script.cases(eagle)
    for name in ("EAGLE3", "EAGLE3, merged"):  # which count on the default model's bundled head
        cases[name] = cases[name] | {"speculative_draft_model_path": head}
    script.cases = lambda _: cases
    script.run(questions, eagle)
    assert len(capsys.readouterr().out.splitlines()) == 1 + len(cases)


def test_launch_lines(tmp_path, capsys, load):
    lines = ["m -tp 2  # two GPUs", "m -O3", "m -pp 2", "m -pp 2 --prot 1", "m --port", "m 'a"]
    (path := tmp_path / "lines.jsonl").write_text(
        "".join(json.dumps({"line": line}) + "\n" for line in lines)
    )
    load("launch_lines").run(path)
    assert capsys.readouterr().out.splitlines()[-5:] == [
        "   1 need pipeline parallelism",
        "",
        "   2 of 6 pass",
        "   1 of 6 refused for a missing feature",
        "   3 of 6 fail otherwise",
    ]


def test_tool_templates(load, tmp_path, capsys):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    for name, template in {"plain": plain, "unknown": "{{ tools }}" + plain}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "chat_template.jinja").write_text(template)
    assert load("tool_templates").main(tmp_path) == 1
    assert capsys.readouterr().out.splitlines() == [
        "plain: ok",
        "unknown: its format is not recognized",
        "1 of 2 templates pass",
    ]


def test_model_configs(load, target, head, tmp_path, capsys):
    tiny.edited_copy(target, tmp_path / "a", quantization_config={"quant_method": "awq"})
    tiny.edited_copy(target, tmp_path / "b", architectures=["BertModel"])
    tiny.edited_copy(head, tmp_path / "c")
    load("model_configs").run(tmp_path)
    assert capsys.readouterr().out.splitlines()[2:5] == [
        "| a | loads: llama, int4 |",
        "| b | refused: the architecture BertModel is not supported |",
        "| c | loads: a drafter, EAGLE3 |",
    ]


def online_training_of(load, target):
    """The script, and flags for a tiny run. A token is a byte, so the chats are short."""
    parts = {"topics": " ".join(map(str, range(200))), "requests": ["{}?"], "openings": ["{}:"]}
    unseen = parts | {"topics": "a b c d"}
    script = load("online_training", CHATS={"traffic": parts, "unseen": unseen}, WANTED_SWAPS=1)
    script.FLAGS |= {"model_path": str(target), "dtype": "float32", "max_total_tokens": 8192}
    script.FLAGS |= {"speculative_num_steps": 2, "speculative_num_draft_tokens": 4}
    return script, ["--max-new-tokens", 8, "--temperature", 0]


def test_online_training(load, target, tmp_path, monkeypatch):
    parts = load("online_training").CHATS
    assert not {*parts["traffic"]["topics"].split()} & {*parts["unseen"]["topics"].split()}
    script, flags = online_training_of(load, target)
    seeds, start = [], script.Recorder.start

    def watch(recorder, running, group):
        seeds.append(running.sequence.request.sampling.seed)
        return start(recorder, running, group)

    monkeypatch.setattr(script.Recorder, "start", watch)
    script.time, run = SimpleNamespace(monotonic=count().__next__), tmp_path / "run.json"
    script.run("learn", run, "--new", "--seconds", 40, "--points", 2, "--streams", 4, *flags)
    first, _, last = json.loads(run.read_text())["points"]
    assert first["requests"] == 0 < last["requests"] <= len(seeds)
    assert min(seeds) == script.FIRST_TRAFFIC_SEED  # so no unseen prompt was recorded
    script.run("plot", tmp_path / "runs.png", run)
    assert (tmp_path / "runs.png").exists()


@pytest.mark.slow
def test_online_trainings_cost_speed_and_tokens(load, target, tmp_path, capsys):
    script, flags = online_training_of(load, target)
    script.run("same", "--new", *flags, "--speculative-online-training-dir", tmp_path)
    assert re.search(r"after \| +[1-9]\d* \| +[1-9]\d* \| +32 \|", capsys.readouterr().out)
    script.run("speed", tmp_path, *flags)
    assert "head and n-gram" in capsys.readouterr().out
    flags = [*flags, "--speculative-draft-model-path", tmp_path]
    script.run("cost", "--turns", 1, *flags, "--speculative-online-training-share", 0.5)
    assert re.search(r"\| +[\d.]+ \| +[1-9]\d* \|.*Training costs", capsys.readouterr().out, re.S)


def test_expert_determinism(load, families, capsys):
    """Without the flag, which needs a GPU."""
    script = load("expert_determinism", NUM_TOKENS=16, PROMPT_LENGTHS=(3, 20))
    own = {"model_path": families["Qwen3Moe"], "hf_overrides": {}, "context_length": 64}
    script.FLAGS |= SMALL | own | {"max_running_requests": 4}
    script.run("off")
    rows = re.findall(r"batch \d+ \| +([\d.]+) \| +(\d+) \|", capsys.readouterr().out)
    assert [same_tokens for _, same_tokens in rows] == ["4"] * 6
    assert float(rows[4][0]) > float(rows[5][0]) > 2


def test_agent_drafts(load, target, capsys):
    script = load("agent_drafts", ARGUMENTS={"ok": {"type": "boolean"}})
    script.FLAGS |= {"model_path": target, "dtype": "float32", "speculative_algorithm": "NGRAM"}
    script.run(4)
    lengths = re.findall(r"([\d.]+)\W+3 of 3", capsys.readouterr().out)
    alone, fitted, cached, free, free_and_cached = map(float, lengths)
    assert free <= free_and_cached
    assert 1.25 * alone < fitted < cached
    assert cached > 1.5 * alone


@pytest.fixture
def brief_workloads(monkeypatch):
    for kind in KINDS:
        monkeypatch.setitem(KINDS, kind, RequestSizes(40, 8, 2))
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)  # the scripts that start servers replace it


def results_in(path):
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.usefixtures("brief_workloads")
def test_kv_capacity(load, shape):
    script = load("kv_capacity", SHAPE=str(shape), PREFIX_LENGTH=640)
    assert script.host_cache()["fewest cached tokens"] == 640
    assert script.pool("fp8")["KV tokens"] > 1.9 * script.pool("auto")["KV tokens"]


@pytest.mark.slow
@pytest.mark.usefixtures("brief_workloads")
def test_api_capacity(load, terse, questions, tmp_path):
    script = load("api_capacity", STREAMS=(1, 4), STREAMS_PER_CLIENT=2, TOKEN_IDS=range(200))
    script.FLAGS = {"model_path": str(terse), "dtype": "float32", "max_total_tokens": 8192}
    script.SHORT_REQUESTS = script.SHORT_REQUESTS._replace(num_streams=4)
    before = psutil.Process().children(recursive=True)
    script.run(questions, results := tmp_path / "results.jsonl", "--api-servers", 2)
    assert [row["API servers"] for row in results_in(results)] == ["in-process", 2] * 3
    assert [row["requests"] for row in results_in(results)] == [1, 1, 16, 16, 8, 8]
    assert psutil.Process().children(recursive=True) == before


@pytest.mark.slow
@pytest.mark.usefixtures("brief_workloads")
def test_versus_sglang(load, shape, tmp_path, monkeypatch):
    """A second Outrider stands in for SGLang."""
    (peer := tmp_path / "peer.py").write_text(
        "import os, sys\n"
        "flags = [flag for flag in sys.argv[3:] if flag != '--disable-prefill-cuda-graph']\n"
        "os.execv(sys.executable, [sys.executable, '-m', 'outrider.cli', 'serve', *flags])"
    )
    script = load("versus_sglang", WARM_UPS=[(2, 8)], TOKEN_IDS=range(200))
    model = tiny.edited_copy(shape, tmp_path / "model", max_position_embeddings=32768)
    monkeypatch.setitem(script.CASES, "8b", replace(script.CASES["8b"], shape=model))
    flags = ["--cases", "8b", "--workloads", "chat-1", "--peer", f"{sys.executable} {peer}"]
    script.run("run", results := tmp_path / "results.jsonl", *flags)
    timed = [(row["engine"], row["requests"]) for row in results_in(results)[2:]]
    assert timed == [("Outrider", 3), ("SGLang", 3)]
    script.run("chart", results, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").exists()
