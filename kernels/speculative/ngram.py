"""N-gram drafting (prompt lookup) on the GPU, so that it runs inside the step's CUDA graph.

One kernel finds earlier occurrences of the text's suffix. A second merges what followed each, as an
n-gram branch, into the draft's candidates. A request's text lies in its own pages, one token for
each KV slot, so the prefix cache keeps it too. The same kernels search a request's predicted
output, if it has one, and its matches compete for the same branches.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from outrider.kernels.attention.metadata import PageTable, load_slots
from outrider.kernels.dispatch import Op
from outrider.kernels.pdl import pdl_options, pdl_trigger_and_wait
from outrider.kernels.speculative.tree import Candidates

MAX_MATCH = 16
_BLOCK = 256
_NUM_SPLITS = 16
# A match is one integer, and the greatest wins: its length, above a flag for being in the
# prediction, above its order among equals. In the text that is its end's index, so the latest wins.
_PREDICTED, _LENGTH_SHIFT = tl.constexpr(1 << 24), tl.constexpr(25)


class Texts(NamedTuple):
    """The requests' tokens, paged like their KV. Index i holds token i + 1; the last, the root."""

    tokens: Tensor  # [num_slots] int32
    table: PageTable
    rows: Tensor  # [num_rows] int32
    lengths: Tensor  # [num_rows] int32


class Predictions(NamedTuple):
    """Each row's predicted output. Of equal matches, the first after the row's cursor wins."""

    tokens: Tensor  # [all rows, max_size] int32
    sizes: Tensor  # [all rows] int32: 0 if it has none
    cursors: Tensor  # [all rows] int32: the end of its last match of MAX_MATCH tokens


def _merge_ngram_torch(
    tokens: Tensor,  # [num_rows, num_candidates]; with the next two, the fields of `Candidates`
    parents: Tensor,
    scores: Tensor,
    texts: Texts,
    predictions: Predictions,  # its cursors move
    num_branches: int,
    depth: int,
    doubt: float,
) -> Candidates:
    """Adds a branch for each of the best matches. An existing node keeps its better score.

    After a match of m tokens, the next is taken to follow with probability m² / (m² + doubt).
    """
    padding = (len(tokens), num_branches * depth)
    fills = ((tokens, 0), (parents, -1), (scores, -torch.inf))
    merged = Candidates(*(torch.cat([x, x.new_full(padding, fill)], dim=1) for x, fill in fills))
    lengths = texts.lengths.tolist()
    for n, row in enumerate(texts.rows.tolist()):
        text = texts.tokens[texts.table.slots(row, torch.arange(lengths[n]))]
        own: Any = Candidates._make(column[n].numpy() for column in merged)  # quicker to index
        predicted = predictions.tokens[row, : predictions.sizes[row]]
        cursor = int(predictions.cursors[row])
        for branch, match in enumerate(_best_matches(text, predicted, cursor, num_branches)):
            matched, end, source = match >> _LENGTH_SHIFT.value, match % _PREDICTED.value, text
            if match & _PREDICTED.value:
                end, source = (cursor - end) % len(predicted), predicted
                if branch == 0 and matched == MAX_MATCH:
                    predictions.cursors[row] = end
            parent, score = -1, 0.0
            following = source[end + 1 : end + 1 + depth].tolist()
            for level in range(depth):
                token = following[level % len(following)]  # a match near the end repeats
                score -= math.log(1 + doubt / (matched + level) ** 2)
                same = (own.parents == parent) & (own.tokens == token) & (own.scores > -math.inf)
                node = same.argmax() if same.any() else tokens.shape[1] + branch * depth + level
                score = max(score, float(own.scores[node]))
                own.tokens[node], own.parents[node], own.scores[node] = token, parent, score
                parent = int(node)
    return merged


def _best_matches(text: Tensor, predicted: Tensor, cursor: int, count: int) -> list[int]:
    """The best occurrences of the text's suffix: earlier in the text, or in the prediction."""
    suffix = F.pad(text[-MAX_MATCH:], (MAX_MATCH, 0), value=-2)[-MAX_MATCH:]

    def search(source: Tensor, orders: Tensor) -> Tensor:
        windows = F.pad(source, (MAX_MATCH, 0), value=-1).unfold(0, MAX_MATCH, 1)[1:-1]
        lengths = (windows == suffix).flip(1).cumprod(1).sum(1)
        return lengths << _LENGTH_SHIFT.value | orders[:-1]

    matches = search(text, torch.arange(len(text)))
    if size := len(predicted):
        orders = _PREDICTED.value | (cursor - torch.arange(size)) % size
        matches = torch.cat([matches, search(predicted, orders)])
    best = matches.topk(min(count, len(matches))).values.tolist()
    return [match for match in best if match >> _LENGTH_SHIFT.value]


@triton.jit
def _load_text(
    text_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    indices: tl.tensor,
    mask: tl.tensor,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    return tl.load(text_ptr + load_slots(pages_ptr, indices, mask, PAGE_SIZE), mask, other=-1)


@triton.jit
def _keep_best(
    best: tl.tensor,  # [BLOCK_COUNT] matches, of which the first COUNT are used
    agrees: tl.tensor,  # [BLOCK, MAX_MATCH]: with the suffix, backwards from each end
    orders: tl.tensor,  # [BLOCK]
    MAX_MATCH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
) -> tl.tensor:
    back, places = tl.arange(0, MAX_MATCH), tl.arange(0, BLOCK_COUNT)
    lengths = tl.min(tl.where(agrees, MAX_MATCH, back[None, :]), 1)
    found, earlier = tl.where(lengths > 0, lengths << _LENGTH_SHIFT | orders, 0), best
    for place in range(COUNT):
        match = tl.maximum(tl.max(found), tl.max(earlier))
        best = tl.where(places == place, match, best)
        found = tl.where(found == match, 0, found)
        earlier = tl.where(earlier == match, 0, earlier)
    return best


@triton.jit(do_not_specialize=["rows_ptr", "lengths_ptr"])
def _match_kernel(
    text_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    predicted_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    cursors_ptr: tl.tensor,
    matches_ptr: tl.tensor,
    max_pages: int,
    max_size: int,
    PAGE_SIZE: tl.constexpr,
    MAX_MATCH: tl.constexpr,
    COUNT: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_COUNT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    row, split, num_splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    table_row = tl.load(rows_ptr + row)
    pages_ptr += table_row * max_pages
    predicted_ptr += table_row * max_size
    size, cursor = tl.load(sizes_ptr + table_row), tl.load(cursors_ptr + table_row)
    last = tl.load(lengths_ptr + row) - 1
    back, places = tl.arange(0, MAX_MATCH), tl.arange(0, BLOCK_COUNT)
    suffix = _load_text(text_ptr, pages_ptr, last - back, back <= last, PAGE_SIZE)

    best = tl.zeros([BLOCK_COUNT], tl.int32)
    for start in range(split * BLOCK, last, num_splits * BLOCK):
        ends = start + tl.arange(0, BLOCK)
        indices = ends[:, None] - back[None, :]
        inside = (indices >= 0) & (ends[:, None] < last)
        agrees = inside & (_load_text(text_ptr, pages_ptr, indices, inside, PAGE_SIZE) == suffix)
        best = _keep_best(best, agrees, ends, MAX_MATCH, COUNT, BLOCK_COUNT)
    for start in range(split * BLOCK, size - 1, num_splits * BLOCK):
        ends = start + tl.arange(0, BLOCK)
        indices = ends[:, None] - back[None, :]
        inside = (indices >= 0) & (ends[:, None] < size - 1)
        agrees = inside & (tl.load(predicted_ptr + indices, inside, other=-1) == suffix)
        orders = _PREDICTED | (cursor - ends + size) % size
        best = _keep_best(best, agrees, orders, MAX_MATCH, COUNT, BLOCK_COUNT)
    tl.store(matches_ptr + (row * num_splits + split) * BLOCK_COUNT + places, best)


@triton.jit(do_not_specialize=["rows_ptr", "lengths_ptr"])
def _merge_ngram_kernel(
    old_tokens_ptr: tl.tensor,
    old_parents_ptr: tl.tensor,
    old_scores_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    parents_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    text_ptr: tl.tensor,
    pages_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    predicted_ptr: tl.tensor,
    sizes_ptr: tl.tensor,
    cursors_ptr: tl.tensor,
    matches_ptr: tl.tensor,
    max_pages: int,
    max_size: int,
    doubt: float,
    PAGE_SIZE: tl.constexpr,
    MAX_MATCH: tl.constexpr,
    NUM_MATCHES: tl.constexpr,
    NUM_OLD: tl.constexpr,
    NUM_BRANCHES: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_NODES: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    pdl_trigger_and_wait(USE_PDL)
    row = tl.program_id(0)
    table_row = tl.load(rows_ptr + row)
    pages_ptr += table_row * max_pages
    predicted_ptr += table_row * max_size
    size, cursor = tl.load(sizes_ptr + table_row), tl.load(cursors_ptr + table_row)
    last = tl.load(lengths_ptr + row) - 1
    matches = tl.load(matches_ptr + row * NUM_MATCHES + tl.arange(0, NUM_MATCHES))
    nodes, levels = tl.arange(0, BLOCK_NODES), tl.arange(0, BLOCK_DEPTH)
    tokens = tl.load(old_tokens_ptr + row * NUM_OLD + nodes, nodes < NUM_OLD, other=0)
    parents = tl.load(old_parents_ptr + row * NUM_OLD + nodes, nodes < NUM_OLD, other=-1)
    scores = tl.load(old_scores_ptr + row * NUM_OLD + nodes, nodes < NUM_OLD, other=-float("inf"))

    for branch in range(NUM_BRANCHES):
        match = tl.max(matches)
        matches = tl.where(matches == match, 0, matches)
        if match > 0:
            matched, end = match >> _LENGTH_SHIFT, match % _PREDICTED
            if match & _PREDICTED > 0:
                end = (cursor - end + size) % size
                following = tl.load(predicted_ptr + end + 1 + levels % (size - 1 - end))
                tl.store(cursors_ptr + table_row, end, (branch == 0) & (matched == MAX_MATCH))
            else:
                indices = end + 1 + levels % (last - end)
                following = _load_text(text_ptr, pages_ptr, indices, levels < DEPTH, PAGE_SIZE)
            parent, score = tl.full([], -1, tl.int32), tl.zeros([], tl.float32)
            for level in range(DEPTH):
                token = tl.max(tl.where(levels == level, following, 0))
                score -= tl.log(1 + doubt / ((matched + level) * (matched + level)))
                same = (parents == parent) & (tokens == token) & (scores > -float("inf"))
                node = tl.min(tl.where(same, nodes, NUM_OLD + branch * DEPTH + level))
                score = tl.maximum(score, tl.max(tl.where(same, scores, -float("inf"))))
                tokens = tl.where(nodes == node, token, tokens)
                parents = tl.where(nodes == node, parent, parents)
                scores = tl.where(nodes == node, score, scores)
                parent = node

    NUM_MERGED: tl.constexpr = NUM_OLD + NUM_BRANCHES * DEPTH
    tl.store(tokens_ptr + row * NUM_MERGED + nodes, tokens, nodes < NUM_MERGED)
    tl.store(parents_ptr + row * NUM_MERGED + nodes, parents, nodes < NUM_MERGED)
    tl.store(scores_ptr + row * NUM_MERGED + nodes, scores, nodes < NUM_MERGED)


def _merge_ngram_triton(
    tokens: Tensor,
    parents: Tensor,
    scores: Tensor,
    texts: Texts,
    predictions: Predictions,
    num_branches: int,
    depth: int,
    doubt: float,
) -> Candidates:
    (num_rows, num_old), table = tokens.shape, texts.table
    block_count, num_merged = triton.next_power_of_2(num_branches), num_old + num_branches * depth
    matches = tokens.new_empty(num_rows, _NUM_SPLITS * block_count)
    widths = (table.pages.shape[1], predictions.tokens.shape[1])
    search = (texts.tokens, table.pages, texts.rows, texts.lengths, *predictions, matches, *widths)
    _match_kernel[(num_rows, _NUM_SPLITS)](
        *search,
        table.page_size,
        MAX_MATCH,
        num_branches,
        _BLOCK,
        block_count,
        num_warps=8,
        **pdl_options(tokens),
    )
    merged = Candidates(*(x.new_empty(num_rows, num_merged) for x in (tokens, parents, scores)))
    _merge_ngram_kernel[(num_rows,)](
        tokens,
        parents,
        scores,
        *merged,
        *search,
        float(doubt),
        table.page_size,
        MAX_MATCH,
        matches.shape[1],
        num_old,
        num_branches,
        depth,
        triton.next_power_of_2(num_merged),
        triton.next_power_of_2(depth),
        num_warps=1,
        **pdl_options(tokens),
    )
    return merged


merge_ngram = Op(_merge_ngram_triton, _merge_ngram_torch)
