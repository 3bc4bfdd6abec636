"""Request bodies. A field is honoured, or changes nothing, or is refused by name."""

import json
from typing import Annotated, Any, Literal, Self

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
from ...configs.sampling import MinP, SamplingParams, Seed, Temperature, TokenCount, TopK, TopP
from ..tokenizer import Message

MAX_CHOICES = 128
# Clients send these as a matter of course. They do not bear on what is generated.
_IGNORED = {"user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
_IGNORED |= {"parallel_tool_calls"}
# Features that are not served, with the values that ask for nothing.
_NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "logit_bias": ({},),
    "min_tokens": (0,),
    "min_new_tokens": (0,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "return_logprob": (False,),
    "echo": (False,),
    "best_of": (1,),
    "suffix": ("",),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "response_format": ({"type": "text"},),
}


def _drop_idle_fields(fields: Any) -> Any:
    """Leaves out nulls and whatever asks for nothing. Any other unknown field is then an error."""
    if not isinstance(fields, dict):
        return fields
    return {
        name: value
        for name, value in fields.items()
        if not (value is None or name in _IGNORED or _is_neutral(name, value))
    }


def _is_neutral(name: str, value: Any) -> bool:
    # 0 == False, but `logprobs: 0` asks for the chosen token's.
    return any(
        value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
        for neutral in _NEUTRAL_VALUES.get(name, ())
    )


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
        return _drop_idle_fields(fields)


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


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            raise ValueError("only parts of type text are supported")
    return "".join(part["text"] for part in content)


class ChatMessage(BaseModel):
    model_config = ConfigDict(extra="allow")  # templates read names, tool calls and more

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_as_text)] = ""

    def for_template(self) -> Message:
        message = self.model_dump(exclude_none=True)
        if self.role == "developer":
            message["role"] = "system"
        # OpenAI sends a call's arguments as JSON text, and templates expect the object.
        try:
            for function in (call["function"] for call in message.get("tool_calls", ())):
                if isinstance(function["arguments"], str):
                    function["arguments"] = json.loads(function["arguments"] or "{}")
        except (KeyError, TypeError, ValueError):
            raise RequestError("tool_calls: each needs a function with JSON arguments") from None
        return message


class ChatBody(OpenAIBody):
    messages: list[ChatMessage] = Field(min_length=1)


class GenerateBody(Body):
    text: str | None = None
    input_ids: list[StrictInt] | None = None
    sampling_params: Annotated[SamplingParams, BeforeValidator(_drop_idle_fields)] = (
        SamplingParams()
    )
    stream: bool = False

    @property
    def prompt(self) -> str | list[int]:
        prompts = [prompt for prompt in (self.text, self.input_ids) if prompt is not None]
        if len(prompts) != 1:
            raise RequestError("give either text or input_ids")
        return prompts[0]
