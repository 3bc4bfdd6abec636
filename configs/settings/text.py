"""The settings for prompts and answers: templates, parsers and sampling defaults."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from outrider.configs.flag_values import JsonObject
from outrider.configs.sampling_params import SamplingParams, Seed
from outrider.configs.settings.base import FlagGroup, check_choice
from outrider.configs.text.reasoning_formats import REASONING_PARSERS
from outrider.configs.text.tool_formats import TOOL_CALL_PARSERS

_SAMPLING_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


class TextSettings(FlagGroup):
    model_config = ConfigDict(title="chat and sampling")

    chat_template: str | None = Field(
        None, min_length=1, description="Jinja file that replaces the model's chat template"
    )
    default_chat_template_kwargs: JsonObject = Field(
        default_factory=dict, description="template arguments for requests that do not set them"
    )
    tool_call_parser: str | None = Field(
        None, description=f"{', '.join(TOOL_CALL_PARSERS)} (default: detected)"
    )
    reasoning_parser: str | None = Field(
        None, description=f"return reasoning apart from the answer: {', '.join(REASONING_PARSERS)}"
    )
    allow_special_tokens: bool = Field(
        False, description="read a special token's spelling in a user or tool message as the token"
    )
    sampling_defaults: Literal["model", "openai"] = Field(
        "model", description="model reads sampling defaults from generation_config.json"
    )
    override_generation_config: JsonObject = Field(
        default_factory=dict, description="sampling defaults that replace the model's"
    )
    seed: Seed | None = Field(
        None, description="makes the seeds of requests that have none repeat from run to run"
    )

    @field_validator("tool_call_parser", "reasoning_parser")
    @classmethod
    def _check_parser(cls, name: str | None, field: ValidationInfo) -> str | None:
        known = TOOL_CALL_PARSERS if field.field_name == "tool_call_parser" else REASONING_PARSERS
        if name is not None:
            check_choice(name, known)
        return name

    @field_validator("override_generation_config")
    @classmethod
    def _check_sampling_defaults(cls, defaults: dict[str, Any]) -> dict[str, Any]:
        if others := sorted(defaults.keys() - _SAMPLING_DEFAULTS):
            raise ValueError(f"cannot set {others[0]}, only {', '.join(_SAMPLING_DEFAULTS)}")
        return SamplingParams.parse(defaults).model_dump(exclude_unset=True)
