"""The settings of the HTTP server: its address, keys, limits, logs and traces."""

import json
import os
import re
import ssl
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator, model_validator

from outrider.configs.errors import ConfigError, as_flag

# The fields that hold keys, and the environment variables that each falls back on.
KEY_FIELDS = {
    "api_key": ("OUTRIDER_API_KEY", "VLLM_API_KEY"),
    "admin_api_key": ("OUTRIDER_ADMIN_API_KEY",),
}
_PROFILER_VARIABLES = ("SGLANG_TORCH_PROFILER_DIR", "VLLM_TORCH_PROFILER_DIR")
_BLANK_KEY = "is blank: give it a key, or remove it to serve without one"
_HOST = r"([\w.-]+|\[[\da-fA-F:]+\])"
_PORT = r":\d{1,5}"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def _first_set(variables: Sequence[str]) -> str | None:
    return next((name for name in variables if name in os.environ), None)


def _key_from_the_environment(field: str) -> SecretStr | None:
    name = _first_set(KEY_FIELDS[field])
    return SecretStr(os.environ[name].strip()) if name else None


def _profiler_dir_from_the_environment() -> str | None:
    return next(filter(None, map(os.getenv, _PROFILER_VARIABLES)), None)


def _check_port(address: str) -> None:
    if urlsplit(address if "//" in address else f"//{address}").port == 0:  # it raises past 65535
        raise ValueError("the port must not be 0")


def _as_a_browser_sends_it(origin: str) -> str:
    origin = origin.removesuffix("/").lower()
    return origin.removesuffix(_DEFAULT_PORTS.get(origin.partition(":")[0], ""))


class MonitoringSettings(BaseModel):
    model_config = ConfigDict(title="logs and traces")

    log_format: Literal["text", "json"] = Field("text", description="json writes one object a line")
    log_requests: bool = Field(False, description="log each request, with its prompt")
    disable_access_log: bool = Field(False, description="do not log a line per HTTP request")
    otlp_traces_endpoint: str | None = Field(
        None, description="OpenTelemetry collector: HOST:PORT for gRPC, or a URL with /v1/traces"
    )
    torch_profiler_dir: str | None = Field(
        default_factory=_profiler_dir_from_the_environment,
        min_length=1,
        description="turn on /start_profile, and write its traces to this folder",
    )

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _check_collector(cls, endpoint: str | None) -> str | None:
        if endpoint is None:
            return None
        # Without a port, gRPC would try 443, which only suits TLS.
        forms = (
            rf"((grpc|http)://)?{_HOST}{_PORT}/?",
            rf"https://{_HOST}({_PORT})?/?",
            rf"https?://{_HOST}({_PORT})?/\S+",
        )
        if not re.fullmatch("|".join(forms), endpoint):
            raise ValueError("must be like localhost:4317 or http://localhost:4318/v1/traces")
        _check_port(endpoint)
        return endpoint


class ServerSettings(MonitoringSettings):
    """What only the HTTP server needs."""

    model_config = ConfigDict(title="HTTP server")

    host: str = Field("127.0.0.1", min_length=1, description="address to listen on")
    port: int = Field(30000, ge=1, le=65535, description="port to listen on")
    ssl_certfile: str | None = Field(None, min_length=1, description="PEM certificate, for HTTPS")
    ssl_keyfile: str | None = Field(None, min_length=1, description="its unencrypted private key")
    api_server_count: int | None = Field(
        None, ge=1, le=64, description="processes that serve HTTP (default: one per GPU replica)"
    )
    served_model_name: str | list[Annotated[str, Field(min_length=1)]] | None = Field(
        None, description="model names in the API; responses carry the first"
    )

    api_key: SecretStr | None = Field(
        default_factory=partial(_key_from_the_environment, "api_key"),
        exclude=True,
        description="key required on every route but /health (default: $OUTRIDER_API_KEY)",
    )
    admin_api_key: SecretStr | None = Field(
        default_factory=partial(_key_from_the_environment, "admin_api_key"),
        exclude=True,
        description="key required to abort, flush or profile (default: $OUTRIDER_ADMIN_API_KEY)",
    )
    public_metrics: bool = Field(False, description="serve /metrics without a key")
    allowed_origins: list[str] = Field(
        default_factory=list, description="sites whose pages may call the API (CORS), or *"
    )

    max_body_bytes: int = Field(2**24, ge=1, description="request size limit; past it, HTTP 413")
    max_queued_requests: int = Field(2048, ge=0, description="queue limit; past it, HTTP 429")
    max_stored_response_bytes: int = Field(
        2**28, ge=0, description="memory for the Responses API's stored responses; 0 stores none"
    )
    recovery_timeout: float = Field(
        600, ge=0, description="seconds that requests wait for a failed replica to be replaced"
    )

    @property
    def served_model_names(self) -> list[str]:
        """Empty if none was given."""
        names = self.served_model_name or []
        return [names] if isinstance(names, str) else names

    @field_validator(*KEY_FIELDS)
    @classmethod
    def _strip_key(cls, key: SecretStr | None) -> SecretStr | None:
        if key is None:
            return None
        if not key:
            raise ValueError(_BLANK_KEY)
        return SecretStr(key.get_secret_value().strip())  # HTTP drops a header's outer white space

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _split_origins(cls, given: Any) -> list[str]:
        """Takes words, each an origin or, as in vLLM, a JSON list of them."""
        origins: list[str] = []
        for word in map(str, given if isinstance(given, list | tuple) else [given]):
            origins += map(str, json.loads(word)) if word.startswith("[") else [word]
        for origin in origins:
            if not re.fullmatch(rf"\*|[\w+.-]+://{_HOST}({_PORT})?/?", origin):
                raise ValueError(f"{origin!r} is neither * nor like https://example.com")
            _check_port(origin)
        return list(map(_as_a_browser_sends_it, origins))

    @model_validator(mode="after")
    def _check_tls_flags(self) -> Self:
        if bool(self.ssl_certfile) != bool(self.ssl_keyfile):
            raise ValueError("--ssl-certfile and --ssl-keyfile must be given together")
        return self

    def check_api_key(self) -> None:
        """Refuses a key that would let everyone in, or no one. Only what serves HTTP calls this."""
        for field, variables in KEY_FIELDS.items():
            key = getattr(self, field)
            source = as_flag(field) if field in self.model_fields_set else _first_set(variables)
            if source and not key:
                raise ConfigError(f"{source} {_BLANK_KEY}")
            if key and not key.get_secret_value().isprintable():
                raise ConfigError(
                    f"{source} has a line break or another unprintable character, "
                    "which clients cannot send in an HTTP header"
                )

    def check_tls_files(self) -> None:
        """Loads them as the HTTP server will, which would fail later and without a cause."""
        if not self.ssl_certfile:
            return
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(self.ssl_certfile, self.ssl_keyfile, password="")  # no prompt
        except OSError as error:
            raise ConfigError(
                f"--ssl-certfile {self.ssl_certfile} and --ssl-keyfile {self.ssl_keyfile} must be "
                f"a PEM certificate and its unencrypted key: {error.strerror}"
            ) from None
