"""The messages between an engine core and its ranks. They hold no tensors."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

from msgspec import Struct, field
from msgspec.structs import replace

from outrider.configs.cache_kind import CacheKind
from outrider.configs.speculative.tree_shape import TreeShape

SCRATCH_PAGE = 0  # padding writes here; no request ever holds it
MAX_PREDICTION = 2**15  # tokens of a predicted output that the ranks keep, for each row
MAX_SMALL_TOP_K = 64
TIMED_LENGTH = 256  # the context at which step costs are measured
PREDICTION_LEAD = 16  # the prompt's last tokens go before it, so that its first tokens match well


class Filters(IntEnum):
    """Which of top-k, top-p and min-p a step must be ready for. Each covers those before it."""

    NONE = 0
    SMALL_TOP_K = 1  # any of them, if the request also has a top-k of `MAX_SMALL_TOP_K` or less
    ANY = 2


class SamplerParams(Struct, frozen=True, array_like=True):
    """The sampling parameters that are applied inside the CUDA graph."""

    seed: int  # a signed 64-bit value
    temperature: float = 0.0
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    min_p: float = 0.0

    @property
    def filters(self) -> Filters:
        if not (self.temperature and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)):
            return Filters.NONE
        return Filters.SMALL_TOP_K if 0 < self.top_k <= MAX_SMALL_TOP_K else Filters.ANY


class LogitsParams(Struct, frozen=True, array_like=True):
    """What a request does to the logits before it samples: penalties, biases and masks."""

    penalties: tuple[float, float, float] = (1.0, 0.0, 0.0)  # repetition, frequency, presence
    # Packed, since a whole vocabulary may be biased, and each choice is sent on its own.
    biased_tokens: bytes = b""  # int32
    biases: bytes = b""  # float32
    min_length: int = 0  # with the prompt
    end_tokens: frozenset[int] = frozenset()  # masked until that length, and the grammar's end
    grammar: str | None = None  # in llguidance's form; ranks get it in `StepPlan.new_grammars`


class LogprobParams(Struct, frozen=True, array_like=True):
    """Asks for a `TokenLogprobs` at each position from `start` on."""

    start: int
    num_top: int = 0
    token_ids: tuple[int, ...] = ()
    with_hidden: bool = False
    with_aux_hidden: bool = False
    with_routed_experts: bool = False


class TokenLogprobs(Struct, frozen=True, array_like=True, gc=False):
    """The model's output at one position. The logprobs are for the token after it.

    The arrays are packed, because a request may have millions of values.
    """

    logprob: float  # of the token that is there
    rank: int  # of that token: 1 if it is the likeliest
    top_tokens: bytes  # int32: the likeliest token ids
    top_logprobs: bytes  # float32
    asked_logprobs: bytes  # float32: of `LogprobParams.token_ids`
    hidden: bytes  # float32: the final hidden state, if it was asked for
    aux_hidden: bytes = b""  # in the model's dtype: the aux hidden states, likewise
    routed_experts: bytes = b""  # int32: [num_layers, top_k], likewise

    @property
    def top(self) -> Iterable[tuple[int, float]]:
        return zip(array("i", self.top_tokens), array("f", self.top_logprobs), strict=True)

    def with_top(self, count: int) -> "TokenLogprobs":
        """The same, with at most `count` top tokens."""
        if len(self.top_tokens) <= (size := 4 * count):
            return self
        tokens, logprobs = self.top_tokens[:size], self.top_logprobs[:size]
        return replace(self, top_tokens=tokens, top_logprobs=logprobs)


class NewRequest(Struct, frozen=True, array_like=True):
    """A request takes a row of the request table, until it finishes or is preempted."""

    row: int
    sampling: SamplerParams
    logits_params: LogitsParams | None = None
    prompt: Sequence[int] = ()  # sent only for a repetition penalty
    output: Sequence[int] = ()  # from before a preemption, for penalties and grammars
    logprob_params: LogprobParams | None = None
    id: str = ""  # by which the ranks find its grammar
    prediction: Sequence[int] = ()  # with its lead
    feature_pages: dict[int, int] | None = None  # of the feature store, by page table column


class NewPages(Struct, frozen=True, array_like=True):
    """More pages for a row's page table, from index `start` on."""

    row: int
    start: int
    pages: list[int]
    copy_of: int | None = None  # a cached state that the first page starts as


class HostCopies(Struct, frozen=True, array_like=True):
    """Pages that go to host memory and come back from it, before a step."""

    offloads: dict[int, int]  # the page for each host page
    loads: dict[int, int]  # the host page for each page


class Chunk(Struct, frozen=True, array_like=True):
    """A prefill chunk."""

    row: int
    start: int
    tokens: list[int]
    next_token: int | None  # for the drafter; None after the last chunk, where it is sampled
    is_forced: bool = False  # it is the last chunk, but `next_token` is output and none is sampled

    @property
    def is_last(self) -> bool:
        return self.next_token is None or self.is_forced


class DraftCatchUp(Struct, frozen=True, array_like=True):
    """Tokens that a drafter missed. The device has them all but the first."""

    row: int
    start: int
    length: int
    first_token: int


@dataclass(frozen=True)
class StepSize:
    """Everything that a step's tensor shapes depend on, and so which CUDA graph can run it."""

    shape: TreeShape
    num_trees: int
    num_chunks: int = 0
    num_chunk_tokens: int = 0
    longest_chunk: int = 0
    filters: Filters = Filters.ANY

    @classmethod
    def of(
        cls,
        shape: TreeShape,
        num_trees: int,
        chunks: Iterable[Chunk],
        filters: Filters = Filters.ANY,
    ) -> "StepSize":
        lengths = [len(chunk.tokens) for chunk in chunks]
        return cls(shape, num_trees, len(lengths), sum(lengths), max(lengths, default=0), filters)

    @classmethod
    def covering(cls, sizes: Sequence["StepSize"]) -> "StepSize":
        """A size to which all of `sizes` can be padded."""
        if len(sizes) == 1:
            return sizes[0]
        num_chunks = max(size.num_chunks for size in sizes)
        num_chunks += num_chunks > 0  # so that each has one to take up its spare tokens
        num_tokens = max(size.num_chunk_tokens for size in sizes) + num_chunks
        num_trees, filters = max(s.num_trees for s in sizes), max(s.filters for s in sizes)
        return cls(sizes[0].shape, num_trees, num_chunks, num_tokens, num_tokens, filters)

    @property
    def num_rows(self) -> int:
        return self.num_trees + self.num_chunks

    @property
    def num_nodes(self) -> int:
        return self.num_trees * self.shape.size

    @property
    def num_tokens(self) -> int:
        return self.num_nodes + self.num_chunk_tokens

    @property
    def num_entries(self) -> int:
        """The tokens that the drafter reads: each accepted path at its longest, and the chunks."""
        return self.num_trees * self.shape.max_accept_length + self.num_chunk_tokens

    def holds(self, other: "StepSize") -> bool:
        """Whether `other` can be padded to this size. Each padding chunk takes a token or more."""
        num_spare_chunks = self.num_chunks - other.num_chunks
        num_spare_tokens = self.num_chunk_tokens - other.num_chunk_tokens
        return (
            other.num_trees <= self.num_trees
            and other.longest_chunk <= self.longest_chunk
            and other.filters <= self.filters
            and other.shape == self.shape
            and (
                0 < num_spare_chunks <= num_spare_tokens
                or num_spare_chunks == num_spare_tokens == 0
            )
        )


class StepPlan(Struct, frozen=True, array_like=True):
    """One step for one attention group. Lengths and trees are not here: they stay on the device."""

    step: int
    shape: TreeShape  # of the trees that it drafts; those that it verifies are cut or padded to it
    new_requests: list[NewRequest]
    new_pages: dict[CacheKind, list[NewPages]]
    tree_rows: list[int]  # the decoding requests
    chunks: list[Chunk]
    filters: Filters = Filters.ANY
    sizes: tuple[StepSize, ...] = ()  # of every attention group's plan, if there are several
    catch_ups: tuple[DraftCatchUp, ...] = ()  # run before the step
    needs_host_sampling: bool = False  # a request of any group has logits or logprob params
    undrafted_rows: tuple[int, ...] = ()  # their trees are cut to the root
    new_grammars: dict[str, str] = field(default_factory=dict)  # to compile, by request id
    finished_grammars: Sequence[str] = ()  # request ids, whose grammars are dropped first
    host_copies: dict[CacheKind, HostCopies] = field(default_factory=dict)
    excerpts: dict[int, list[int]] = field(default_factory=dict)  # of the suffix cache, by row

    @property
    def size(self) -> StepSize:
        return StepSize.of(self.shape, len(self.tree_rows), self.chunks, self.filters)


class StepResult(Struct, frozen=True, array_like=True):
    step: int
    accepted_tokens: list[list[int]]  # from each of the plan's trees, with the target's own last
    chunk_tokens: list[int]  # the token after each of its chunks
    # By row. A tree's are padded to the longest accept length.
    logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)
    failures: dict[int, str] = field(default_factory=dict)  # by row
    compiled_grammars: tuple[str, ...] = ()  # request ids
    tree_sizes: list[int] = field(default_factory=list)  # under a node budget


@dataclass(frozen=True)
class TrainingSample:
    """A prompt, followed by the target's answer to it."""

    tokens: list[int]
    prompt_length: int

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length


@dataclass(frozen=True)
class RecordedText(TrainingSample):
    """A sample whose hidden states are in the feature store."""

    slots: list[int]  # of each token but the last
    group: int  # the attention group that served it, whose ranks alone have them


class RankSpec(Struct, frozen=True):
    """A rank's place on its node."""

    rank: int
    device: str  # "cpu", or "cuda:" and an index
    local_world_size: int  # ranks that share the node's cores and memory, with this one
    environment: dict[str, str]
    num_threads: int | None = None  # by default, its share of the cores


class Capacity(Struct, frozen=True):
    """The KV cache that the ranks found room for."""

    num_pages: dict[CacheKind, int]  # of each cache group, without the scratch page
    max_length: int  # of a request: the context length, or less if the cache is small
    num_host_pages: dict[CacheKind, int] = field(default_factory=dict)  # for evicted prefixes
    num_feature_pages: int = 0  # of online training's feature store


class StepCost(Struct, frozen=True, array_like=True):
    """How long a decode step takes for `num_rows` requests, and how much longer contexts add."""

    shape: TreeShape
    num_rows: int
    seconds: float  # at a context of `TIMED_LENGTH`
    # For each further token of context. Attention is bound by one or the other.
    arithmetic_seconds: float = 0
    read_seconds: float = 0  # a token that requests share is read once
    sampling_seconds: float = 0  # for each request that is not greedy


class Probe(Struct, frozen=True):
    """What `outrider doctor` found on one rank."""

    device: str
    free_bytes: int
    total_bytes: int
    download_dir: str
    free_disk_bytes: int
    transports: list[str]
    all_reduce_seconds: dict[int, float]  # by bytes
