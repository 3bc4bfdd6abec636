"""The settings for trainers: live weights, and what a rollout can return beside its tokens."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, field_validator

from outrider.configs.settings.base import FlagGroup


class RolloutSettings(FlagGroup):
    model_config = ConfigDict(title="reinforcement learning")

    enable_weight_updates: bool = Field(
        False, description="serve the routes that pause generation and replace the weights"
    )
    enable_sleep_mode: bool = Field(
        False, description="let a trainer on the same GPU have the server's memory for a while"
    )
    weight_version: str = Field("default", description="name of the weights that are loaded first")
    logprobs_mode: Literal["raw_logprobs", "processed_logprobs"] = Field(
        "raw_logprobs", description="processed gives those of the distribution that was sampled"
    )
    enable_return_routed_experts: bool = Field(
        False, description="let requests ask which experts each token went to"
    )
    aux_hidden_state_layers: list[Annotated[int, Field(ge=0)]] = Field(
        default_factory=list, description="layers whose inputs requests can ask for"
    )

    @field_validator("weight_version", mode="before")
    @classmethod
    def _allow_numbers(cls, name: Any) -> Any:
        return str(name) if isinstance(name, int) else name
