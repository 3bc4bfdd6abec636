"""A long prefill chunk takes other kernels than a short one, and must give the same logits."""

import pytest
import torch

from outrider.kernels.attention import metadata
from tests.support import tiny
from tests.support.engines import GREEDY, make_engine, output_ids, record_calls, verify_steps

MLA = {"qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "head_dim": 16}
PROMPTS = tiny.prompts(7, 150, 45, 3)


def generate(monkeypatch, long_chunk, model, *draft, **settings):
    """Returns the results, and the number of chunks that counted as long."""
    with monkeypatch.context() as patch:
        patch.setattr(metadata, "_LONG_CHUNK", long_chunk)
        engine = make_engine(model, *draft, disable_cuda_graph=True, **settings)
        chunks = record_calls(patch, metadata, "LongChunk")
        options = {"return_logprob": True, "logprob_start_len": 0}
        return engine.generate(input_ids=PROMPTS, sampling_params=GREEDY, **options), len(chunks)


@pytest.mark.parametrize(
    ("family", "fields"),
    [("DeepseekV3", MLA), pytest.param("Gemma3", {"head_dim": 128}, marks=pytest.mark.gpu)],
)
def test_prompt_logprobs(monkeypatch, tmp_path, family, fields):
    model = tiny.save_target(tmp_path, family, **fields)
    dtype, tolerance = ("float16", 0.02) if torch.cuda.is_available() else ("float32", 1e-5)
    (short, none), (long, some) = (generate(monkeypatch, n, model, dtype=dtype) for n in (999, 20))
    assert none == 0 < some
    for results in zip(short, long, strict=True):
        expected, actual = (
            torch.tensor([each[0] for each in result["meta_info"]["input_token_logprobs"][1:]])
            for result in results
        )
        assert (actual - expected).abs().mean() < tolerance


def test_a_standalone_draft_runs_one_position_ahead(monkeypatch, tmp_path):
    model = tiny.save_target(tmp_path, "DeepseekV3", **MLA)
    settings = {"speculative_algorithm": "STANDALONE", "device": "cpu"}
    (short, _), (long, _) = (generate(monkeypatch, n, model, model, **settings) for n in (999, 20))
    assert output_ids(long) == output_ids(short)
    assert verify_steps(long) == verify_steps(short)
