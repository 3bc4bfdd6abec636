"""Reads the values that flags take as text: counts such as 32k, switches, and JSON objects."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

# As in vLLM: lower case is decimal, and upper case is binary.
_MULTIPLIERS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_BOOLEAN = TypeAdapter(bool)

AttentionBackend = Literal["cudnn", "triton"]


def _expand_count(value: Any) -> Any:
    """Turns 32k into 32,000 and 32K into 32,768. Anything else is returned as it is."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM])", value)):
        return int(Decimal(match[1]) * _MULTIPLIERS[match[2]])
    return value


def read_switch(value: Any) -> bool:
    try:
        return _BOOLEAN.validate_python(value)
    except ValidationError:
        raise ValueError("must be true or false") from None


def read_object(value: Any) -> dict[str, Any]:
    """Takes a dict, or the same as JSON."""
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"must be a JSON object, in single quotes ({error})") from None
    if not isinstance(value, dict):
        raise ValueError('must be a JSON object, as in \'{"key": "value"}\'')
    return value


def read_scalar(value: Any) -> Any:
    """Types a value that stands for part of a JSON object. What is not JSON stays text."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value


def merge_objects(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    nested = (key for key in new if isinstance(new[key], dict) and isinstance(old.get(key), dict))
    return old | new | {key: merge_objects(old[key], new[key]) for key in nested}


Count = Annotated[int, BeforeValidator(_expand_count)]
JsonObject = Annotated[dict[str, Any], BeforeValidator(read_object)]


_COUNT = TypeAdapter(Annotated[Count, Field(gt=0)])


def read_count(value: Any) -> int:
    try:
        return _COUNT.validate_python(value)
    except ValidationError:
        raise ValueError(f"must be a whole number above 0, not {value}") from None
