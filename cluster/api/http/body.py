"""Request bodies. A field is honoured, or ignored as harmless, or refused by name."""

import asyncio
from typing import Annotated, Any, ClassVar, Self

from fastapi import Request
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from outrider.configs.client_json import load_json
from outrider.configs.errors import RequestError, explain
from outrider.configs.ignored_fields import drop_ignored_fields

Json = dict[str, Any]
RequestId = Annotated[str, Field(pattern=r"^[!-~]{1,256}$")]  # safe in a header and in the log

_MAX_INLINE_BYTES = 2**16  # a larger body is parsed in a thread


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")
    ignored_fields: ClassVar[frozenset[str]] = frozenset()  # besides those that every body ignores

    @classmethod
    async def read(cls, request: Request) -> Self:
        raw = await request.body()
        if len(raw) < _MAX_INLINE_BYTES:
            return cls._parse(raw)
        return await asyncio.to_thread(cls._parse, raw)

    @classmethod
    async def read_optional(cls, request: Request) -> Self:
        return await cls.read(request) if await request.body() else cls()

    @classmethod
    def openapi(cls) -> Json:
        """A route's `openapi_extra`. Routes use `read`, as FastAPI needs a JSON content type."""
        schema = cls.model_json_schema()
        content = {"application/json": {"schema": _resolve_refs(schema, schema.pop("$defs", {}))}}
        return {"requestBody": {"required": True, "content": content}}

    @classmethod
    def _parse(cls, raw: bytes) -> Self:
        try:
            return cls.model_validate(load_json(raw))
        except ValidationError as error:
            raise RequestError(explain(error)) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("Input should be an object")
        kept = drop_ignored_fields(fields, declared=cls.model_fields)
        return {name: value for name, value in kept.items() if name not in cls.ignored_fields}


class OpenBody(Body):
    """A part of a history or a tool. Clients send these back with whatever they have attached."""

    model_config = ConfigDict(extra="ignore")


def only_types(*types: str) -> BeforeValidator:
    """Refuses an object of another `type`, such as an image or a built-in tool, by that name."""

    def check(value: Any) -> Any:
        if isinstance(value, dict) and (given := value.get("type")) not in (None, *types):
            raise ValueError(f"the type {given!r} is not supported, only {', '.join(types)}")
        return value

    return BeforeValidator(check)


def text_or_list(key: str, **fields: str) -> BeforeValidator:
    """Reads a string as a list of one object, which has it under `key`."""
    return BeforeValidator(lambda v: [{key: v, **fields}] if isinstance(v, str) else v)


def _resolve_refs(schema: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(schema, list):
        return [_resolve_refs(item, definitions) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if "$ref" in schema:
        return _resolve_refs(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    keys = [key for key in schema if key != "discriminator"]  # which holds references too
    return {key: _resolve_refs(schema[key], definitions) for key in keys}
