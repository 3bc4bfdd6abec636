import pytest
import torch

from outrider.kernels.attention.metadata import PageTable
from outrider.kernels.speculative.ngram import MAX_MATCH, Predictions, Texts, merge_ngram
from outrider.kernels.speculative.tree import Candidates, select
from tests.kernels.harness import assert_twins_agree, int32


def paged(texts, page_size=3, predicted=(), cursor=0):
    """The `Texts`, and the `Predictions` of as many of them as have one."""
    max_pages = -(-max(map(len, texts)) // page_size)
    table = PageTable(torch.randperm(len(texts) * max_pages).int().view(-1, max_pages), page_size)
    tokens, rows = torch.zeros(table.pages.numel() * page_size).int(), torch.randperm(len(texts))
    for row, text in zip(rows.tolist(), texts, strict=True):
        tokens[table.slots(row, torch.arange(len(text)))] = int32(text)
    width, sizes = max(map(len, predicted), default=1), int32([0] * len(texts))
    predictions = Predictions(torch.randint(9, (len(texts), width)).int(), sizes, sizes + cursor)
    for row, own in zip(rows.tolist(), predicted, strict=False):
        predictions.tokens[row, : len(own)], sizes[row] = int32(own), len(own)
    return Texts(tokens, table, rows.int(), int32([len(text) for text in texts])), predictions


def paths(candidates, size):
    """The token paths in the first row's tree, best first."""
    tree = select(int32([99] * len(candidates.tokens)), candidates, size)
    found = [()]
    for token, parent in zip(
        tree.tokens[0, 1:].tolist(), tree.parents[0, 1:].tolist(), strict=True
    ):
        found += [(*found[parent], token)] if parent >= 0 else []
    return found[1:]


def nothing(num_rows):
    return Candidates.empty(num_rows, 0, torch.device("cpu"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([5], []),
        ([1, 2, 3], []),
        ([1, 2, 7, 8, 0, 2, 9, 6, 1, 2], [(7,), (7, 8), (9,), (9, 6)]),  # the longer match first
        ([2, 7, 8, 2, 7, 6, 2], [(7,), (7, 6), (7, 8)]),  # then the later; shared nodes merge
        ([4, 4], [(4,), (4, 4)]),  # a loop
    ],
)
def test_branches_follow_the_best_matches(text, expected):
    merged = assert_twins_agree(merge_ngram, *nothing(1), *paged([text]), 2, 2, 2.0)
    assert paths(merged, 8) == expected


@pytest.mark.parametrize(("num_branches", "depth"), [(1, 24), (3, 7)])
def test_long_texts(num_branches, depth):
    texts = [torch.randint(3, (length,)).tolist() for length in (4500, 300, 17)]
    predicted = [texts[0][-40:-1], [*texts[0], *texts[1][-20:], 1, 2]]
    assert_twins_agree(
        merge_ngram, *nothing(3), *paged(texts, 16, predicted, 30), num_branches, depth, 4.0
    )


def test_an_ngram_branch_goes_on_where_a_models_path_ends():
    scores = torch.tensor([[0.9, 0.05, 0.8]]).log()
    drafted = Candidates(int32([[7, 3, 8]]), int32([[-1, -1, 0]]), scores)
    merged = assert_twins_agree(
        merge_ngram, *drafted, *paged([[1, 2, 7, 8, 9, 6, 1, 2]]), 1, 4, 16.0
    )
    assert paths(merged, 9) == [(7,), (7, 8), (7, 8, 9), (7, 8, 9, 6), (3,)]
    assert merged.scores[0, 5].exp() == pytest.approx(0.8 * 0.5)  # after a match of four


@pytest.mark.parametrize(
    ("text", "predicted", "cursor", "expected"),
    [
        ([5], [5, 6, 7], 0, (6, 7)),
        ([5], [4, 5, 6], 0, (6, 6)),  # past its end, it repeats
        ([5, 8, 8, 5], [4, 5], 0, (8, 8)),  # nothing follows its last token
        ([5, 8, 8, 5], [5, 6, 7], 0, (6, 7)),  # it wins a tie with the text
        ([4, 5, 8, 4, 5], [5, 6, 7], 0, (8, 4)),  # but not against a longer match
        ([5], [0, 5, 1, 5, 2, 5, 3, 0], 0, (1, 5)),
        ([5], [0, 5, 1, 5, 2, 5, 3, 0], 1, (2, 5)),  # the first after the cursor
        ([5], [0, 5, 1, 5, 2, 5, 3, 0], 5, (1, 5)),  # or else from the start
    ],
)
def test_a_branch_follows_the_prediction(text, predicted, cursor, expected):
    sources = paged([text], predicted=[predicted], cursor=cursor)
    assert (
        paths(assert_twins_agree(merge_ngram, *nothing(1), *sources, 1, 2, 2.0), 3)[1] == expected
    )


def test_the_cursor_tells_repeated_passages_apart():
    passage = list(range(20, 20 + MAX_MATCH))
    predicted = [*passage, 1, *passage, 2, *passage, 3]
    sources = paged([passage], predicted=[predicted])
    assert_twins_agree(merge_ngram, *nothing(1), *sources, 2, 1, 2.0)
    drafted = [paths(merge_ngram(*nothing(1), *sources, 1, 1, 2.0), 2) for _ in range(3)]
    assert drafted == [[(1,)], [(2,)], [(3,)]]
