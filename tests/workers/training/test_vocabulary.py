import pytest
import torch

from outrider.workers.training.vocabulary import guess_rows


@pytest.mark.parametrize("slope", [1.0, 0.6, 0.0])  # untrained, trained, and from another trainer
def test_a_new_tokens_row_moves_as_training_moved_the_others(slope):
    torch.manual_seed(0)
    target_rows, shift = (torch.randn(4000, 16) + 3).bfloat16(), torch.randn(16)
    moved = slope * target_rows.float() + shift
    trained = moved[:3000] + 0.3 * torch.randn(3000, 16)
    guessed = guess_rows(trained, target_rows[:3000], target_rows[3000:])
    torch.testing.assert_close(guessed, moved[3000:], atol=0.05, rtol=0)
