"""What every class of settings shares: how it is read from flags, and how it reports mistakes."""

import logging
import os
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from outrider.configs.compat.aliases import field_name
from outrider.configs.compat.translation import Translation
from outrider.configs.compat.unsupported import feature_of_value
from outrider.configs.errors import as_flag

logger = logging.getLogger(__name__)


class FlagGroup(BaseModel):
    """Each field is a flag. `--help` lists it under the title of the class that declares it."""

    model_config = ConfigDict(frozen=True, extra="forbid", protected_namespaces=())
    takes_peer_flags: ClassVar[bool] = False  # SGLang's and vLLM's, besides plain aliases

    @classmethod
    def parse(cls, values: dict[str, Any], mistakes: Iterable[str] = ()) -> Self:
        """Raises one error for all that is wrong, with any `mistakes` that the caller has found."""
        line = Translation(cls.model_fields, cls.takes_peer_flags)
        line.mistakes += mistakes
        line.read(values)
        try:
            settings = cls.model_validate(line.values)
        except ValidationError as error:
            for problem in error.errors():
                _report(problem, line)
        line.check()
        if line.ignored:
            flags = ", ".join(dict.fromkeys(line.ignored))
            logger.warning("Ignoring %s: no result depends on how another engine is tuned", flags)
        return settings

    @model_validator(mode="before")
    @classmethod
    def _normalize_names_and_paths(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {
            field_name(name): os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in values.items()
        }


def check_choice(name: str, choices: Iterable[str]) -> None:
    if name not in (choices := list(choices)):
        close = get_close_matches(name, choices, n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise ValueError(f"must be one of {', '.join(choices)}{hint}")


def _report(problem: ErrorDetails, line: Translation) -> None:
    message = problem["msg"].removeprefix("Value error, ")
    if not problem["loc"]:  # it is about several flags, and names them
        line.mistakes.append(message)
        return
    field, value = str(problem["loc"][0]), problem["input"]
    flag = as_flag(line.spellings.get(field, field))
    if feature := feature_of_value(field, value):
        line.missing_features[feature].append(f"{flag} {value}")
    elif problem["type"] == "literal_error":
        choices = problem["ctx"]["expected"].replace("'", "")
        line.mistakes.append(f"{flag} is not supported with this value: it must be {choices}")
    else:
        line.mistakes.append(f"{flag}: {message}")
