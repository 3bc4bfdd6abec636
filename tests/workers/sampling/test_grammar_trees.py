"""Draft trees that are fitted to a grammar."""

import random

import pytest
import torch

from outrider.workers.sampling.grammar_trees import HostTree, fit_tree
from tests.support.grammars import Grammars


@pytest.fixture(scope="module")
def grammars(tmp_path_factory):
    return Grammars(tmp_path_factory.mktemp("tokenizer"), [])


def paths_of(tree):
    """The tokens that lead to each node, but for the root and padding."""
    paths = {0: ()}
    for node, (token, parent) in enumerate(zip(*tree, strict=True)):
        if parent >= 0:
            paths[node] = (*paths[parent], token)
    return list(paths.values())[1:]


def fitted(grammars, regex, texts, size, max_depth=4):
    """Each of the drafted `texts` is a path. Returns those of the fitted tree."""
    tokens = [0, *(grammars.tokenizer.encode(text)[-1] for text in texts)]
    parents = [-1, *(["", *texts].index(text[:-1]) for text in texts)]
    num_spare = size - len(tokens)
    tree = HostTree(tokens + [0] * num_spare, parents + [-1] * num_spare)
    tree = fit_tree(tree, grammars.matcher(regex=regex), max_depth, ())
    assert len(tree.tokens) == len(tree.parents) == size
    return [grammars.tokenizer.decode(list(path)) for path in paths_of(tree)]


def test_an_illegal_token_goes_with_all_below_it(grammars):
    assert fitted(grammars, "[ab]+", ["x", "a", "xa", "ab", "ax"], 6) == ["a", "ab"]


def test_a_forced_run_is_drafted_as_deep_as_a_step_can_accept(grammars):
    assert fitted(grammars, "abcdef", ["x"], 8) == ["a", "ab", "abc", "abcd"]


def test_guesses_after_a_forced_token_are_kept(grammars):
    assert fitted(grammars, "a[0-9]+", ["x", "a", "a1", "a12"], 5) == ["a", "a1", "a12"]


def test_a_forced_run_displaces_only_less_likely_nodes(grammars):
    assert fitted(grammars, "a|bxy|c", ["a", "b", "c"], 4) == ["a", "b", "bx"]


def test_the_last_ancestor_bit_fits_an_int64():
    masks = torch.tensor(HostTree([0] * 64, [-1, *range(63)]).ancestors())
    assert masks.tolist() == [2 ** (n + 1) - 1 for n in range(63)] + [-1]


@pytest.mark.parametrize("seed", range(20))
def test_every_node_passes_its_mask_and_the_matcher_is_unchanged(grammars, seed):
    rng, ends = random.Random(seed), grammars.tokenizer.eos_token_ids
    alphabet = [*grammars.tokenizer.encode("abc12,"), *ends]
    tree = HostTree([0, alphabet[2]], [-1, 0])
    while len(tree.tokens) < 32:
        parent, token = rng.randrange(len(tree.tokens)), rng.choice(alphabet)
        if token not in tree.children()[parent]:
            tree.tokens.append(token)
            tree.parents.append(parent)
    matcher = grammars.matcher(regex="(a|bc1|c[12]+,)*")
    before = matcher.compute_bitmask()

    paths = paths_of(fit_tree(tree, matcher, 5, ends))
    assert matcher.compute_bitmask() == before
    assert len(set(paths)) == len(paths) > 0
    for path in paths:
        assert len(path) <= 5
        assert not ends & set(path)
        own = matcher.deep_copy()
        assert all(own.compute_logit_bias()[token] and own.consume_token(token) for token in path)
