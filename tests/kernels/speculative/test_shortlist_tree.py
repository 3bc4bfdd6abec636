import pytest
import torch

from outrider.kernels.speculative.shortlist_tree import grow_from_shortlists
from tests.kernels.harness import assert_twins_agree


@pytest.mark.parametrize(
    ("depth", "count", "num_parents", "topk"),
    [(1, 3, 1, 3), (5, 1, 1, 1), (15, 4, 1, 4), (4, 16, 16, 3), (3, 16, 16, 1)],
)
@pytest.mark.parametrize("is_tied", [False, True])
def test_each_child_is_scored_for_its_own_parent(depth, count, num_parents, topk, is_tied):
    shortlists = torch.randperm(2 * depth * count).int().view(2, depth, count)
    logprobs = (torch.randn(2, depth, num_parents, count) * 2).log_softmax(3)
    logprobs = logprobs.round() if is_tied else logprobs
    best = logprobs.topk(topk)
    candidates = assert_twins_agree(grow_from_shortlists, shortlists, best.indices, best.values)

    for row, (tokens, parents, scores) in enumerate(zip(*candidates, strict=True)):
        for token, parent, score in zip(tokens, parents, scores, strict=True):
            ((level, place),) = (shortlists[row] == token).nonzero()
            assert (level == 0) == (parent == -1)
            before, own = 0, 0.0
            if level:
                ((before,),) = (shortlists[row, level - 1] == tokens[parent]).nonzero()
                own = scores[parent]
            assert score == own + logprobs[row, level, before % num_parents, place]
