"""What the benchmark counts and writes. How long anything takes is not tested."""

import json

import pytest

from outrider.cli.main import main
from outrider.cluster.bench.prompts import read_prompts
from outrider.cluster.bench.timing import Timing, summarize
from outrider.configs.engine import Hardware, resolve
from outrider.configs.errors import ConfigError
from outrider.configs.settings import Settings
from outrider.configs.shape import LONE_ROOT, TreeShape
from outrider.workers.roofline import step_bytes
from tests.engines import GREEDY, make_engine, tokens_a_step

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


def test_summary():
    row = summarize("a", 2, [Timing(1, 2, 3, 11), Timing(1, 4, 5, 1), Timing(2, 2.5, 6, 8)])
    assert (row["tokens/s"], row["first token, ms"], row["between tokens, ms"]) == (4, 1000, 300)


def test_the_bytes_of_an_8b_step(pytestconfig):
    shape = str(pytestconfig.rootpath / "configs/shapes/llama-3.1-8b")
    settings = Settings(model_path=shape, speculative_draft_model_path=f"{shape}-eagle3")
    config = resolve(settings, Hardware(True, False))
    assert step_bytes(config, LONE_ROOT, 0, 0) == pytest.approx(15.01e9, rel=1e-3)
    assert step_bytes(config, LONE_ROOT, 2, 3) - step_bytes(config, LONE_ROOT, 0, 0) == 6 * 2**17
    deep, shallow = (step_bytes(config, TreeShape(depth, 1, 9), 0, 0) for depth in (2, 1))
    assert deep - shallow == pytest.approx(0.75e9, rel=1e-2)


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


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--url localhost:1", "--url needs --prompts"),
        ("--prompts p --load-format dummy", "random weights give a step's cost"),
        ("--prompts p --url u --dtype float32", "--dtype has no effect"),
        ("--prompts=", "--prompts"),
        ("--shapes 5,4", "neither plain nor a shape"),
        ("--concurrency 1,0", "--concurrency"),
        ("--output /no/such/folder.json", "--output must be"),
    ],
)
def test_flags_that_do_not_go_together(capsys, words, cause):
    assert main(["bench", *words.split()]) == 1
    assert cause in capsys.readouterr().err


def test_a_batch_that_does_not_fit_is_refused_at_once(capsys, tmp_path, flags):
    words = f"bench {flags} --shapes plain --concurrency 64 --output {tmp_path}/out.json"
    assert main(words.split()) == 1
    assert "64 requests do not fit" in capsys.readouterr().err
