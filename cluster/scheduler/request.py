"""What the scheduler keeps for each request."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec.structs import astuple, replace

from outrider.cluster.ipc.messages import EngineCoreOutput, EngineCoreRequest, FinishReason
from outrider.cluster.scheduler.suffix_cache import Excerpt
from outrider.cluster.scheduler.thinking_budget import ThinkingTracker
from outrider.workers.messages import PREDICTION_LEAD, Filters, NewRequest, TokenLogprobs


@dataclass(slots=True, eq=False)
class SequenceState:
    """A request's committed tokens and counters, which survive preemption."""

    request: EngineCoreRequest
    tokens: list[int]  # the prompt and the output
    num_cached_tokens: int | None = None  # found in the prefix cache when it first ran
    num_verify_steps: int = 0
    num_overtaking_tokens: int = 0  # the room of requests that started while it waited for pages
    page_hashes: list[bytes] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # computed, and not yet output
    thinking: ThinkingTracker | None = None

    @classmethod
    def of(cls, request: EngineCoreRequest) -> "SequenceState":
        output, num_cached_tokens, num_verify_steps = astuple(request.resume)
        sequence = cls(request, [*request.prompt, *output], num_cached_tokens, num_verify_steps)
        if request.thinking_budget:
            sequence.thinking = ThinkingTracker(request.thinking_budget)
            sequence.thinking.advance(output)
        return sequence

    @property
    def has_run(self) -> bool:
        return self.num_cached_tokens is not None

    @property
    def forced_token(self) -> int | None:
        return self.thinking.forced_token if self.thinking else None

    @property
    def max_cached_tokens(self) -> int:
        """How much the prefix cache may skip. Positions that owe logprobs must be computed."""
        params, last = self.request.logprob_params, len(self.tokens) - 1
        if params and last < len(self.request.prompt):
            return params.start + len(self.logprobs)
        return last

    @property
    def num_biases(self) -> int:
        logits = self.request.logits_params
        return len(logits.biases) // 4 if logits else 0

    def as_new_request(self, row: int, feature_pages: dict[int, int] | None) -> NewRequest:
        request, prompt, output = self.request, [], []
        if logits := request.logits_params:
            prompt = request.prompt if logits.penalties[0] != 1 else []
            output = self.tokens[len(request.prompt) :]
            logits = replace(logits, grammar=None)  # the ranks have it already
        if logprobs := request.logprob_params:
            logprobs = replace(logprobs, start=self.max_cached_tokens)
        predicted = request.prediction and (*request.prompt[-PREDICTION_LEAD:], *request.prediction)
        params = (request.sampling, logits, prompt, output, logprobs)
        return NewRequest(row, *params, request.id, predicted, feature_pages)

    def commit(self, accepted: list[int], num_drafts: int = 0) -> EngineCoreOutput:
        """Turns a step's tokens into output, up to a stop token, the length limit or the budget."""
        request, tokens = self.request, accepted
        reason: FinishReason | None = None
        if self.thinking:
            tokens = tokens[: self.thinking.advance(tokens)]
        if len(tokens) >= (room := request.max_length - len(self.tokens)):
            tokens, reason = tokens[:room], "length"
        if not request.stop_token_ids.isdisjoint(tokens):
            end = min(map(tokens.index, request.stop_token_ids.intersection(tokens))) + 1
            tokens, reason = tokens[:end], "stop"
        self.tokens += tokens
        counts = (self.num_cached_tokens or 0, self.num_verify_steps)
        output = EngineCoreOutput(request.id, tokens, reason, *counts, num_drafts=num_drafts)
        if self.logprobs:
            num_kept = len(self.logprobs) - (len(accepted) - len(tokens))
            output, self.logprobs = replace(output, logprobs=tuple(self.logprobs[:num_kept])), []
        return output

    def fail(self, reason: str) -> EngineCoreOutput:
        counts = (self.num_cached_tokens or 0, self.num_verify_steps)
        return EngineCoreOutput(self.request.id, [], "abort", *counts, failure=reason)


@dataclass(slots=True, eq=False)
class RunningRequest:
    """A sequence while it holds a row and KV pages. After a preemption it gets a new one."""

    sequence: SequenceState
    row: int  # of the ranks' request table
    prefill_end: int  # the sequence's length when it was admitted
    length_bound: int  # the most tokens that have KV once the steps in flight have run
    num_cached_pages: int  # its first pages, which came from the prefix cache or were offered to it
    num_seen_tokens: int  # its longest prefix that any cache group had, usable or not
    pages: list[int] = field(default_factory=list)  # of full attention, which the drafter shares
    num_slots: int = 0  # tokens that every cache group has room for
    num_outputs_in_flight: int = 0
    last_step: int = 0  # in which it was scheduled
    may_cache: bool = True  # until the prefix cache is flushed: its KV is from before that
    excerpts: list[Excerpt] = field(default_factory=list)  # of the suffix cache, in its row
    has_ended: bool = False  # finished, aborted or preempted: results in flight are dropped

    @property
    def priority(self) -> int:
        return self.sequence.request.priority

    @property
    def is_decoding(self) -> bool:
        return self.length_bound >= self.prefill_end

    @property
    def needs_decode(self) -> bool:
        """False once the steps in flight are sure to reach its length limit."""
        least_length = len(self.sequence.tokens) + self.num_outputs_in_flight
        return self.is_decoding and least_length < self.sequence.request.max_length


@dataclass(slots=True)
class FeatureCounts:
    """How many running requests use each feature that changes how a step runs."""

    filters: Counter[Filters] = field(default_factory=Counter)
    sampled: int = 0  # not greedy
    host_sampling: int = 0
    no_speculation: int = 0

    def add(self, request: EngineCoreRequest, count: int) -> None:
        self.filters[request.sampling.filters] += count
        self.sampled += count * (request.sampling.temperature > 0)
        self.host_sampling += count * bool(request.logits_params or request.logprob_params)
        self.no_speculation += count * (not request.speculates)
