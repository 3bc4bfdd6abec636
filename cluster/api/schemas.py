"""Request bodies. A field is honoured, or changes nothing, or is refused by name."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    ValidationError,
    model_validator,
)

from ...configs.errors import RequestError, explain
from ...configs.idle import drop_idle_fields
from ...configs.sampling import MinP, SamplingParams, Seed, Temperature, TokenCount, TopK, TopP
from ..chat import Message

MAX_CHOICES = 128


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate_json(raw)
        except ValidationError as error:
            raise RequestError(explain(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_idle(cls, fields: Any) -> Any:
        return drop_idle_fields(fields)


def _as_batch(prompts: Any) -> Any:
    """One prompt, as text or as token ids, becomes a list of one."""
    is_batch = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
    return prompts if is_batch else [prompts]


class StreamOptions(Body):
    include_usage: bool = False


class OpenAIBody(Body):
    model: str = "default"
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    temperature: Temperature = 1.0
    top_p: TopP = 1.0
    seed: Seed | None = None
    stop: str | list[str] = []
    # The rest are SGLang's and vLLM's additions.
    top_k: TopK = -1
    min_p: MinP = 0.0
    stop_token_ids: list[StrictInt] = []
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    def sampling_params(self, choice: int) -> SamplingParams:
        shared = self.model_dump(include=set(SamplingParams.model_fields))
        seed = None if self.seed is None else (self.seed + choice) % 2**64
        max_new_tokens = self.max_completion_tokens or self.max_tokens
        return SamplingParams.parse(
            shared | {"max_new_tokens": max_new_tokens, "sampling_seed": seed}
        )


class CompletionBody(OpenAIBody):
    prompt: Annotated[list[str | list[StrictInt]], BeforeValidator(_as_batch)]
    max_tokens: TokenCount | None = 16


class ChatBody(OpenAIBody):
    messages: list[Message]


class GenerateBody(Body):
    text: str | list[str] | None = None
    input_ids: list[StrictInt] | list[list[StrictInt]] | None = None
    sampling_params: dict[str, Any] | list[dict[str, Any]] | None = None
    stream: bool = False
