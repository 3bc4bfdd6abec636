"""The CPU versions take any strides and dtypes, so only this checks what the kernels are given."""

import pytest
import torch

from outrider.kernels.dispatch import Op
from tests.support import tiny
from tests.support.engines import SEEDED, make_engine, step_of


def check_proposal_through_kernels(target, draft, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("with a GPU, every other test runs the kernels")
    engine = make_engine(target, draft, (2, 2, 4))
    drafter = step_of(engine).draft_runner.drafter
    propose, checked = drafter.propose, []

    def both_ways(*arguments):
        expected = propose(*arguments)
        if not checked:
            with monkeypatch.context() as patch:
                patch.setattr(Op, "__call__", lambda op, *given: op.kernel(*given))
                patch.setattr("outrider.kernels.attention.paged_tiling._PROGRAMS_TO_FILL_GPU", 1)
                torch.testing.assert_close(propose(*arguments), expected, atol=1e-3, rtol=1e-4)
            checked.append(len(expected.tokens))
        return expected

    monkeypatch.setattr(drafter, "propose", both_ways)
    engine.generate(input_ids=tiny.prompts(3, 2), sampling_params=SEEDED | {"max_new_tokens": 1})
    assert checked == [2]
