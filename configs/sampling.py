"""How one request samples and when it stops. The names are SGLang's."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from .errors import RequestError, explain
from .idle import drop_idle_fields

MAX_STOP_STRINGS = 64

Temperature = Annotated[float, Field(ge=0, le=1e6, allow_inf_nan=False)]
TopP = Annotated[float, Field(gt=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]
MinP = Annotated[float, Field(ge=0, le=1)]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
TokenCount = Annotated[int, Field(ge=1)]


class SamplingParams(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    max_new_tokens: TokenCount | None = 128  # None: up to the context length
    temperature: Temperature = 1.0
    top_p: TopP = 1.0
    top_k: TopK = -1  # -1 or 0: no limit
    min_p: MinP = 0.0
    sampling_seed: Seed | None = None
    stop: tuple[str, ...] = Field(default=(), max_length=MAX_STOP_STRINGS)
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    @classmethod
    def parse(cls, values: object) -> "SamplingParams":
        try:
            return cls.model_validate({} if values is None else values)
        except ValidationError as error:
            raise RequestError(explain(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_idle(cls, fields: Any) -> Any:
        return drop_idle_fields(fields, nullable="max_new_tokens")

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stops: Any) -> Any:
        return (stops,) if isinstance(stops, str) else stops

    @field_validator("stop")
    @classmethod
    def _drop_empty(cls, stops: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(stop for stop in stops if stop)
