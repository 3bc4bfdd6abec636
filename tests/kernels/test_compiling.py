"""Without a GPU, only this shows that the kernels compile."""

import os
import subprocess
import sys

import pytest


def cross_compile(*arguments):
    """In a process of its own, since this one may have defined the kernels for the interpreter."""
    command = [sys.executable, "-m", "tests.kernels.cross_compile", *arguments]
    return subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "0"}, text=True)


def test_every_kernel_compiles_for_hopper():
    assert "_paged_attention_kernel" in cross_compile("sm_90")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arguments", "kernel"),
    [
        ("deepseek-v3-5-layers", [], "_mla_attention_kernel"),
        ("qwen3-30b-a3b", [], "_grouped_gemm_kernel"),
        ("llama-3.1-8b", ["bfloat16", "fp8"], "_scaled_mm_kernel"),
        ("llama-3.1-8b", ["bfloat16", "invariant"], "_merge_splits_in_order_kernel"),
        ("Qwen3Moe", ["bfloat16", "fp8", "invariant"], "_grouped_gemm_kernel"),
        ("Gemma3", ["float16", "fp8", "invariant"], "_batch_invariant_attention_kernel"),
        ("DeepseekV2", ["float32"], "_mla_attention_kernel"),
        ("Glm4Moe", ["float32", "fp8"], "_rope_and_store_kernel"),
        ("qwen3.5-27b", [], "_recurrent_verify_kernel"),
        ("qwen3.5-35b-a3b", [], "_scan_blocks_kernel"),
        ("gpt-oss-20b", [], "_grouped_gemm_kernel"),
        ("gemma-4-31b", [], "_paged_attention_kernel"),
        ("llama-3.1-8b-int4", [], "_unpack_kernel"),
        ("Gemma3", ["float16"], "_act_and_mul_kernel"),
    ],
)
def test_a_models_kernels_compile_for_hopper(families, model, arguments, kernel):
    folder = families.get(model, f"configs/shapes/{model}")
    assert kernel in cross_compile("sm_90", folder, *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("model", [[], ["configs/shapes/gpt-oss-20b"]], ids=["main", "gpt-oss"])
def test_kernels_compile_for_amd(model):
    assert "_grouped_gemm_kernel" in cross_compile("gfx942", *model)
