"""Translates a launch line's flags to Outrider's own, and collects all that is wrong with it."""

import json
from collections import defaultdict
from collections.abc import Mapping
from difflib import get_close_matches
from functools import reduce
from typing import Any, get_args

from pydantic.fields import FieldInfo

from outrider.configs.compat import sglang, vllm
from outrider.configs.compat.aliases import ALIASES, field_name, spelling
from outrider.configs.compat.ignored import IGNORED, IGNORED_VALUES
from outrider.configs.compat.table import Arity
from outrider.configs.compat.unsupported import UNSUPPORTED
from outrider.configs.errors import ConfigError, UnsupportedError, as_flag
from outrider.configs.flag_values import (
    AttentionBackend,
    merge_objects,
    read_object,
    read_scalar,
    read_switch,
)

_CONVERTERS = vllm.CONVERTERS | sglang.CONVERTERS
# Every name that Outrider takes only for another engine's sake. `--a.b` is the key b of `--a`.
PEER_FLAGS: dict[str, Arity] = {
    **{name: flag.arity for name, flag in (IGNORED | UNSUPPORTED).items()},
    **{name: "switch" if name in vllm.SWITCHES else "one" for name in _CONVERTERS},
}
# JSON flags whose keys are each treated as a flag.
KEYED_FLAGS = frozenset(name.partition(".")[0] for name in (*PEER_FLAGS, *ALIASES) if "." in name)


class Translation:
    """The values of `fields` that some flags set. Of two that set one field, the later wins."""

    def __init__(self, fields: Mapping[str, FieldInfo], takes_peer_flags: bool) -> None:
        self._fields = fields
        self._peer_flags = PEER_FLAGS if takes_peer_flags else {}
        self.values: dict[str, Any] = {}
        self.spellings: dict[str, str] = {}  # the name that each field was given under
        self.ignored: list[str] = []
        self.mistakes: list[str] = []
        self.missing_features: dict[str, list[str]] = defaultdict(list)  # with their flags

    def read(self, flags: Mapping[str, Any]) -> None:
        flags = {spelling(key): value for key, value in flags.items()}
        if flags.get("schedule_low_priority_values_first"):  # which is Outrider's order
            flags.pop("enable_priority_scheduling", None)
        # At these levels SGLang logs no prompt, and the access log has the rest.
        if str(flags.get("log_requests_level")) in ("0", "1") and flags.pop("log_requests", None):
            self.ignored.append("--log-requests")
        for given, value in flags.items():
            self._add(given, value)
        try:
            if self._peer_flags:
                vllm.finish(self.values, self.spellings)
        except ValueError as error:
            self.mistakes.append(str(error))

    def check(self) -> None:
        """Raises every problem at once. It is an `UnsupportedError` if none is a mistake."""
        problems = self.mistakes + [
            f"{', '.join(flags)} {'is' if len(flags) == 1 else 'are'} not supported: "
            f"Outrider has no {feature}"
            for feature, flags in self.missing_features.items()
        ]
        if len(problems := list(dict.fromkeys(problems))) > 1:
            problems = ["\n  ".join([f"{len(problems)} problems with the flags:", *problems])]
        if problems:
            raise (ConfigError if self.mistakes else UnsupportedError)(problems[0])

    def _add(self, given: str, value: Any) -> None:
        try:
            self._dispatch(given, field_name(given), value)
        except UnsupportedError as feature:
            self.missing_features[str(feature)].append(as_flag(given))
        except ValueError as error:
            self.mistakes.append(f"{as_flag(given)} is not supported with this value: it {error}")

    def _dispatch(self, given: str, name: str, value: Any) -> None:
        base, _, path = name.partition(".")
        if name in self._fields:
            self._set(given, name, value)
        elif name in self._peer_flags:
            if value is not None:
                self._add_peer_flag(given, name, value)
        elif self._peer_flags and name in KEYED_FLAGS:
            for key, item in read_object({} if value is None else value).items():
                # As text, like a flag's: a revision may look like a number.
                self._add(f"{name}.{spelling(key)}", str(item) if type(item) is int else item)
        elif path and base not in KEYED_FLAGS and self._takes_object(field_name(base)):
            keys = reversed(path.split("."))
            self._add(base, reduce(lambda inner, key: {key: inner}, keys, read_scalar(value)))
        elif name.startswith("no_") and self._is_switch(field_name(name[3:])):
            self._dispatch(given, field_name(name[3:]), not read_switch(value))
        elif name == "random_seed":
            self.mistakes.append("--random-seed is not supported as a key or keyword: use seed")
        else:
            known = {*self._fields, *self._peer_flags, *(KEYED_FLAGS if self._peer_flags else ())}
            self.mistakes.append(f"{as_flag(given)}: unknown{suggest_flag(given, known)}")

    def _set(self, given: str, field: str, value: Any) -> None:
        if self._peer_flags and value in IGNORED_VALUES.get(field, ()):
            self.ignored.append(f"{as_flag(given)} {value}")
            return
        if field == "attention_backend" and value not in (*get_args(AttentionBackend), None):
            # Other engines have dozens, and keep adding more.
            own = " or ".join(get_args(AttentionBackend))
            self.ignored.append(f"{as_flag(given)} {value} (it takes {own})")
            return
        if is_object(self._fields.get(field)):
            value = merge_objects(self.values.get(field, {}), read_object(value or {}))
        if field == "override_generation_config" and "max_new_tokens" in value:
            raise UnsupportedError("server-wide limit on output tokens (use --context-length)")
        self.values[field], self.spellings[field] = value, given

    def _add_peer_flag(self, given: str, name: str, value: Any) -> None:
        if name in _CONVERTERS:
            for field, converted in _CONVERTERS[name](value).items():
                self._set(given, field, converted)
        elif name == "enable_prefix_caching" and not read_switch(value):
            self._set(given, "disable_radix_cache", True)
        elif name in IGNORED:
            self.ignored.append(as_flag(given))
        elif not _is_harmless(name, value):
            raise UnsupportedError(UNSUPPORTED[name].heading)

    def _takes_object(self, name: str) -> bool:
        return is_object(self._fields.get(name)) or self._peer_flags.get(name) == "one"

    def _is_switch(self, name: str) -> bool:
        field = self._fields.get(name)
        return field.annotation is bool if field else self._peer_flags.get(name) == "switch"


def is_object(field: FieldInfo | None) -> bool:
    return field is not None and field.annotation == dict[str, Any]


def suggest_flag(given: str, known: set[str]) -> str:
    """The end of a sentence about an unknown flag. It is empty if no name is close."""
    aliases = {alias for alias, name in ALIASES.items() if name in known}
    close = get_close_matches(spelling(given), known | aliases, n=1, cutoff=0.7)
    return f" (did you mean {as_flag(close[0])}?)" if close else ""


def _is_harmless(name: str, value: Any) -> bool:
    flag = UNSUPPORTED[name]
    if flag.arity == "switch":
        return not read_switch(value)
    if name == "limit_mm_per_prompt":  # all zeros is how vLLM is told to serve only text
        return _allows_no_media(read_scalar(value))
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    if flag.others and text.lower() not in flag.harmless + flag.others:
        raise ValueError(f"must be {' or '.join(flag.harmless)}")
    return text.lower() in flag.harmless


def _allows_no_media(limits: Any) -> bool:
    """Takes `{"image": 0}`, `{"image": {"count": 0}}`, and the older `image=0,video=0`."""
    if not isinstance(limits, dict):
        return all(limit.strip().endswith("=0") for limit in str(limits).split(","))
    counts = (each.get("count", 1) if isinstance(each, dict) else each for each in limits.values())
    return not any(counts)
