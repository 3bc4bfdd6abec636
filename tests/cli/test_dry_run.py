import subprocess
import sys

import pytest

from tests.support import tiny
from tests.support.commands import parse, run

LINE = (
    "org/m -dp 2 -tp 2 -ep -sc.method mtp -sc.num_speculative_tokens 3 --served-model-name a b "
    "--hf-overrides.rope_theta 1e6 --seed=-1 --enforce-eager --async-scheduling "
    "--chat-template gone/tools.jinja --host 0.0.0.0"
)
# An audit hook sees every socket, however it is made.
GUARDED = """
import sys
def refuse(event, _):
    if event in ("socket.__new__", "socket.getaddrinfo", "subprocess.Popen"):
        raise SystemExit(event)
sys.addaudithook(refuse)
from outrider.cli.main import main
status = main()
sys.exit(status or ", ".join({"torch", "transformers", "ray"} & sys.modules.keys()) or 0)
"""


def test_it_prints_what_would_run_and_no_key(capsys):
    keys = ("--api-key", "hush", "--admin-api-key", "hush2")
    code, printed, _ = run(capsys, "serve", *LINE.split(), "--dry-run", *keys)
    command, _, *rows = printed.splitlines()
    assert (code, "hush" in printed) == (0, False)
    assert parse(command.removeprefix("outrider serve ")) == parse(LINE)
    assert rows == [
        "model        org/m (no folder here, so its architecture is not checked)",
        "speculation  NEXTN, with the tree shape (3,1,4)",
        "layout       replicas: 1, ranks per replica: 4, nodes per replica: 1, "
        "attention groups: 2, expert-parallel size: 4",
        "address      http://0.0.0.0:30000, with an API key",
        "not checked  the devices, the weights, gone/tools.jinja (missing here)",
    ]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--speculative-dspark-block-size 7", "for a block drafter the tree shape (7,1,8)"),
        ("--speculative-num-steps 15 --speculative-eagle-topk 8", "the tree shape (15,8,16)"),
        ("--speculative-dflash-block-size 8 --speculative-algorithm DFLASH", "shape (7,1,8)"),
    ],
)
def test_a_draft_may_be_a_block_drafter(capsys, flags, expected):
    words = f"serve org/m --dry-run --speculative-draft-model-path org/draft {flags}".split()
    code, printed, _ = run(capsys, *words)
    assert (code, expected in printed) == (0, True)


def test_it_opens_no_socket_and_loads_no_torch(target):
    words = ["serve", target, "--dry-run", "-sc.model", "org/draft", "--tokenizer", "org/words"]
    done = subprocess.run([sys.executable, "-c", GUARDED, *words], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert f"{target} (llama)" in done.stdout


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp 8 --ep 3", "--ep-size 3 must divide --tp-size 8"),
        ("--tp 2 --dp 4 --enable-dp-attention", "cannot be split into 4 attention groups"),
        ("--num-speculative-tokens 64", "the tree would have 65 nodes"),
        ("--chat-template chatml", "no template's name"),
        ("--dtype half --kv-cache-dtype bf16", "no KV cache in another type than the weights"),
        ("--kv-cache-dtype fp8_e5m2", "no KV cache in fp8_e5m2"),
        ("--speculative-dspark-block-size 0", "must be a whole number above 0, not 0"),
        ("--api-key=", "is blank"),
        ("-sc.method ngram -sc.model org/draft", "NGRAM has no model"),
        ("-sc.method draft_model", "STANDALONE on org/m needs --speculative-draft-model-path"),
    ],
)
def test_it_finds_what_start_up_would(capsys, flags, cause):
    code, _, errors = run(capsys, "serve", "org/m", "--dry-run", *flags.split())
    assert code == 1
    assert cause in errors


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"architectures": ["BertModel"]}, "the architecture BertModel is not supported"),
        ({"quantization_config": {"quant_method": "quark"}}, "quantized (quark)"),
    ],
)
def test_it_reads_the_config_of_a_folder(capsys, target, tmp_path, fields, cause):
    code, _, errors = run(
        capsys, "serve", tiny.edited_copy(target, tmp_path, **fields), "--dry-run"
    )
    assert code == 1
    assert cause in errors


def test_eagle3_needs_a_draft_unless_the_model_may_bring_one(capsys, target):
    flags = ("--dry-run", "--speculative-algorithm", "EAGLE3")
    code, _, errors = run(capsys, "serve", target, *flags)
    assert (code, "needs --speculative-draft-model-path" in errors) == (1, True)
    assert run(capsys, "serve", *flags)[0] == 0


def test_an_ipv6_address_is_in_brackets(capsys):
    assert "http://[::1]:30000," in run(capsys, "serve", "--dry-run", "--host", "::1")[1]
