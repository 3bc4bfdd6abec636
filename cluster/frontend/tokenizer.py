"""The model's tokenizer: text and chats to token ids, and token ids to bytes."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any

from outrider.cluster.frontend.chat_messages import Message, normalize
from outrider.cluster.frontend.chat_template import ChatTemplate
from outrider.cluster.frontend.special_tokens import SpecialTokenEscaper
from outrider.cluster.frontend.tokenizer_loader import load_tokenizer
from outrider.configs.checkpoint.hub import TOKENIZER_FILES
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import ConfigError, RequestError
from outrider.configs.text.reasoning_formats import (
    THINK_TAGS,
    ReasoningFormat,
    find_reasoning_format,
)

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_CUT_SLACK = 64  # tokens: cutting a text may split its last word differently
_LONG_TOKEN = 8  # characters
_MAX_SLICE = 2**17


class PromptTooLongError(RequestError):
    """LiteLLM and LangChain know a context overflow by these words, so they must stay."""

    def __init__(self, max_length: int, num_tokens: int | None = None) -> None:
        count = f"over {max_length}" if num_tokens is None else num_tokens
        super().__init__(
            f"prompt is too long: {count} tokens > {max_length - 1} maximum. This model's "
            f"maximum context length is {max_length} tokens, including the answer"
        )


class Tokenizer:
    """Wraps transformers' tokenizer. A model without one serves token ids, whose text is empty."""

    def __init__(
        self,
        folder: Path,
        trust_remote_code: bool,
        template: str | None = None,
        template_defaults: Mapping[str, Any] | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self._template_defaults = dict(template_defaults or {})
        self._reasoning_parser = reasoning_parser
        self._backend: Any = None
        self._added: dict[str, int] = {}
        self._bytes: dict[int, bytes] = {}
        self.special_ids: frozenset[int] = frozenset()
        self.eos_token_ids: frozenset[int] = frozenset()
        if any((folder / name).exists() for name in TOKENIZER_FILES):
            self._backend = backend = load_tokenizer(folder, trust_remote_code)
            added = (id_ for id_, token in backend.added_tokens_decoder.items() if token.special)
            self.special_ids = frozenset([*backend.all_special_ids, *added])
            self.eos_token_ids = frozenset({backend.eos_token_id} - {None})
            self._added = backend.get_added_vocab()
            backend.chat_template = template or backend.chat_template
            self._template = ChatTemplate(backend)
            # They share the template's namespace, and every chat would be refused.
            reserved = inspect.signature(backend.apply_chat_template).parameters
            if taken := ", ".join(name for name in self._template_defaults if name in reserved):
                raise ConfigError(f"--default-chat-template-kwargs cannot set {taken}")

    @classmethod
    def of(cls, config: EngineConfig) -> "Tokenizer":
        settings = config.settings
        chat = (
            config.chat_template,
            settings.default_chat_template_kwargs,
            settings.reasoning_parser,
        )
        return cls(config.tokenizer_folder, settings.trust_remote_code, *chat)

    @property
    def has_vocabulary(self) -> bool:
        return self._backend is not None

    @property
    def has_chat_template(self) -> bool:
        return bool(self._backend and self._backend.chat_template)

    @property
    def tool_template(self) -> str:
        """The source of the template that renders a conversation with tools."""
        return self._backend.get_chat_template(tools=[{}]) if self.has_chat_template else ""

    @cached_property
    def reasoning_format(self) -> ReasoningFormat:
        return find_reasoning_format(self._reasoning_parser, self.tool_template)

    def added_token(self, text: str) -> int | None:
        return self._added.get(text)

    def contains_added_token(self, text: str) -> bool:
        return any(token in text for token in self._added)

    def encode(
        self, text: str, *, add_special_tokens: bool = True, limit: int | None = None
    ) -> list[int]:
        """Refuses a text far over `limit` tokens after tokenizing only its beginning."""
        if self._backend is None:
            raise RequestError("this model has no tokenizer: give token ids")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the prompt holds a lone surrogate, which is not text") from None
        if limit and self._is_far_over(text, limit):
            raise PromptTooLongError(limit)
        return self._backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def render_chat(
        self,
        messages: list[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The conversation as text, by default up to where the assistant's answer starts."""
        if not self.has_chat_template:
            raise RequestError("this model has no chat template: send a plain prompt")
        return self._template.render(
            messages,
            tools,
            {**self._template_defaults, **(template_kwargs or {})},
            add_generation_prompt=add_generation_prompt and not continue_final_message,
            continue_final_message=continue_final_message,
        )

    def encode_chat(
        self,
        messages: list[Message],
        limit: int | None = None,
        allows_special_tokens: bool = False,
        **options: Any,
    ) -> list[int]:
        """Tokenizes `render_chat`'s text. What a user or a tool wrote stays text, by default."""
        text = self.render_chat(messages, **options)
        prompt = self.encode(text, add_special_tokens=False, limit=limit)
        messages = normalize(messages)
        while not allows_special_tokens:
            # It repeats because one spelling may have hidden another that overlaps it.
            if (escaped := self._escaper.escape(messages, prompt)) == messages:
                break
            messages = escaped
            prompt = self._escaper.encode(self.render_chat(messages, **options))
        return prompt

    @cached_property
    def leading_tokens(self) -> list[int]:
        """What `add_special_tokens` puts before a text, which is the BOS token or nothing."""
        return list(takewhile(self.special_ids.__contains__, self.encode("a")))

    def token_names(self, tokens: list[int]) -> list[str]:
        """Each token as the vocabulary spells it."""
        return self._backend.convert_ids_to_tokens(tokens)

    def info(self) -> dict[str, Any]:
        """What a client needs to build prompts by itself, under `tokenizer_config.json`'s names."""
        if (backend := self._backend) is None:
            raise RequestError("this model has no tokenizer")
        names = ("chat_template", "bos_token", "eos_token", "pad_token", "unk_token")
        return {"tokenizer_class": type(backend).__name__} | {n: getattr(backend, n) for n in names}

    def decode(self, tokens: Sequence[int]) -> str:
        return self.join_bytes(tokens).decode(errors="replace")

    def join_bytes(self, tokens: Sequence[int]) -> bytes:
        try:
            return b"".join(map(self._bytes.__getitem__, tokens))  # with no Python call for each
        except KeyError:
            return b"".join(map(self.token_bytes, tokens))

    def token_bytes(self, token: int) -> bytes:
        """The UTF-8 that a token adds to a text, which may be only part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._find_bytes(token) if self._backend else b""
        return self._bytes[token]

    def _is_far_over(self, text: str, limit: int) -> bool:
        if len(text) <= _LONG_TOKEN * (limit + _CUT_SLACK):
            return False  # it is quick enough to tokenize it all
        if len(text) > limit * self._longest_token:
            return True
        size, num_tokens = min(_LONG_TOKEN * (limit + _CUT_SLACK), _MAX_SLICE), 0
        for start in range(0, len(text), size):
            num_tokens += len(self._backend.encode(text[start : start + size], verbose=False))
            if (num_tokens := num_tokens - _CUT_SLACK) > limit:
                return True
        return False

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._backend.get_vocab()))

    @cached_property
    def _escaper(self) -> SpecialTokenEscaper:
        """DeepSeek's tokens for the roles are not marked as special, so the template tells."""
        markers = set(self.encode(self._template.plain_sample, add_special_tokens=False))
        markers -= set(map(self.added_token, THINK_TAGS.tags))
        markers &= {id_ for text, id_ in self._added.items() if re.search(r"[^\w\s]", text)}
        return SpecialTokenEscaper(self._backend, self.special_ids | markers)

    def _find_bytes(self, token: int) -> bytes:
        name = self._backend.convert_ids_to_tokens(token)
        if name is None:
            return b""  # models pad their vocabulary past the tokenizer's
        # Decoded after another token, since some decoders drop a text's leading space.
        anchor, before = self._anchor
        text = self._backend_decode([*anchor, token])[len(before) :]
        if "\ufffd" not in text or "\ufffd" in name:
            return text.encode()
        if fallback := _BYTE_FALLBACK.fullmatch(name):
            return bytes.fromhex(fallback[1])
        return bytes(self._byte_level_alphabet[character] for character in name)

    @cached_property
    def _byte_level_alphabet(self) -> dict[str, int]:
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        return {character: byte for byte, character in bytes_to_unicode().items()}

    @cached_property
    def _anchor(self) -> tuple[list[int], str]:
        tokens = self.encode("a", add_special_tokens=False)
        return tokens, self._backend_decode(tokens)

    def _backend_decode(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, clean_up_tokenization_spaces=False)
