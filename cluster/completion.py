"""A request as its sender sees it: checked on the way in, and turned into text on the way out."""

import operator
import secrets
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from ..configs.engine import EngineConfig
from ..configs.errors import RequestError
from ..configs.sampling import SamplingParams
from ..workers.messages import Sampling
from .requests import FinishReason, Output, Request
from .text import TextStream
from .tokenizer import Tokenizer

Params = SamplingParams | dict[str, Any] | None
_MIN_TEMPERATURE = 1e-6  # anything colder is greedy, and would overflow when divided by


class Completion:
    def __init__(self, request: Request, params: SamplingParams, tokenizer: Tokenizer) -> None:
        self.request = request
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None
        self.matched_stop: int | str | None = None
        self.num_cached_tokens = 0
        self.num_verify_steps = 0
        self._pieces: list[str] = []
        self._tokenizer = tokenizer
        self._stream = TextStream(params.stop)
        skipped = tokenizer.special_ids if params.skip_special_tokens else frozenset()
        self._silent_tokens = skipped | request.stop_token_ids

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def extend(self, output: Output) -> str:
        """Returns the new text. A stop string finishes it here; the caller then aborts it."""
        self.num_cached_tokens = output.num_cached_tokens
        self.num_verify_steps = output.num_verify_steps
        text, stream = "", self._stream
        # One token at a time, so that what follows a stop string in a run is not counted.
        for token in output.tokens:
            self.tokens.append(token)
            if token not in self._silent_tokens:
                text += stream.feed(self._tokenizer.token_bytes(token))
                if stream.matched_stop:
                    break
        if output.finish_reason and not stream.matched_stop:
            text += stream.feed(b"", is_last=True)

        if stream.matched_stop:
            self.finish_reason, self.matched_stop = "stop", stream.matched_stop
        elif output.finish_reason:
            self.finish_reason = output.finish_reason
            self.matched_stop = self.tokens[-1] if output.finish_reason == "stop" else None
        self._pieces.append(text)
        return text

    def to_dict(self) -> dict[str, Any]:
        """In the form of SGLang's `/generate`."""
        finish_reason: dict[str, Any] | None = None
        if self.finish_reason == "stop":
            finish_reason = {"type": "stop", "matched": self.matched_stop}
        elif self.finish_reason == "length":
            finish_reason = {"type": "length", "length": len(self.tokens)}
        return {
            "text": self.text,
            "output_ids": self.tokens,
            "meta_info": {
                "id": self.request.id,
                "finish_reason": finish_reason,
                "prompt_tokens": len(self.request.prompt),
                "completion_tokens": len(self.tokens),
                "cached_tokens": self.num_cached_tokens,
                "spec_verify_ct": self.num_verify_steps,
                "spec_accept_length": len(self.tokens) / max(self.num_verify_steps, 1),
            },
        }


class Intake:
    """Everything that can be wrong with a request is found here, before it joins a batch."""

    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, max_length: int) -> None:
        self.tokenizer = tokenizer
        self.max_length = max_length
        self._vocab_size = config.model.vocab_size
        self._eos_token_ids = config.eos_token_ids | tokenizer.eos_token_ids

    def open(self, prompt: str | Sequence[int], params: SamplingParams) -> Completion:
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        tokens = self._check_tokens("the prompt", prompt)
        if not tokens:
            raise RequestError("the prompt is empty")
        if len(tokens) >= self.max_length:
            raise RequestError(
                f"the prompt has {len(tokens)} tokens, which leaves no room for an answer: "
                f"the maximum context length is {self.max_length} tokens"
            )
        self._check_tokens("stop_token_ids", params.stop_token_ids)

        max_length = min(len(tokens) + (params.max_new_tokens or self.max_length), self.max_length)
        stop_token_ids = frozenset(params.stop_token_ids)
        if not params.ignore_eos:
            stop_token_ids |= self._eos_token_ids
        request = Request(uuid.uuid4().hex, tokens, _sampling(params), max_length, stop_token_ids)
        return Completion(request, params, self.tokenizer)

    def open_many(
        self, prompts: Sequence[Any], params: Params | Sequence[Params]
    ) -> list[Completion]:
        """`params` is one set for all, or a list with one for each prompt."""
        if not isinstance(params, list | tuple):
            params = [SamplingParams.parse(params)] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError(f"{len(prompts)} prompts came with {len(params)} sampling_params")
        pairs = zip(prompts, map(SamplingParams.parse, params), strict=True)
        return [self.open(*pair) for pair in pairs]

    def _check_tokens(self, name: str, values: Sequence[int]) -> list[int]:
        try:
            tokens = [operator.index(value) for value in values]  # takes numpy's and torch's too
        except TypeError as error:
            raise RequestError(f"{name} must be text or token ids: {error}") from None
        for token in tokens:
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{name} holds {token}; token ids run from 0 to {self._vocab_size - 1}"
                )
        return tokens


def as_batch(text: Any, input_ids: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a list of several."""
    if (text is None) == (input_ids is None):
        raise RequestError("give either text or input_ids")
    if text is not None:
        is_batch = isinstance(text, list | tuple)
        prompts = list(text) if is_batch else [text]
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise RequestError("a prompt must be text; give token ids as input_ids")
        return prompts, is_batch
    ids = input_ids.tolist() if hasattr(input_ids, "tolist") else input_ids
    if not isinstance(ids, list | tuple) or any(isinstance(item, str) for item in ids):
        raise RequestError("input_ids must be a list of token ids, or a list of such lists")
    is_batch = bool(ids) and isinstance(ids[0], Iterable)
    return list(ids) if is_batch else [ids], is_batch


def _sampling(params: SamplingParams) -> Sampling:
    # Every request gets a seed, so that a replay after preemption draws the same tokens.
    seed = secrets.randbits(63) if params.sampling_seed is None else params.sampling_seed
    seed = (seed + 2**63) % 2**64 - 2**63
    if params.temperature < _MIN_TEMPERATURE or params.top_k == 1:
        return Sampling(seed)
    return Sampling(seed, params.temperature, max(params.top_k, 0), params.top_p, params.min_p)
