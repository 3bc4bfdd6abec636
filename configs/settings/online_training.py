"""The settings for training the drafter while it serves."""

import os
from typing import Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from outrider.configs.errors import as_flag
from outrider.configs.flag_values import Count
from outrider.configs.settings.base import FlagGroup


class OnlineTrainingSettings(FlagGroup):
    model_config = ConfigDict(title="online training")

    speculative_online_training: bool = Field(
        False, description="train the drafter on the requests that are served"
    )
    speculative_online_training_dir: str | None = Field(
        None, min_length=1, description="folder to save it to, and to resume from"
    )
    speculative_online_training_share: float = Field(
        0.02, ge=0, le=0.5, description="share of the time that it may take while requests run"
    )
    speculative_online_training_memory_share: float = Field(
        0.25, gt=0, lt=1, description="share of each device's memory that it may take"
    )
    speculative_online_training_batch_tokens: Count | None = Field(
        None,
        ge=32,
        le=16384,
        description="output tokens in a training step (default: 256 to 4096, by model and device)",
    )

    @field_validator("speculative_online_training_dir")
    @classmethod
    def _make_absolute(cls, path: str | None) -> str | None:
        return path and os.path.abspath(os.path.expanduser(path))  # ranks start in other folders

    @model_validator(mode="after")
    def _check_it_is_on(self) -> Self:
        for name, field in OnlineTrainingSettings.model_fields.items():
            if getattr(self, name) != field.default and not self.speculative_online_training:
                raise ValueError(f"{as_flag(name)} needs --speculative-online-training")
        return self
