"""N-gram drafting (prompt lookup): proposes what followed the text's last tokens earlier in it."""

from torch import Tensor

from outrider.configs.speculative.tree_shape import TreeShape
from outrider.kernels.speculative.ngram import merge_ngram
from outrider.kernels.speculative.tree import Candidates
from outrider.workers.drafters.base import Drafter, Progress, Roots

_DOUBT = 2.0  # the greater, the lower the score of a short match
# Greater, since an n-gram node is new to a model's tree only where the model doubts it too.
_DOUBT_BESIDE_A_MODEL = 20.0


class NGram(Drafter):
    def propose(self, progress: Progress, roots: Roots, shape: TreeShape, kv: Tensor) -> Candidates:
        nothing = Candidates.empty(len(roots.rows), 0, kv.device)
        return merge_ngram(
            *nothing, roots.texts, roots.predictions, shape.topk, shape.depth, _DOUBT
        )


def add_ngram_branch(candidates: Candidates, roots: Roots, shape: TreeShape) -> Candidates:
    """Adds the best match to a model's tree as a branch, sharing the nodes that they agree on."""
    sources = (roots.texts, roots.predictions)
    return merge_ngram(*candidates, *sources, 1, shape.ngram_depth, _DOUBT_BESIDE_A_MODEL)
