from itertools import product

import pytest
import torch

from outrider.kernels.attention import batch_invariant
from tests.kernels.attention.cases import check_attention, largest_tree, prefill, verify
from tests.kernels.pairwise import SLOW_ON_CPU, pairwise


def check(monkeypatch, num_programs, layout, window):
    """With 0 programs to fill, one program takes all splits. With 1000, each takes one."""
    monkeypatch.setattr(batch_invariant, "_PROGRAMS_TO_FILL_GPU", num_programs)
    op = batch_invariant.batch_invariant_attention
    check_attention(
        *layout(5), torch.float16, heads=(3, 1, 24), window=window, op=op, has_sinks=bool(window)
    )


@pairwise(("num_programs", "layout", "window"), product([0, 1000], [prefill, verify], [None, 20]))
def test_batch_invariant_attention(monkeypatch, num_programs, layout, window):
    check(monkeypatch, num_programs, layout, window)


@pytest.mark.parametrize("num_programs", [0, pytest.param(1000, marks=SLOW_ON_CPU)])
def test_the_largest_tree(monkeypatch, num_programs):
    check(monkeypatch, num_programs, largest_tree, None)
