import pytest
import torch

from outrider.kernels.sampling.softmax_stats import softmax_stats
from tests.kernels.harness import DEVICE, assert_twins_agree


@pytest.mark.parametrize("vocab_size", [261, 9001])
def test_chosen_rows_and_padding(dtype, vocab_size):
    logits, rows = (torch.randn(5, vocab_size) * 3 - 20).to(dtype), torch.tensor([4, -1, 0, 0, -1])
    logits[4, 10:] = -torch.inf  # as after a filter
    own = logits[rows, torch.tensor([1, 2, 3, 260, 5])].float()
    largest, total, num_above = assert_twins_agree(softmax_stats, logits, rows, own).T
    is_real, expected = rows >= 0, logits[rows].double()
    torch.testing.assert_close(largest + total.log(), expected.logsumexp(1).float() * is_real)
    assert num_above.equal((expected > own[:, None]).sum(1) * is_real.float())


def test_a_rows_bits_do_not_depend_on_its_place(dtype):
    logits = (torch.randn(1, 9001, device=DEVICE) * 3).to(dtype).repeat(7, 1)
    rows, own = torch.arange(7, device=DEVICE), torch.zeros(7, device=DEVICE)
    alone = softmax_stats.kernel(logits[:1], rows[:1], own[:1])
    assert softmax_stats.kernel(logits, rows[1:], own[1:]).equal(alone.expand(6, -1))
