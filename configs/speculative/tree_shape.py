"""Tree shapes: the depth, top-k and size of the draft tree that a step verifies."""

from dataclasses import dataclass

from outrider.configs.errors import ConfigError

MAX_TREE_SLOTS = 64  # a tree node's ancestor mask is one int64
MAX_TOPK = 16
MAX_IN_FLIGHT = 2  # steps that are scheduled before the first one's result is back


@dataclass(frozen=True)
class TreeShape:
    """Drafting expands the `topk` best nodes at each of `depth` levels, and keeps `size` nodes."""

    depth: int
    topk: int
    size: int  # includes the root
    ngram_depth: int = 0  # the longest n-gram branch, which competes for the same `size` nodes
    block_size: int = 0  # of a block drafter, whose levels take no KV slots
    max_size: int = 0  # under a node budget, the most that one tree gets. `size` is then the mean

    @classmethod
    def fit(cls, depth: int, topk: int, size: int, block_size: int = 0) -> "TreeShape":
        """Builds the shape from the three flags, dropping levels and nodes it could never fill."""
        if topk == 1:
            size = depth + 1  # as in SGLang, a chain's size follows from its depth
        depth = min(depth, size - 1)
        if depth == 0:
            return NO_SPECULATION
        if topk > MAX_TOPK:
            raise ConfigError(f"--speculative-eagle-topk is {topk}; the most is {MAX_TOPK}")
        shape = cls(depth, topk, min(size, cls(depth, topk, size).num_candidates), 0, block_size)
        if shape.size > MAX_TREE_SLOTS:
            raise ConfigError(
                f"the tree would have {shape.size} nodes, and the most is {MAX_TREE_SLOTS}: "
                "lower --speculative-num-draft-tokens or --speculative-num-steps"
            )
        if shape.num_draft_slots > MAX_TREE_SLOTS:
            raise ConfigError(
                "--speculative-eagle-topk x (--speculative-num-steps - 1) is "
                f"{shape.num_draft_slots}; the most is {MAX_TREE_SLOTS}"
            )
        return shape

    @property
    def width(self) -> int:
        """The nodes that are drafted and stored for each request."""
        return self.max_size or self.size

    @property
    def max_accept_length(self) -> int:
        """The most tokens that one step commits."""
        return max(self.depth, self.ngram_depth) + 1

    @property
    def num_candidates(self) -> int:
        """The nodes that drafting scores, including the root."""
        return 1 + self.topk + (self.depth - 1) * self.topk**2

    @property
    def num_draft_slots(self) -> int:
        """KV slots that drafting writes past the root's."""
        return self.block_size - 1 if self.block_size else self.topk * max(self.depth - 1, 0)

    @property
    def lookahead(self) -> int:
        """KV slots that one step may write past the length it starts from."""
        return max(self.width, self.max_accept_length + (self.depth > 0) + self.num_draft_slots)

    def __str__(self) -> str:
        most = f" of {self.max_size}" if self.max_size else ""
        return f"({self.depth},{self.topk},{self.size}{most})"


NO_SPECULATION = TreeShape(depth=0, topk=0, size=1)
# Self-tuning chooses from these. Few are enough: the optimum is broad, and each costs CUDA graphs.
TUNING_SHAPES = (
    NO_SPECULATION,
    TreeShape(1, 1, 2),
    TreeShape(3, 1, 4),
    TreeShape(4, 4, 8),
    TreeShape(5, 4, 16),
    TreeShape(6, 8, 32),
    TreeShape(7, 8, 64),
)
# The same for NGRAM, where top-k is the number of matches followed and depth costs nothing.
NGRAM_SHAPES = (
    *TUNING_SHAPES[:3],
    TreeShape(7, 3, 8),
    TreeShape(15, 4, 16),
    TreeShape(22, 3, 32),
)
# And for a block drafter, where depth costs little. Each is cut to the depth of its block.
BLOCK_SHAPES = (
    *TUNING_SHAPES[:3],
    TreeShape(7, 3, 8),
    TreeShape(15, 4, 16),
    TreeShape(15, 6, 32),
    TreeShape(15, 8, 64),
)
# With a node budget, self-tuning has these too. They are shallow, since every request pays for a
# draft pass and few use its nodes. The n-gram branch fills the rest of the width.
BUDGET_SHAPES = (
    TreeShape(2, 1, 2, max_size=4),
    TreeShape(3, 1, 3, max_size=8),
    TreeShape(5, 2, 6, max_size=16),
)
# The same for NGRAM and block drafters, where depth costs little.
DEEP_BUDGET_SHAPES = (TreeShape(7, 1, 2, max_size=8), TreeShape(15, 2, 4, max_size=16))


@dataclass(frozen=True)
class TreeShapeSet:
    """The tree shapes that an engine may use, each with its largest batch size."""

    max_rows: dict[TreeShape, int]

    @property
    def is_fixed(self) -> bool:
        return len(self.max_rows) == 1

    @property
    def largest(self) -> TreeShape:
        return max(self.max_rows, key=lambda shape: shape.size)

    @property
    def width(self) -> int:
        return max(shape.width for shape in self.max_rows)

    @property
    def lookahead(self) -> int:
        return max(shape.lookahead for shape in self.max_rows)

    @property
    def inflight_lookahead(self) -> int:
        """KV slots that the steps in flight may write past the committed tokens."""
        max_accept_length = max(shape.max_accept_length for shape in self.max_rows)
        return (MAX_IN_FLIGHT - 1) * max_accept_length + self.lookahead

    def __str__(self) -> str:
        return str(self.largest) if self.is_fixed else f"a self-tuning shape, up to {self.largest}"
