"""Without a GPU, only this shows that the kernels compile."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "arguments", "kernel"),
    [
        ("deepseek-v3-5-layers", [], "_attend_latents_kernel"),
        ("qwen3-30b-a3b", [], "_multiply_pairs_kernel"),
        ("llama-3.1-8b", ["bfloat16", "fp8"], "_project_kernel"),
        ("llama-3.1-8b", ["bfloat16", "invariant"], "_merge_lanes_kernel"),
        ("Gemma3", ["float16", "fp8", "invariant"], "_attend_in_lanes_kernel"),
        ("DeepseekV2", ["float32"], "_attend_latents_kernel"),
        ("Glm4Moe", ["float32", "fp8"], "_rope_and_store_kernel"),
        ("Gemma3", ["float16"], "_gate_kernel"),
    ],
)
def test_a_models_kernels_compile_for_hopper(families, model, arguments, kernel):
    folder = families.get(model, f"configs/shapes/{model}")
    command = [sys.executable, "-m", "tests.kernels.for_hopper", folder, *arguments]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    assert kernel in subprocess.check_output(command, env=environment, text=True)
