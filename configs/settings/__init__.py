"""The user's settings. Each field is a flag, a YAML key and a keyword of `Engine`."""

from typing import Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from outrider.configs.server_settings import ServerSettings
from outrider.configs.settings.batching import BatchSettings
from outrider.configs.settings.file import PRESETS, read_settings_file
from outrider.configs.settings.model import DEFAULT_MODEL, LoadSettings, ModelSettings
from outrider.configs.settings.online_training import OnlineTrainingSettings
from outrider.configs.settings.parallel import ParallelSettings, ReplicaSettings, split_address
from outrider.configs.settings.rollout import RolloutSettings
from outrider.configs.settings.speculative import SpeculativeSettings
from outrider.configs.settings.text import TextSettings

__all__ = [
    "DEFAULT_MODEL",
    "PRESETS",
    "CommonSettings",
    "EngineSettings",
    "Settings",
    "read_settings_file",
    "split_address",
]


class CommonSettings(ParallelSettings, ModelSettings):
    """What serving and training share: the model, the parallel sizes and the nodes."""


class EngineSettings(
    RolloutSettings,
    OnlineTrainingSettings,
    TextSettings,
    BatchSettings,
    SpeculativeSettings,
    ReplicaSettings,
    LoadSettings,
    CommonSettings,
):
    """What an engine needs, with or without an HTTP server."""

    model_config = ConfigDict(title="logs and traces")

    log_level: Literal["debug", "info", "warning", "error", "critical"] = Field(
        "info", description="lowest level that is logged"
    )

    @field_validator("log_level", mode="before")
    @classmethod
    def _lowercase(cls, level: Any) -> Any:
        return level.lower() if isinstance(level, str) else level

    @model_validator(mode="after")
    def _check_dummy_weights(self) -> Self:
        if self.speculative_simulated_accept_length and self.load_format != "dummy":
            raise ValueError(
                "--speculative-simulated-accept-length needs --load-format dummy: "
                "it would garble a real model's output"
            )
        if self.speculative_online_training_dir and self.load_format == "dummy":
            raise ValueError(
                "--speculative-online-training-dir cannot go with --load-format dummy: "
                "it would save what a drafter learned from random weights"
            )
        return self


class Settings(ServerSettings, EngineSettings):
    """All the flags of `outrider serve`. The other commands and `Engine` accept them too."""

    takes_peer_flags: ClassVar[bool] = True

    @model_validator(mode="after")
    def _check_one_api_server(self) -> Self:
        if self.enable_weight_updates and (self.api_server_count or 1) > 1:
            raise ValueError("--enable-weight-updates needs --api-server-count 1")
        return self
