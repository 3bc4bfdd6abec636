"""--speculative-draft-window-size changes only the drafts, and only in a longer context."""

import pytest
import torch

from tests.support import tiny
from tests.support.block_drafts import FORMATS
from tests.support.engines import GREEDY, make_engine, output_ids, record_calls, step_of

WINDOW = 128


def first_scores_and_output(engine, monkeypatch, length):
    proposals = record_calls(monkeypatch, step_of(engine).draft_runner.drafter, "propose")
    results = engine.generate(None, GREEDY | {"max_new_tokens": 12}, tiny.prompts(length))
    return proposals[0].scores[0].cpu(), output_ids(results)


@pytest.mark.parametrize("kind", ["EAGLE3", "STANDALONE", "DFLASH"])
def test_drafts_differ_only_past_the_window(target, head, tmp_path, monkeypatch, kind):
    draft = {"EAGLE3": head, "STANDALONE": target}.get(kind)
    draft = draft or FORMATS["DeepSpec's DFlash"].save(tmp_path)
    flags = {"disable_cuda_graph": True, "chunked_prefill_size": 256}
    whole = make_engine(target, draft, **flags)
    windowed = make_engine(target, draft, speculative_draft_window_size=WINDOW, **flags)
    for length in (WINDOW - 20, WINDOW + 100):
        expected_scores, expected_output = first_scores_and_output(whole, monkeypatch, length)
        scores, output = first_scores_and_output(windowed, monkeypatch, length)
        assert output == expected_output
        assert torch.allclose(scores, expected_scores, atol=1e-3) == (length < WINDOW)


def test_a_drafter_without_a_model_is_named_in_the_refusal(target):
    with pytest.raises(ValueError, match="window-size does not apply to NGRAM"):
        make_engine(target, speculative_algorithm="NGRAM", speculative_draft_window_size=WINDOW)
