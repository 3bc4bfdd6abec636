"""What a launch line means, in SGLang's and vLLM's spellings."""

import pytest

from outrider.cli.main import parse_command
from outrider.configs.errors import ConfigError, UnsupportedError
from tests.support.commands import parse, run

CHAIN = {"speculative_num_steps": 3, "speculative_eagle_topk": 1}
YARN = {"rope_type": "yarn", "factor": 4.0}


def given(line):
    return parse(line).model_dump(exclude_unset=True)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("org/m -tp 4", {"model_path": "org/m", "tp_size": 4}),
        (
            "--tensor_parallel_size=4 --enforce_eager m",
            {"model_path": "m", "tp_size": 4, "disable_cuda_graph": True},
        ),
        ("--tp 2 --tp-size 4 --tp 8", {"tp_size": 8}),
        (
            "--block-size 32 --max-num-batched-tokens 8K",
            {"page_size": 32, "chunked_prefill_size": 8192},
        ),
        (
            "--max-model-len 32k --max-total-tokens 1.1m",
            {"context_length": 32_000, "max_total_tokens": 1_100_000},
        ),
        ("--max-model-len auto", {}),
        ("--max-model-len -1", {}),
        ("--max-num-seqs 10000", {"max_running_requests": 8192}),
        ("--no-enable-prefix-caching", {"disable_radix_cache": True}),
        ("--enforce-eager --no-enforce-eager", {"disable_cuda_graph": False}),
        ("--generation-config vllm", {"sampling_defaults": "openai"}),
        ("--random-seed 7", {"seed": 7}),
        (
            "m --served-model-name a_b org/c",
            {"model_path": "m", "served_model_name": ["a_b", "org/c"]},
        ),
        ("--served-model-name a b", {"served_model_name": ["a", "b"]}),
        ("--served-model-name org/a", {"served_model_name": "org/a"}),
        (
            "-n 2 -r 1 --master-addr n0 --headless",
            {"nnodes": 2, "node_rank": 1, "dist_init_addr": "n0:29501"},
        ),
        ("-tp 4 -ep", {"tp_size": 4, "ep_size": 4}),
        ("-tp 4 -dp 2 --no-enable-expert-parallel", {"tp_size": 4, "dp_size": 2}),
        (
            "--enable-expert-parallel -dp 4 -tp 2 --max-num-seqs 16 --chunked-prefill-size 512",
            {
                "tp_size": 8,
                "attn_dp_size": 4,
                "ep_size": 8,
                "max_running_requests": 64,
                "chunked_prefill_size": 512,
            },
        ),
        (
            """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 3}'""",
            {"speculative_algorithm": "NEXTN", **CHAIN},
        ),
        (
            "--speculative_config.method draft_model -sc.model 1e3 -sc.num-speculative-tokens=3",
            {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": "1e3", **CHAIN},
        ),
        (
            "--speculative-model [ngram] --speculative-eagle-topk 2 --num-speculative-tokens 3",
            {"speculative_algorithm": "NGRAM", **CHAIN, "speculative_eagle_topk": 2},
        ),
        (
            """--rope-scaling '{"rope_type": "yarn"}' --hf-overrides.rope_scaling.factor 4.0""",
            {"hf_overrides": {"rope_scaling": YARN}},
        ),
        (
            """--json_model_override_args='{"a_b": "c_d e"}'""",
            {"hf_overrides": {"a_b": "c_d e"}},
        ),
        (
            "--default-chat-template-kwargs.enable_thinking=False",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("""-pp 1 --runner generate --limit-mm-per-prompt '{"image": 0}' """, {}),
        ("--enable-priority-scheduling --schedule-low-priority-values-first", {}),
        ("--limit-mm-per-prompt.image 0 --no-enable-lora", {}),
        ("--limit-mm-per-prompt image=0,video=0", {}),
        ("--limit-mm-per-prompt.image.count 0", {}),
        ("--distributed-timeout-seconds 900 --disable-fastapi-docs", {"dist_timeout": 900}),
        (
            "--profiler-config.torch_profiler_dir p --profiler-config.torch_profiler_with_stack 0",
            {"torch_profiler_dir": "p"},
        ),
        ("--enable-log-requests --max-log-len 0", {}),
        ("--log-requests --log-requests-level 0", {}),
        ("--log-requests-level 1 --log-requests", {}),
        ("--log-requests --log-requests-level 3", {"log_requests": True}),
    ],
)
def test_a_line_means(line, expected):
    assert given(line) == expected


def test_tuning_flags_get_one_notice(caplog):
    line = "m -O3 -cc.mode=3 -cc.a.b x --cuda-graph-bs 1 2 --no-async-scheduling -q modelopt"
    assert given(f"{line} -sc.enforce_eager true") == {"model_path": "m"}
    assert caplog.messages == [
        "Ignoring --optimization-level, --compilation-config, --cuda-graph-bs, "
        "--no-async-scheduling, --quantization modelopt, --speculative-config.enforce_eager: "
        "no result depends on how another engine is tuned"
    ]


@pytest.mark.parametrize(
    ("line", "feature"),
    [
        ("--limit-mm-per-prompt image=0,video=10", "image, audio or video input"),
        ("--limit-mm-per-prompt.image.width 0", "image, audio or video input"),
        ("--override-generation-config.max_new_tokens 9", "server-wide limit on output tokens"),
        ("--stream-output", "`/generate` stream of only the new text"),
        ("--load-format remote", "loader for remote checkpoints"),
    ],
)
def test_a_missing_feature_is_not_taken_for_a_mistake(line, feature):
    with pytest.raises(UnsupportedError, match=f"Outrider has no {feature}"):
        parse(line)


def test_missing_features_are_named_all_at_once():
    with pytest.raises(UnsupportedError) as error:
        parse("m -pp 2 --enable-lora --lora-modules a=b c=d -q gguf -sc.method medusa --port 1")
    assert str(error.value).split("\n  ") == [
        "4 problems with the flags:",
        "--pipeline-parallel-size is not supported: Outrider has no pipeline parallelism",
        "--enable-lora, --lora-modules are not supported: "
        "Outrider has no LoRA adapters (merge the adapter into a copy of the model)",
        "--quantization gguf is not supported: Outrider has no loader for gguf weights",
        "--speculative-config.method medusa is not supported: Outrider has no medusa drafter",
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--max-modle-len 8 m", "--max-modle-len (did you mean --max-model-len?)"),
        ("m --dryrun", "(did you mean --dry-run?)"),
        ("""--hf-overides='{"a": 1}'""", "(did you mean --hf-overrides?)"),
        ("--hf-overides.a 1", "(did you mean --hf-overrides?)"),
        ("""-sc '{"methd": "mtp"}'""", "(did you mean --speculative-config.method?)"),
        ("--tool-call-parser qwen3coder", "(did you mean qwen3_coder?)"),
        ("-sc.method eagel", "--speculative-config.method: eagel is not a known algorithm"),
        ("-q awk", "--quantization is not supported with this value: it must be fp8"),
        ("--kv-cache-dtype fp9", "must be auto, bfloat16"),
        ("--runner genrate", "must be auto or generate"),
        ("-sc {method:mtp}", "must be a JSON object, in single quotes"),
        ("--hf-overrides [1]", "must be a JSON object"),
        ("--max-model-len 32kb", "--max-model-len: Input should be a valid integer"),
        ("-ep -dp two", "--data-parallel-size: Input should be a valid integer"),
        ("--generation-config vlm", "must be auto or vllm"),
        ("--override-generation-config.top_p 2", "top_p"),
        ("--override-generation-config.max_new_token 9", "cannot set max_new_token,"),
        ("--speculative-draft-model-revision v2", "without --speculative-draft-model-path"),
        ("--headless", "needs a --node-rank above 0"),
        ("--model a b", "the model is given twice"),
        ("--served-model-name a org/m", "name the model before it"),
    ],
)
def test_a_mistake_is_never_taken_for_a_missing_feature(line, cause):
    with pytest.raises(ConfigError) as error:
        parse(line)
    assert type(error.value) is ConfigError
    assert cause in str(error.value)
    assert "Outrider has no" not in str(error.value)


def test_mistakes_and_missing_features_come_in_one_error(capsys):
    code, _, errors = run(capsys, "serve", "m", "--prot", "1", "--block-size", "0", "-pp", "2")
    assert (code, errors.count("\n")) == (2, 4)
    assert all(part in errors for part in ("--port?", "--block-size: ", "pipeline parallelism"))


def test_flags_override_a_file_under_any_name(tmp_path):
    (path := tmp_path / "c.yaml").write_text(
        "model: a\ntp: 2\nspeculative-config: {method: ngram}\nspeculative-num-steps: 5"
    )
    line = f"""b -tp 4 -sc '{{"method": "mtp", "num_speculative_tokens": 3}}' --config {path}"""
    assert (
        given(line) == {"model_path": "b", "tp_size": 4, "speculative_algorithm": "NEXTN"} | CHAIN
    )


def test_prompts_stay_as_they_are():
    prompts = ["--a_b.c=1 and more", "-tp is what?", "--top_k"]
    words = ["--served-model-name", "a", "--stop=--x_y", *prompts[:2], "--", prompts[2]]
    _, arguments = parse_command(["generate", *words])
    assert (arguments.prompts, arguments.stop) == (prompts, ["--x_y"])


@pytest.mark.parametrize(
    "line",
    [
        "m --api-key a hush",
        "m --api_key a hush hush2 --port 1",
        "--api-key a hush",
        "--api-key a hush/2 --port 1 m",
        "--model m --api-key a hush",
    ],
)
def test_a_second_key_is_neither_shown_nor_taken_for_the_model(capsys, line):
    code, printed, errors = run(capsys, "serve", "--dry-run", *line.split())
    assert (code, printed, "hush" in errors) == (2, "", False)
    assert "no list of keys" in errors


def test_a_model_or_a_prompt_may_follow_the_key():
    assert parse("--api-key a org/m").model_path == "org/m"
    assert parse_command(["generate", "--api-key", "a", "Hello"])[1].prompts == ["Hello"]
