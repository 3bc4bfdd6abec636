"""What the benchmark counts and writes. How long anything takes is not tested."""

import json

import pytest
import torch

from outrider.cli.bench.prompts import read_prompts
from outrider.cli.bench.runs import plan_runs
from outrider.cli.bench.serving import _record
from outrider.cli.bench.timing import Timing, summarize
from outrider.cli.main import main
from outrider.configs.bench import BenchSettings
from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from outrider.configs.speculative.tree_shape import NO_SPECULATION, TreeShape
from outrider.configs.workload import KINDS, RequestSizes
from outrider.workers.profiling import roofline
from outrider.workers.profiling.roofline import step_bytes
from tests.support import tiny
from tests.support.draft_heads import DIALECTS
from tests.support.engines import GREEDY, make_engine, tokens_a_step

ASK = {"role": "user", "content": "Hi\u2028"}
LINES = [
    {"turns": [ASK["content"], "Again"]},
    {"messages": [ASK, {"role": "assistant"}]},
    {"prompt": "Once"},
]


def bench(tmp_path, flags):
    assert main(["bench", "--output", str(tmp_path / "out.json"), *flags.split()]) == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    return json.loads((tmp_path / "out.json").read_text())["results"]


@pytest.fixture
def flags(target, head):
    small = "--dtype float32 --max-total-tokens 2048 --disable-cuda-graph --max-running-requests 4"
    small += " --speculative-ngram-merge off"
    return f"--model-path {target} --speculative-draft-model-path {head} {small}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_files(tmp_path, encoding):
    text = "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in LINES)
    (tmp_path / "p").write_bytes(text.encode(encoding))
    assert read_prompts(tmp_path / "p") == [[ASK], [ASK], "Once"]
    (tmp_path / "p").write_bytes(f'{text}\n{{"turns": []}}'.encode(encoding))
    with pytest.raises(ConfigError, match="line 6: expected"):
        read_prompts(tmp_path / "p")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"messages": [{"role": "robot", "content": "Hi"}]}', "role"),
        ('{"messages": [{"role": "user", "content": 5}]}', "content"),
        ('{"messages": [{"role": "assistant", "content": "Hi"}]}', "messages"),
        (r'{"prompt": "\ud800"}', "surrogate"),
        ("[" * 100_000, "recursion"),
    ],
    ids=range(5),
)
def test_a_bad_prompt_is_named_by_its_line(tmp_path, line, cause):
    (tmp_path / "p").write_text(f'{{"prompt": "Once"}}\n\n{line}')
    with pytest.raises(ConfigError, match=f"line 3: .*{cause}"):
        read_prompts(tmp_path / "p")


@pytest.mark.parametrize(
    ("delta", "counts"),
    [
        ({"role": "assistant", "content": ""}, False),
        ({"content": "a"}, True),
        ({"content": None, "reasoning_content": "a"}, True),
        ({"tool_calls": [{"index": 0}]}, True),
    ],
)
def test_any_output_is_the_first_token(delta, counts):
    _record({"choices": [{"delta": delta}]}, timing := Timing())
    assert len(timing.arrivals) == counts


def test_summary():
    row = summarize(2, [Timing(1, [2, 3], 11), Timing(1, [4], 1), Timing(2, [2.5, 3, 6], 8)])
    assert (row["tokens/s"], row["first token, ms"], row["between tokens, ms"]) == (4, 1000, 300)
    tails = [row[f"{name} p99, ms"] for name in ("first token", "between tokens", "pause")]
    assert tails == pytest.approx([2960, 496, 2960])
    assert row["requests/s"] == 0.6


def test_the_bytes_of_an_8b_step(pytestconfig):
    shape = str(pytestconfig.rootpath / "configs/shapes/llama-3.1-8b")
    draft = {"speculative_draft_model_path": f"{shape}-eagle3", "load_format": "dummy"}
    config = resolve(Settings(model_path=shape, **draft), Hardware(True, False))
    assert step_bytes(config, NO_SPECULATION, 0, 0) == pytest.approx(15.01e9, rel=1e-3)
    assert (
        step_bytes(config, NO_SPECULATION, 2, 3) - step_bytes(config, NO_SPECULATION, 0, 0)
        == 6 * 2**17
    )
    deep, shallow = (step_bytes(config, TreeShape(depth, 1, 9), 0, 0) for depth in (2, 1))
    layer, lm_head = 2 * 243e6, 32_000 * 4096  # the second is read in FP8
    assert deep - shallow == pytest.approx(layer + lm_head, rel=1e-2)


def test_the_floor_leaves_out_what_a_token_map_does(target, tmp_path):
    torch.save(list(range(16)), tmp_path / "map.pt")
    head = str(DIALECTS["eagle"].save(tmp_path))
    whole, mapped = (
        resolve(
            Settings(model_path=str(target), speculative_draft_model_path=head, **flags),
            Hardware(0, False),
        )
        for flags in ({}, {"speculative_token_map": f"{tmp_path}/map.pt"})
    )
    shape, model = TreeShape(3, 1, 4), whole.model
    saved = step_bytes(whole, shape, 1, 9) - step_bytes(mapped, shape, 1, 9)
    assert saved == 3 * (model.vocab_size - 16) * model.hidden_size * 4


def test_the_floor_stops_growing_at_a_window(tmp_path):
    model = tiny.save_target(tmp_path, "Mistral", sliding_window=32)
    config = resolve(Settings(model_path=str(model)), Hardware(0, False))
    short, full, long = (step_bytes(config, NO_SPECULATION, 2, length) for length in (31, 32, 99))
    assert short < full == long


def test_steps(tmp_path, flags):
    rows = bench(tmp_path, f"{flags} --shapes 3,1,4 --concurrency 1,3 --num-steps 4 --repeats 1")
    assert [(row["shape"], row["batch"]) for row in rows] == [("(3,1,4)", 1), ("(3,1,4)", 3)]
    assert rows[0]["floor, ms"] < rows[1]["floor, ms"]


def test_prompts(tmp_path, flags, target, head):
    (tmp_path / "p").write_text('{"prompt": "Once"}\n{"prompt": "Twice"}\n{"prompt": "Unused"}')
    flags += f" --prompts {tmp_path}/p --num-prompts 2 --concurrency 1,3 --max-new-tokens 40"
    flags += (
        " --ignore-eos --with-transformers --speculative-eagle-topk 1 --speculative-num-steps 3"
    )
    rows = bench(tmp_path, flags)
    assert [(r["engine"], r["requests"]) for r in rows] == [
        ("Outrider", 4),
        ("Outrider", 12),
        ("transformers", 2),
    ]
    expected = tokens_a_step(
        make_engine(target, head, (3, 1, 4)).generate(["Once", "Twice"], GREEDY)
    )
    assert [row["tokens a step"] for row in rows[:2]] == pytest.approx([expected] * 2)


def test_the_standard_workloads_have_their_sizes():
    runs = list(plan_runs([], BenchSettings(workloads="all"), range(5, 9)))
    sizes = [(r.concurrency, len(r.prompts), len(r.prompts[0])) for r in runs]
    assert sizes[:3] == [(1, 3, 1024), (16, 32, 1024), (96, 192, 1024)]
    assert sizes[-2:] == [(64, 128, 16_256), (128, 1024, 32)]
    agent = runs[-2]
    assert len({tuple(prompt[:16_000]) for prompt in [agent.primer, *agent.prompts]}) == 1
    assert len({tuple(prompt) for prompt in [agent.primer, *agent.prompts]}) == 129
    assert (agent.settings.max_new_tokens, agent.settings.ignore_eos) == (128, True)


def test_workloads_with_a_simulated_accept_length(tmp_path, flags, monkeypatch, capsys):
    monkeypatch.setitem(KINDS, "agent", RequestSizes(5, 101, 2, num_shared_tokens=40))
    flags += " --workloads agent-2,burst-1 --load-format dummy --speculative-num-steps 4"
    agent, burst = bench(tmp_path, f"{flags} --speculative-simulated-accept-length 2.5")
    assert [(row["workload"], row["requests"]) for row in (agent, burst)] == [
        ("agent", 4),
        ("burst", 8),
    ]
    assert agent["tokens a step, simulated"] == pytest.approx(2.5, abs=0.07)
    assert "random weights" in capsys.readouterr().out


def test_answers_of_one_token_and_a_prompt_that_is_too_long(capsys, tmp_path, target):
    (prompts := tmp_path / "p").write_text('{"prompt": "Once"}')
    flags = f"--model-path {target} --context-length 64 --max-total-tokens 256 --prompts {prompts}"
    flags += " --concurrency 1 --max-new-tokens 1 --disable-cuda-graph"
    assert bench(tmp_path, flags)[0]["tokens a step"] is None
    prompts.write_text('{"prompt": "Once"}\n' + json.dumps({"prompt": "Twice " * 64}))
    assert main(f"bench {flags} --output {tmp_path}/out.json".split()) == 1
    assert "prompt 2 of --prompts: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--url localhost:1", "--url needs --prompts"),
        ("--prompts p --load-format dummy", "random weights give a step's cost"),
        ("--prompts p --url u --dtype float32", "--dtype has no effect"),
        ("--workloads chat", "is not like chat-16"),
        ("--workloads all --concurrency 4", "--concurrency does not go with"),
        ("--workloads all --repeats 4", "--repeats is for measuring steps"),
        ("--speculative-simulated-accept-length 2", "needs --load-format dummy"),
        ("--prompts=", "--prompts"),
        ("--shapes 5,4", "neither plain nor a shape"),
        ("--concurrency 1,0", "--concurrency"),
        ("--output /no/such/folder.json", "--output must be"),
        ("--prompts p.json --output ./p.json", "would overwrite the prompts"),
    ],
)
def test_flags_that_do_not_go_together(capsys, words, cause):
    assert main(["bench", *words.split()]) == 1
    assert cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("limit", "cause"),
    [("--context-length 36", "model's context holds 36"), ("--max-total-tokens 36", "KV cache")],
)
def test_a_workload_that_would_be_cut_short_is_refused(capsys, tmp_path, flags, limit, cause):
    words = f"bench {flags} {limit} --workloads burst-1 --output {tmp_path}/out.json"
    assert main(words.split()) == 1
    assert f"the burst workload has 40 tokens, and the {cause}" in capsys.readouterr().err


def test_a_batch_that_does_not_fit_is_refused_at_once(capsys, monkeypatch, tmp_path, flags):
    monkeypatch.setattr(roofline, "read_bandwidth", lambda _: 1e9)  # measuring takes seconds
    words = f"bench {flags} --shapes plain --concurrency 64 --output {tmp_path}/out.json"
    assert main(words.split()) == 1
    assert "64 requests do not fit" in capsys.readouterr().err
