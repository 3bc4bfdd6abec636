"""The messages between the API and an engine core. They carry token ids, and never text."""

from typing import Literal, NamedTuple

from msgspec import Struct

from outrider.workers.control import ControlReply, MemoryTag, PauseMode, WeightVersion
from outrider.workers.messages import LogitsParams, LogprobParams, SamplerParams, TokenLogprobs

FinishReason = Literal["stop", "length", "abort"]


class ResumeState(Struct, frozen=True, array_like=True):
    """How far a request had come on a replica that failed."""

    output: tuple[int, ...] = ()
    num_cached_tokens: int | None = None
    num_verify_steps: int = 0


class ThinkingBudget(Struct, frozen=True, array_like=True):
    """The most tokens that a request may reason for, before `end_token` is forced."""

    num_tokens: int
    end_token: int
    start_tokens: tuple[int, ...] = ()  # that open the reasoning; none if the prompt has opened it
    blank_tokens: frozenset[int] = frozenset()  # white space, which may come before them


class EngineCoreRequest(Struct, frozen=True, array_like=True, tag="request"):
    id: str
    prompt: list[int]
    sampling: SamplerParams
    max_length: int  # of the prompt and the output together
    stop_token_ids: frozenset[int] = frozenset()
    logits_params: LogitsParams | None = None
    logprob_params: LogprobParams | None = None
    speculates: bool = True
    resume: ResumeState = ResumeState()
    priority: int = 0  # lower goes first
    cache_salt: bytes = b""  # only requests with the same salt share cached prefixes
    thinking_budget: ThinkingBudget | None = None
    prediction: tuple[int, ...] = ()

    @property
    def grammar(self) -> str:
        return (self.logits_params and self.logits_params.grammar) or ""

    @property
    def num_bytes(self) -> int:
        """About the size of the message."""
        logits = self.logits_params or LogitsParams()
        num_tokens = len(self.prompt) + len(self.prediction)
        return 4 * num_tokens + 2 * len(logits.biased_tokens) + len(self.grammar)


class EngineCoreOutput(Struct, frozen=True, array_like=True, gc=False):  # it is never in a cycle
    """The tokens that one step added to a request."""

    id: str
    tokens: list[int]
    finish_reason: FinishReason | None
    num_cached_tokens: int
    num_verify_steps: int  # so far
    logprobs: tuple[TokenLogprobs, ...] = ()  # for each token; the first output has the prompt's
    failure: str | None = None  # why it was aborted
    num_drafts: int = 0  # draft tokens that this step verified


class CoreStatus(NamedTuple):
    """What control calls have made of an engine core."""

    version: WeightVersion
    pause_mode: PauseMode | None = None
    num_missing: int = 0  # tensors that a rank needs before any step can run
    released: frozenset[MemoryTag] = frozenset()  # by any rank, which also holds the steps


class EngineCoreOutputs(Struct, array_like=True, gc=False):
    """What an engine core has to tell one API server, after a turn of its loop."""

    outputs: list[EngineCoreOutput] = []
    started: list[str] = []  # the requests that have left the queue, and that the ranks now know
    control_replies: list[list[ControlReply]] = []  # for each call, in order, by rank
    status: CoreStatus | None = None  # after those calls, and before the outputs


class Abort(Struct, frozen=True, array_like=True, tag="abort"):
    id: str
