"""Every decision of the router: admission, chunking, prefix reuse, preemption and stopping.

Two plans are in flight, so a plan is made before the last one's result is known. The scheduler
keeps only an upper bound on each request's length and reserves pages for that. Rejected KV entries
are overwritten by later steps, so nothing is ever rolled back. Ranks run plans in order, so pages
and rows can be handed on while a step that still uses them is in flight.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

from ..configs.engine import EngineConfig
from ..workers.messages import Chunk, Grant, Join, StepPlan, StepResult
from .pages import PageAllocator, extend_keys
from .requests import FinishReason, Output, Request
from .tuner import Tuner

MAX_IN_FLIGHT = 2
# Attending to this many keys takes about as long as the rest of a prompt token's work.
_KEYS_PER_TOKEN = 8192


@dataclass(frozen=True)
class Limits:
    num_pages: int
    page_size: int
    max_rows: int
    max_chunk_tokens: int
    reuse_prefixes: bool
    max_reach: int  # of any shape: it may change between the chunks of a prompt

    @classmethod
    def of(cls, config: EngineConfig, num_pages: int) -> "Limits":
        return cls(
            num_pages,
            config.settings.page_size,
            config.max_running_requests,
            config.chunked_prefill_size,
            reuse_prefixes=not config.settings.disable_radix_cache,
            max_reach=config.menu.reach,
        )


@dataclass(slots=True, eq=False)
class Sequence:
    """A request's committed progress, which survives preemption."""

    request: Request
    tokens: list[int]
    page_keys: list[bytes] = field(default_factory=list)
    num_cached_tokens: int | None = None  # at its first admission
    num_verify_steps: int = 0

    def commit(self, run: list[int]) -> Output:
        """The only place where tokens become output. They go one at a time, as if not drafted."""
        start, request = len(self.tokens), self.request
        finish_reason: FinishReason | None = None
        for token in run:
            self.tokens.append(token)
            if token in request.stop_token_ids:
                finish_reason = "stop"
                break
            if len(self.tokens) >= request.max_length:
                finish_reason = "length"
                break
        num_cached = self.num_cached_tokens or 0
        return Output(
            request.id, self.tokens[start:], finish_reason, num_cached, self.num_verify_steps
        )


@dataclass(slots=True, eq=False)
class Admission:
    """One stay of a sequence on the ranks. Results for a stay that has ended are dropped."""

    sequence: Sequence
    row: int
    pages: list[int]
    num_published: int  # pages offered to the prefix cache
    prefill_end: int
    length_bound: int  # KV entries once the plans in flight have run, at most
    num_runs_in_flight: int = 0
    has_ended: bool = False

    @property
    def is_decoding(self) -> bool:
        return self.length_bound >= self.prefill_end

    @property
    def is_sure_to_finish(self) -> bool:
        sequence = self.sequence
        return len(sequence.tokens) + self.num_runs_in_flight >= sequence.request.max_length


@dataclass(frozen=True, slots=True)
class Flight:
    """A plan, and whom each of its trees and chunks is for."""

    plan: StepPlan
    trees: list[Admission]
    chunks: list[Admission]


class Scheduler:
    def __init__(self, limits: Limits, tuner: Tuner) -> None:
        self.limits = limits
        self.tuner = tuner
        self.allocator = PageAllocator(limits.num_pages)
        self.waiting: OrderedDict[str, Sequence] = OrderedDict()
        self.running: dict[str, Admission] = {}  # oldest first
        self.in_flight: deque[Flight] = deque()
        self.num_steps = 0
        self.num_preemptions = 0
        self.num_output_tokens = 0
        self.num_verify_steps = 0  # summed over requests
        self._free_rows = list(reversed(range(limits.max_rows)))

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running or self.in_flight)

    def add(self, request: Request) -> None:
        """The request must fit the pool alone: `Capacity.max_length` sees to that."""
        self.waiting[request.id] = Sequence(request, list(request.prompt))

    def abort(self, request_id: str) -> None:
        """Does nothing if the request has finished."""
        if request_id in self.running:
            self._evict(self.running[request_id])
        else:
            self.waiting.pop(request_id, None)

    def schedule(self) -> StepPlan | None:
        """The next plan, or None if there is no work or enough is in flight."""
        if len(self.in_flight) >= MAX_IN_FLIGHT:
            return None
        if not (self.running or self.waiting):
            return None
        shape = self.tuner.choose(max(len(self.running), 1))
        flight = Flight(StepPlan(self.num_steps, shape, [], [], [], []), [], [])
        num_preemptions = self.num_preemptions
        self._plan_trees(flight)
        self._plan_chunks(flight, may_admit=self.num_preemptions == num_preemptions)
        if not (flight.trees or flight.chunks):
            return None
        self.in_flight.append(flight)
        self.num_steps += 1
        return flight.plan

    def commit(self, result: StepResult) -> list[Output]:
        flight = self.in_flight.popleft()
        assert result.step == flight.plan.step
        shape, outputs = flight.plan.shape, []
        self.tuner.observe(shape, len(result.runs), sum(map(len, result.runs)))
        for admission, run in zip(flight.trees, result.runs, strict=True):
            if not admission.has_ended:
                admission.length_bound -= shape.max_run - len(run)
                admission.sequence.num_verify_steps += 1
                self.num_verify_steps += 1
                outputs.append(self._commit_run(admission, run))
        for admission, chunk, token in zip(
            flight.chunks, flight.plan.chunks, result.chunk_tokens, strict=True
        ):
            if admission.has_ended:
                continue
            if chunk.next_token is None:
                outputs.append(self._commit_run(admission, [token]))
            else:
                self._publish(admission, chunk.start + len(chunk.tokens))
        return outputs

    def _plan_trees(self, flight: Flight) -> None:
        reach, max_run = flight.plan.shape.reach, flight.plan.shape.max_run
        for admission in list(self.running.values()):
            if admission.has_ended or not admission.is_decoding or admission.is_sure_to_finish:
                continue
            num_missing = self._pages_for(admission.length_bound + reach) - len(admission.pages)
            if num_missing > 0:
                if not self._make_room(num_missing, admission):
                    return
                pages = self.allocator.allocate(num_missing)
                flight.plan.grants.append(Grant(admission.row, len(admission.pages), pages))
                admission.pages += pages
            admission.length_bound += max_run
            admission.num_runs_in_flight += 1
            flight.trees.append(admission)
            flight.plan.tree_rows.append(admission.row)

    def _make_room(self, num_pages: int, admission: Admission) -> bool:
        """Preempts the youngest until the pages are there. False if that took `admission` too."""
        while self.allocator.num_available < num_pages and not admission.has_ended:
            request_id, youngest = next(reversed(self.running.items()))
            self._evict(youngest)
            self.waiting[request_id] = youngest.sequence
            self.waiting.move_to_end(request_id, last=False)
            self.num_preemptions += 1
        return not admission.has_ended

    def _plan_chunks(self, flight: Flight, may_admit: bool) -> None:
        budget = self.limits.max_chunk_tokens
        # Prompts go in order, so only the youngest can be part-way through.
        admission = next(reversed(self.running.values()), None)
        while budget > 0:
            if admission is None or admission.is_decoding:
                admission = self._admit(flight.plan) if may_admit else None
                if admission is None:
                    return
            start, tokens = admission.length_bound, admission.sequence.tokens
            # Streams wait for the chunk, so deep in a long prompt it is shorter.
            price = 1 + start // _KEYS_PER_TOKEN if flight.trees else 1
            end = min(start + max(budget // price, 1), admission.prefill_end)
            admission.length_bound = end
            admission.num_runs_in_flight += admission.is_decoding
            next_token = None if admission.is_decoding else tokens[end]
            flight.chunks.append(admission)
            flight.plan.chunks.append(Chunk(admission.row, start, tokens[start:end], next_token))
            budget = budget - (end - start) * price if admission.is_decoding else 0

    def _admit(self, plan: StepPlan) -> Admission | None:
        if not (self.waiting and self._free_rows):
            return None
        sequence, page_size = next(iter(self.waiting.values())), self.limits.page_size
        if self.limits.reuse_prefixes:
            extend_keys(sequence.page_keys, sequence.tokens, page_size)
        shared = self.allocator.match(sequence.page_keys)
        num_new = self._pages_for(len(sequence.tokens) + self.limits.max_reach) - len(shared)
        # Without some room for the others to grow, the newcomer would be preempted at once.
        headroom = len(self.running) * self._pages_for(plan.shape.reach)
        if self.allocator.cost(shared) + num_new + headroom > self.allocator.num_available:
            return None

        self.allocator.share(shared)
        admission = Admission(
            self.waiting.pop(sequence.request.id),
            row=self._free_rows.pop(),
            pages=shared + self.allocator.allocate(num_new),
            num_published=len(shared),
            prefill_end=len(sequence.tokens),
            length_bound=len(shared) * page_size,
        )
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = admission.length_bound
        self.running[sequence.request.id] = admission
        plan.joins.append(Join(admission.row, sequence.request.sampling))
        plan.grants.append(Grant(admission.row, 0, list(admission.pages)))
        return admission

    def _commit_run(self, admission: Admission, run: list[int]) -> Output:
        admission.num_runs_in_flight -= 1
        output = admission.sequence.commit(run)
        self.num_output_tokens += len(output.tokens)
        self._publish(admission, len(admission.sequence.tokens) - 1)  # the last has no KV yet
        if output.finish_reason:
            self._evict(admission)
        return output

    def _publish(self, admission: Admission, num_entries: int) -> None:
        num_full, sequence = num_entries // self.limits.page_size, admission.sequence
        if self.limits.reuse_prefixes and num_full > admission.num_published:
            extend_keys(sequence.page_keys, sequence.tokens, self.limits.page_size)
            for index in range(admission.num_published, num_full):
                self.allocator.publish(admission.pages[index], sequence.page_keys[index])
            admission.num_published = num_full

    def _evict(self, admission: Admission) -> None:
        admission.has_ended = True
        del self.running[admission.sequence.request.id]
        self._free_rows.append(admission.row)
        self.allocator.release(admission.pages)

    def _pages_for(self, num_entries: int) -> int:
        return -(-num_entries // self.limits.page_size)
