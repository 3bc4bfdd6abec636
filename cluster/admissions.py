"""What the scheduler keeps for each request."""

from dataclasses import dataclass, field

from .requests import FinishReason, Output, Request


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
    last_step: int = 0  # that it was planned for
    has_ended: bool = False
    stale_from: int | None = None  # the first entry that a drafter has yet to read
    has_blind_tree: bool = False  # it was drafted while there was such an entry

    @property
    def is_decoding(self) -> bool:
        return self.length_bound >= self.prefill_end

    @property
    def is_sure_to_finish(self) -> bool:
        sequence = self.sequence
        return len(sequence.tokens) + self.num_runs_in_flight >= sequence.request.max_length
