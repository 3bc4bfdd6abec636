"""A request's sampling parameters, and what it wants returned. The names are SGLang's."""

from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    FailFast,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from outrider.configs.checkpoint.hub import read_json
from outrider.configs.errors import ConfigError, RequestError, explain
from outrider.configs.ignored_fields import drop_ignored_fields

MAX_STOP_STRINGS = 64
MAX_STOP_TOKENS = 1024
MAX_CHOICES = 128
MAX_LOGPROBS = 128

Temperature = Annotated[float, Field(ge=0, le=1e6, allow_inf_nan=False)]
TopP = Annotated[float, Field(ge=0, le=1)]  # 0 keeps only the likeliest token
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
TokenCount = Annotated[int, Field(ge=0)]
TokenLimit = Annotated[int, Field(ge=-1)]  # -1: no limit
LogitBias = Annotated[float, Field(ge=-100, le=100)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]

_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class _Params(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def parse(cls, values: object) -> Self:
        try:
            return cls.model_validate({} if values is None else values)
        except ValidationError as error:
            raise RequestError(explain(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored(cls, fields: Any) -> Any:
        return drop_ignored_fields(fields, nullable="max_new_tokens")


class SharedSamplingFields(BaseModel):
    """The fields that OpenAI's request bodies have too, under the same names and limits."""

    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    temperature: Temperature = 1.0
    top_p: TopP = 1.0
    top_k: int = Field(default=-1, ge=-1, lt=2**31)  # -1 or 0: no limit
    min_p: float = Field(default=0.0, ge=0, le=1)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=0.01, le=100)
    logit_bias: Annotated[dict[int, LogitBias], FailFast()] = {}
    no_stop_trim: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    speculative: bool = True
    # vLLM's.
    priority: int = Field(default=0, ge=-(2**63), lt=2**63)  # lower goes first
    cache_salt: str | None = Field(default=None, max_length=1024)
    thinking_token_budget: TokenLimit | None = None
    add_special_tokens: bool | None = None  # None: to text, but not to a chat
    truncate_prompt_tokens: TokenLimit | None = None  # -1: as many as leave room for the answer

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _check_keeps_a_token(cls, count: int | None) -> int | None:
        if count == 0:
            raise ValueError("it must be 1 or more, or -1 for as many tokens as fit")
        return count


class SamplingParams(_Params, SharedSamplingFields):
    max_new_tokens: TokenLimit | None = 128  # None: up to the context length
    min_new_tokens: TokenCount = 0
    sampling_seed: Seed | None = None
    stop: tuple[str, ...] = Field(default=(), max_length=MAX_STOP_STRINGS, fail_fast=True)
    stop_token_ids: tuple[int, ...] = Field(default=(), max_length=MAX_STOP_TOKENS, fail_fast=True)
    prediction: str | Annotated[tuple[int, ...], Field(fail_fast=True)] | None = (
        None  # text, or token ids
    )

    @property
    def constraints(self) -> dict[str, Any]:
        """The structured-output fields that are set."""
        fields = {"json_schema": self.json_schema, "regex": self.regex, "ebnf": self.ebnf}
        return {name: value for name, value in fields.items() if value is not None}

    def choices(self) -> list["SamplingParams"]:
        """The parameters of each of the `n` choices, which differ only in their seeds."""
        if self.sampling_seed is None or self.n == 1:
            return [self] * self.n
        seeds = ((self.sampling_seed + choice) % 2**64 for choice in range(self.n))
        return [self.model_copy(update={"sampling_seed": seed}) for seed in seeds]

    def with_defaults(self, defaults: dict[str, Any]) -> "SamplingParams":
        unset = {name: v for name, v in defaults.items() if name not in self.model_fields_set}
        return self.model_copy(update=unset) if unset else self

    @field_validator("max_new_tokens", "thinking_token_budget")
    @classmethod
    def _no_limit_as_none(cls, limit: int | None) -> int | None:
        return None if limit == -1 else limit

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stops: Any) -> Any:
        return (stops,) if isinstance(stops, str) else stops

    @field_validator("stop")
    @classmethod
    def _drop_empty(cls, stops: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(stop for stop in stops if stop)


class ReturnParams(_Params):
    """The logprobs and hidden states to return beside the text."""

    return_logprob: bool = False
    logprob_start_len: int = Field(default=-1, ge=-1)  # -1: from the prompt's last token
    top_logprobs_num: NumLogprobs = 0
    token_ids_logprob: tuple[int, ...] = Field(default=(), max_length=MAX_LOGPROBS, fail_fast=True)
    return_text_in_logprobs: bool = False
    return_hidden_states: bool = False
    return_aux_hidden_states: bool = False
    return_routed_experts: bool = False
    routed_experts_start_len: int = Field(default=0, ge=0)
    prompt_logprobs: NumLogprobs | None = None  # vLLM's: so many top logprobs at each prompt token

    @model_validator(mode="after")
    def _check_logprobs_are_on(self) -> Self:
        if (self.top_logprobs_num or self.token_ids_logprob) and not self.return_logprob:
            raise ValueError("top_logprobs_num and token_ids_logprob need return_logprob")
        return self


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """The sampling parameters that the checkpoint's `generation_config.json` recommends."""
    path = folder / "generation_config.json"
    raw = read_json(path) if path.exists() else {}
    try:
        params = SamplingParams.parse({name: raw.get(name) for name in _MODEL_DEFAULTS})
    except RequestError as error:
        raise ConfigError(f"{path}: {error}. --sampling-defaults openai ignores it") from None
    return params.model_dump(exclude_defaults=True)
