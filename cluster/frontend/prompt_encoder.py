"""Turns a prompt or a chat into token ids that the model has, and that fit its context."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from outrider.cluster.frontend.chat_messages import Message
from outrider.cluster.frontend.tokenizer import PromptTooLongError, Tokenizer
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import SamplingParams

Prompt = str | Sequence[int]
_MAX_TOKENIZED = 2**20  # tokens of a prompt that need not fit the context
_DEFAULT_PARAMS = SamplingParams()


class LengthLimit(Protocol):
    """The owner of the most tokens that a request may have, which a small KV cache lowers."""

    @property
    def max_length(self) -> int: ...


class PromptEncoder:
    def __init__(self, config: EngineConfig, tokenizer: Tokenizer, limit: LengthLimit) -> None:
        self.tokenizer, self._limit = tokenizer, limit
        self._config, self._vocab_size = config, config.model.vocab_size

    @property
    def max_length(self) -> int:
        return self._limit.max_length

    def encode(self, prompt: Prompt, params: SamplingParams = _DEFAULT_PARAMS) -> list[int]:
        """The prompt's tokens, truncated if `params` ask for that. They leave room to answer."""
        adds = isinstance(prompt, str) and params.add_special_tokens is not False
        if isinstance(prompt, str):
            with self._length_limit(bool(params.truncate_prompt_tokens)) as limit:
                prompt = self.tokenizer.encode(prompt, add_special_tokens=adds, limit=limit)
        prompt = self._truncate(prompt, params, adds)
        if len(prompt) >= self.max_length:
            raise PromptTooLongError(self.max_length, len(prompt))
        if not (tokens := self._check_tokens("the prompt", prompt)):
            raise RequestError("the prompt is empty")
        return tokens

    def encode_chat(
        self, messages: list[Message], params: SamplingParams = _DEFAULT_PARAMS, **options: Any
    ) -> list[int]:
        """`options` are those of `Tokenizer.render_chat`."""
        adds = bool(params.add_special_tokens)
        with self._length_limit(bool(params.truncate_prompt_tokens)) as limit:
            prompt = self._tokenize_chat(messages, adds, limit, options)
        return self.encode(self._truncate(prompt, params, adds))

    def tokenize(
        self, prompt: str | list[Message], add_special_tokens: bool | None = None, **options: Any
    ) -> list[int]:
        """Like `encode` and `encode_chat`, but the prompt may be empty or over the context."""
        with self._length_limit(may_overflow=True) as limit:
            if not isinstance(prompt, str):
                return self._tokenize_chat(prompt, bool(add_special_tokens), limit, options)
            adds = add_special_tokens is not False
            return self.tokenizer.encode(prompt, add_special_tokens=adds, limit=limit)

    def detokenize(self, tokens: Iterable[int]) -> str:
        return self.tokenizer.decode(self._check_tokens("tokens", tokens))

    @contextmanager
    def _length_limit(self, may_overflow: bool) -> Iterator[int]:
        """The tokens past which a text is refused unread. The error names the context's length."""
        try:
            yield max(self.max_length, _MAX_TOKENIZED * may_overflow)
        except PromptTooLongError:
            raise PromptTooLongError(self.max_length) from None

    def _tokenize_chat(
        self, messages: list[Message], adds_bos: bool, limit: int, options: dict[str, Any]
    ) -> list[int]:
        allows = self._config.settings.allow_special_tokens
        tokens = self.tokenizer.encode_chat(messages, limit, allows, **options)
        return self.tokenizer.leading_tokens + tokens if adds_bos else tokens

    def _truncate(
        self, prompt: Sequence[int], params: SamplingParams, has_bos: bool
    ) -> Sequence[int]:
        """Keeps the prompt's end, after the BOS token if the tokenizer has added one."""
        count = params.truncate_prompt_tokens
        if count == -1:
            room = self.max_length - (params.max_new_tokens or 1)
            count = room if room > 0 else self.max_length - 1
        if count is None or len(prompt) <= count:
            return prompt
        leading = self.tokenizer.leading_tokens[: count - 1] if has_bos else []
        return [*leading, *prompt[len(leading) - count :]]

    def _check_tokens(self, name: str, values: Iterable[int]) -> list[int]:
        try:
            tokens = list(map(operator.index, values))  # takes numpy's and torch's too
        except TypeError as error:
            raise RequestError(f"{name} must be text or token ids: {error}") from None
        for token in tokens:
            if not 0 <= token < self._vocab_size:
                raise RequestError(
                    f"{name} holds {token}; token ids run from 0 to {self._vocab_size - 1}"
                )
        return tokens
