"""A request's output so far: each step's tokens are detokenized and checked for stop strings."""

import time
from functools import cached_property

from msgspec.structs import replace

from outrider.cluster.frontend.detokenizer import IncrementalDetokenizer
from outrider.cluster.frontend.parsers.reasoning import ReasoningState
from outrider.cluster.frontend.prediction import count_accepted
from outrider.cluster.frontend.reasoning_tokens import ReasoningCounter
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.ipc.messages import (
    EngineCoreOutput,
    EngineCoreRequest,
    FinishReason,
    ResumeState,
)
from outrider.configs.sampling_params import ReturnParams, SamplingParams
from outrider.workers.messages import TokenLogprobs

DEFAULT_RETURN_PARAMS = ReturnParams()
TokenWithLogprobs = tuple[int, TokenLogprobs | None]


class RequestState:
    def __init__(
        self,
        request: EngineCoreRequest,
        params: SamplingParams,
        tokenizer: Tokenizer,
        return_params: ReturnParams = DEFAULT_RETURN_PARAMS,
        tag_ids: frozenset[int] = frozenset(),  # special tokens that a parser must see
        reasoning: ReasoningState = "off",
        stops_spare_reasoning: bool = False,
        not_enforced: tuple[str, ...] = (),  # what its grammar leaves out of its schemas
    ) -> None:
        self.request, self.return_params, self.tokenizer = request, return_params, tokenizer
        self.id = request.id  # the public id, which a request's choices share
        self.not_enforced = not_enforced
        self.arrival_time = time.monotonic()
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprobs] = []  # by position, from `logprob_params.start` on
        # By step. Two lists and not one of pairs, which the garbage collector would have to visit.
        self.step_texts: list[str] = []
        self.accept_lengths: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.matched_stop: int | str | None = None
        self.failure: str | None = None
        self.num_cached_tokens = 0
        self.num_verify_steps = self.num_drafts = self.num_accepted_drafts = 0
        self.weight_version: str | None = None  # of the weights that gave its last tokens
        self._min_tokens = params.min_new_tokens
        fmt = tokenizer.reasoning_format
        self._reasoning_counter = ReasoningCounter(reasoning, fmt, tokenizer.token_bytes)
        spared = reasoning if stops_spare_reasoning else "off"
        self._detokenizer = IncrementalDetokenizer(params.stop, params.no_stop_trim, spared, fmt)
        self._skipped_ids = (
            tokenizer.special_ids - tag_ids if params.skip_special_tokens else frozenset[int]()
        )
        if not params.no_stop_trim:
            self._skipped_ids |= request.stop_token_ids

    @property
    def text(self) -> str:
        return "".join(self.step_texts)

    @property
    def num_steps(self) -> int:
        return len(self.accept_lengths)

    @property
    def num_reasoning_tokens(self) -> int:
        return self._reasoning_counter.count(self.tokens)

    @property
    def num_accepted_prediction_tokens(self) -> int:
        """The predicted tokens that are in the output. Like the rejected, 0 until it finishes."""
        return self._num_accepted if self.finish_reason else 0

    @property
    def num_rejected_prediction_tokens(self) -> int:
        return len(self.request.prediction) - self._num_accepted if self.finish_reason else 0

    @cached_property
    def _num_accepted(self) -> int:
        prediction = self.request.prediction
        return count_accepted(prediction, self.tokens) if prediction else 0

    def extend(self, output: EngineCoreOutput) -> str:
        """Adds a step's tokens, and returns their text. At a stop string, the caller must abort."""
        self.num_cached_tokens = output.num_cached_tokens
        self.num_verify_steps = output.num_verify_steps
        if output.logprobs:
            self.logprobs += output.logprobs
        detokenizer, tokens, num_before = self._detokenizer, self.tokens, len(self.tokens)
        if detokenizer.stops or not self._skipped_ids.isdisjoint(output.tokens):
            text = self._add_one_by_one(output.tokens)
        else:  # as in most steps, and several times as fast
            tokens += output.tokens
            text = detokenizer.feed(self.tokenizer.join_bytes(output.tokens))
        if output.finish_reason and not detokenizer.matched_stop:
            text += detokenizer.feed(b"", is_last=True)

        if detokenizer.matched_stop:
            self.finish_reason, self.matched_stop = "stop", detokenizer.matched_stop
        elif output.finish_reason:
            self.finish_reason, self.failure = output.finish_reason, output.failure
            self.matched_stop = tokens[-1] if output.finish_reason == "stop" else None
        self.step_texts.append(text)
        self.accept_lengths.append(len(tokens) - num_before)
        if output.num_drafts:
            self.num_drafts += output.num_drafts
            self.num_accepted_drafts += max(len(tokens) - num_before - 1, 0)
        return text

    def _add_one_by_one(self, new_tokens: list[int]) -> str:
        """The accepted tokens after a stop string are not counted."""
        text = ""
        for token in new_tokens:
            self.tokens.append(token)
            may_stop = len(self.tokens) > self._min_tokens
            text += self._detokenizer.feed(self.output_bytes(token), may_stop=may_stop)
            if self._detokenizer.matched_stop:
                break
        return text

    def final_output(self, reason: FinishReason, failure: str | None = None) -> EngineCoreOutput:
        """An output with no tokens, which finishes the request where it is."""
        counts = (self.num_cached_tokens, self.num_verify_steps)
        return EngineCoreOutput(self.request.id, [], reason, *counts, failure=failure)

    def resumed_request(self) -> EngineCoreRequest:
        """The request with its output so far, for another replica to continue."""
        if not self.tokens:
            return self.request
        resume = ResumeState(tuple(self.tokens), self.num_cached_tokens, self.num_verify_steps)
        return replace(self.request, resume=resume)

    def output_bytes(self, token: int) -> bytes:
        """What a token adds to the output's text: nothing, if it is skipped."""
        return b"" if token in self._skipped_ids else self.tokenizer.token_bytes(token)

    def tokens_with_logprobs(
        self, start: int, num_top: int | None = None
    ) -> list[TokenWithLogprobs]:
        """The tokens from position `start` on, with their logprobs where those were computed.

        Each has `num_top` top logprobs, by default `top_logprobs_num`.
        """
        assert self.request.logprob_params
        prompt, first = self.request.prompt, self.request.logprob_params.start + 1
        tokens = prompt[start:] + self.tokens[max(start - len(prompt), 0) :]
        logprobs = self.logprobs
        num_top = self.return_params.top_logprobs_num if num_top is None else num_top
        return [
            (token, logprobs[n].with_top(num_top) if 0 <= n < len(logprobs) else None)
            for n, token in enumerate(tokens, start - first)
        ]
