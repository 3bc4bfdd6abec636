"""The models that Outrider and SGLang are compared on, and each engine's flags for them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from harness.word_tokenizer import save_word_tokenizer
from outrider.configs.workload import STANDARD

SHAPES = Path("configs/shapes")
ACCEPT_LENGTH = 2.6
_CHAT_AND_RAG = ("chat-1", "chat-16", "chat-96", "rag-1", "rag-16")
_SGLANG_GRAPH_ROWS = (1, 2, 4, 8, 12, 16, 32, 48, 64, 80, 96, 128)
# SGLang needs these fields of the published config.json, which our shape leaves to defaults.
_GPT_OSS_FIELDS = {
    "swiglu_limit": 7.0,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            *("model.layers.*.self_attn", "model.layers.*.mlp.router"),
            *("model.embed_tokens", "lm_head"),
        ],
    },
}


@dataclass(frozen=True)
class Case:
    title: str
    shape: str
    gib: int  # about what one server takes of the GPU
    workloads: tuple[str, ...]
    config_changes: dict[str, Any] = field(default_factory=dict)
    flags: tuple[str, ...] = ()
    max_requests: int = 128
    max_tokens: int = 140_000
    has_experts: bool = False
    speculates: bool = False


CASES = {
    "8b": Case("Llama-3.1-8B", "llama-3.1-8b", 36, STANDARD),
    "fp8": Case(
        "Llama-3.1-8B in FP8", "llama-3.1-8b", 30, _CHAT_AND_RAG, flags=("--quantization=fp8",)
    ),
    "moe": Case(
        "Qwen3-30B-A3B, 20 layers",
        "qwen3-30b-a3b",
        34,
        _CHAT_AND_RAG,
        {"num_hidden_layers": 20},
        has_experts=True,
    ),
    "eagle3": Case(
        f"Llama-3.1-8B with EAGLE-3, at a simulated accept length of {ACCEPT_LENGTH}",
        "llama-3.1-8b",
        38,
        ("chat-1", "agent-64", "chat-16", "rag-16"),
        max_requests=64,
        speculates=True,
    ),
    "gpt-oss": Case(
        "gpt-oss-20b in MXFP4",
        "gpt-oss-20b",
        20,
        ("step-1", "step-8", "step-16", "rag-1"),
        _GPT_OSS_FIELDS,
        max_requests=16,
        max_tokens=40_000,
        has_experts=True,
    ),
}


def save_model(case: Case, folder: Path, num_layers: int | None) -> None:
    """Writes all but the weights."""
    config = json.loads((SHAPES / case.shape / "config.json").read_text()) | case.config_changes
    config["num_hidden_layers"] = num_layers or config["num_hidden_layers"]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_word_tokenizer(folder)


def shared_flags(case: Case, depth: int) -> list[str]:
    flags = [
        f"--max-total-tokens={case.max_tokens}",
        f"--max-running-requests={case.max_requests}",
        "--context-length=32768",
        "--mem-fraction-static=0.95",
        *case.flags,
    ]
    if case.speculates:
        flags += [
            "--speculative-algorithm=EAGLE3",
            f"--speculative-draft-model-path={(SHAPES / f'{case.shape}-eagle3').absolute()}",
            f"--speculative-num-steps={depth}",
            "--speculative-eagle-topk=1",
            f"--speculative-num-draft-tokens={depth + 1}",
        ]
    return flags


def outrider_flags(case: Case) -> list[str]:
    return [f"--speculative-simulated-accept-length={ACCEPT_LENGTH}"] if case.speculates else []


def sglang_flags(case: Case) -> list[str]:
    return [
        "--attention-backend=fa3",
        "--sampling-backend=pytorch",
        "--disable-prefill-cuda-graph",
        "--log-level=warning",
        "--cuda-graph-bs-decode",
        *(str(rows) for rows in _SGLANG_GRAPH_ROWS if rows <= case.max_requests),
    ]


def sglang_environment(case: Case, folder: Path) -> dict[str, str]:
    simulated = {"SGLANG_SIMULATE_ACC_LEN": str(ACCEPT_LENGTH)} if case.speculates else {}
    return simulated | {
        "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
        # The rest keep it off the network. It would download gpt-oss's vocabulary.
        "TIKTOKEN_ENCODINGS_BASE": str(folder),
        "HF_HUB_OFFLINE": "1",
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
