import pytest
import torch

from outrider.kernels.speculative.distillation import loss_terms
from tests.kernels.harness import DEVICE, TOLERANCE


def terms_and_gradient(function, device, logits, labels, tokens, weights):
    logits = logits.to(device, copy=True).requires_grad_()
    terms = torch.stack(function(logits, labels.to(device)[:, 1::2], tokens.to(device)))
    (terms * weights.to(device)).sum().backward()
    return terms.detach().cpu(), logits.grad.cpu()


@pytest.mark.parametrize("vocab_size", [260, 9000])
def test_loss_terms_and_their_gradient(dtype, vocab_size):
    logits = 4 * torch.randn(2, 3, vocab_size)
    # They add up to less than 1, as they do over a draft's smaller vocabulary.
    labels = 0.9 * (logits.repeat_interleave(2, 1) + torch.randn(2, 6, vocab_size)).softmax(2)
    inputs = (logits.to(dtype), labels.to(dtype), logits.argmax(2), torch.randn(4, 2, 3))
    expected = terms_and_gradient(loss_terms.twin, "cpu", *inputs)
    actual = terms_and_gradient(loss_terms.kernel, DEVICE, *inputs)
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=TOLERANCE[dtype])
