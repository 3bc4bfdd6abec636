"""What the router and the ranks say to each other. No tensors, so the router can import it."""

from msgspec import Struct

from ..configs.shape import TreeShape

SCRATCH_PAGE = 0  # padding writes here; no request ever holds it


class Sampling(Struct, frozen=True, array_like=True):
    seed: int  # a signed 64-bit value
    temperature: float = 0.0
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0


class Join(Struct, frozen=True, array_like=True):
    """A request takes over a row, and keeps it until it finishes or is preempted."""

    row: int
    sampling: Sampling


class Grant(Struct, frozen=True, array_like=True):
    """More pages for a row's page table, from entry `start` on."""

    row: int
    start: int
    pages: list[int]


class Chunk(Struct, frozen=True, array_like=True):
    """A piece of a prompt."""

    row: int
    start: int
    tokens: list[int]
    next_token: int | None  # for the drafter; None after the last piece, where it is sampled


class StepPlan(Struct, frozen=True, array_like=True):
    """One whole speculative step. Lengths and trees are not here: they stay on the device."""

    step: int
    shape: TreeShape  # of the trees that it verifies, cut down or padded, and of those it drafts
    joins: list[Join]
    grants: list[Grant]
    tree_rows: list[int]
    chunks: list[Chunk]


class StepResult(Struct, frozen=True, array_like=True):
    step: int
    runs: list[list[int]]  # the tokens that each of the plan's trees produced
    chunk_tokens: list[int]  # the token after each of its chunks


class Capacity(Struct, frozen=True):
    """What a rank found room for."""

    num_pages: int  # without the scratch page
    max_length: int  # of a request: the context length, or less if the pool is small


class StepCost(Struct, frozen=True, array_like=True):
    """How long a decoding step takes for `num_rows` requests."""

    shape: TreeShape
    num_rows: int
    seconds: float
