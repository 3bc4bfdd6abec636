"""The settings of the HTTP server: its address, keys, limits and logs."""

import os

from pydantic import BaseModel, Field, SecretStr, field_validator

from outrider.configs.errors import ConfigError

_KEY_VARIABLES = ("OUTRIDER_API_KEY", "VLLM_API_KEY")
_BLANK_KEY = "is blank: give it a key, or remove it to serve without one"


def _key_variable() -> str | None:
    return next((name for name in _KEY_VARIABLES if name in os.environ), None)


def _key_from_the_environment() -> SecretStr | None:
    name = _key_variable()
    return SecretStr(os.environ[name].strip()) if name else None


class ServerSettings(BaseModel):
    """What only the HTTP server needs."""

    host: str = Field("127.0.0.1", min_length=1, description="address to listen on")
    port: int = Field(30000, ge=1, le=65535, description="port to listen on")
    served_model_name: str | None = Field(None, description="model name in the API")
    api_key: SecretStr | None = Field(
        default_factory=_key_from_the_environment,
        exclude=True,
        description="key required on every route but /health (default: $OUTRIDER_API_KEY)",
    )
    max_body_bytes: int = Field(2**24, ge=1, description="request size limit; past it, HTTP 413")
    log_requests: bool = Field(False, description="log each request, with its prompt")
    max_queued_requests: int = Field(2048, ge=0, description="queue limit; past it, HTTP 429")
    recovery_timeout: float = Field(
        600, ge=0, description="seconds that requests wait for a failed replica to be replaced"
    )

    @field_validator("api_key")
    @classmethod
    def _strip_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        if not key:
            raise ValueError(_BLANK_KEY)
        return SecretStr(key.get_secret_value().strip())  # HTTP drops a header's outer white space

    def check_api_key(self) -> None:
        """Refuses a key that would let everyone in, or no one. Only what serves HTTP calls this."""
        source = "--api-key" if "api_key" in self.model_fields_set else _key_variable()
        if source and not self.api_key:
            raise ConfigError(f"{source} {_BLANK_KEY}")
        if self.api_key and not self.api_key.get_secret_value().isprintable():
            raise ConfigError(
                f"{source} has a line break or another unprintable character, "
                "which clients cannot send in an HTTP header"
            )
