"""Fits a draft tree to a grammar: illegal tokens go, and the tokens that it forces come in.

The drafter knows no grammar, and guesses badly just where the grammar leaves no choice.
"""

from collections import defaultdict
from collections.abc import Container, Iterator
from typing import NamedTuple

from llguidance import LLMatcher

Path = tuple[int, ...]  # the tokens from the root to a node, without the root's


class HostTree(NamedTuple):
    """One row of `Tree`, on the host."""

    tokens: list[int]
    parents: list[int]

    def children(self) -> defaultdict[int, dict[int, int]]:
        """Each node's children, by their token."""
        children: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for node, parent in enumerate(self.parents):
            if parent >= 0:
                children[parent][self.tokens[node]] = node
        return children

    def ancestors(self) -> list[int]:
        masks: list[int] = []
        for node, parent in enumerate(self.parents):
            own = 1 << node if node < 63 else -(1 << 63)  # an int64's last bit is its sign
            masks.append(own | (masks[parent] if parent >= 0 else 0))
        return masks


def fit_tree(
    tree: HostTree, matcher: LLMatcher, max_depth: int, end_tokens: Container[int]
) -> HostTree:
    """A tree of the same size. `matcher` has consumed the root, and is left as it was."""
    children, size = tree.children(), len(tree.tokens)

    def legal_paths(node: int, path: Path, rank: int) -> Iterator[tuple[int, Path]]:
        """`node` is -1 off the drafted tree. `rank` orders by score, as the nodes' numbers do."""
        yield rank, path
        if len(path) == max_depth:
            return
        # A forced token is as likely to be accepted as its parent.
        options = dict.fromkeys(matcher.compute_ff_tokens()[:1], rank) or children[node]
        for token, child_rank in options.items():
            if token not in end_tokens and matcher.try_consume_tokens([token]):
                yield from legal_paths(children[node].get(token, -1), (*path, token), child_rank)
                matcher.rollback(1)

    paths = [path for _, path in sorted(legal_paths(0, (), 0))[:size]]
    nodes = {path: node for node, path in enumerate(paths)}
    root, num_spare = tree.tokens[0], size - len(paths)
    return HostTree(
        [root, *(path[-1] for path in paths[1:]), *[root] * num_spare],
        [-1, *(nodes[path[:-1]] for path in paths[1:]), *[-1] * num_spare],
    )
