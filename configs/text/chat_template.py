"""Reads and checks the value of `--chat-template`, and mends a template that cannot run."""

import json
import os
import re
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from outrider.configs.errors import ConfigError

_JSON_OBJECT_START = re.compile(r'\s*\{\s*"')
_APPEND = re.compile(r"\bset _ = (\w+\.\w+)\.append\((\w+)\)")
_POP_FIRST = re.compile(r"\bset (\w+) = (\w+\.\w+)\.pop\(0\)")


def read_chat_template(given: str) -> str:
    """Takes a file's path or, as in vLLM, its text. Either is Jinja, or JSON that holds Jinja."""
    text = given if "{%" in given or "{{" in given else _read_file(given)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        if given.lower().endswith(".json") and _JSON_OBJECT_START.match(text):
            raise ConfigError(f"the --chat-template {given} is not valid JSON: {error}") from None
        return _checked(text)
    match value:
        case str(template) | {"chat_template": str(template)}:
            return _checked(template)
        case {"chat_template": list(entries)}:
            return _join_named_templates(entries)
    raise ConfigError(
        "--chat-template is JSON with no chat_template: give a Jinja file, such as the "
        "chat_template.jinja beside a tokenizer_config.json"
    )


def without_list_changes(template: str) -> str:
    """Kimi-K2's template keeps a queue in a list, which Jinja's sandbox lets nothing change."""
    template = _APPEND.sub(r"set \1 = \1 + [\2]", template)
    return _POP_FIRST.sub(r"set \1 = \2[0] %}{% set \2 = \2[1:]", template)


def _read_file(name: str) -> str:
    try:
        return Path(os.path.expanduser(name)).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise ConfigError(
            f"cannot read the --chat-template {name}: {cause}. It takes a Jinja file, and no "
            "template's name; without it, the model's own is used"
        ) from None


def _join_named_templates(entries: list[Any]) -> str:
    """One template that chooses as transformers does: `tool_use` with tools, or else `default`."""
    templates = {}
    for entry in entries:
        match entry:
            case {"name": "default" | "tool_use" as name, "template": str(template)}:
                templates[name] = _checked(template)
    if "default" not in templates:
        raise ConfigError("--chat-template holds a list of templates, and none is named default")
    if "tool_use" not in templates:
        return templates["default"]
    # Jinja drops a template's last newline, a newline after a tag, and the indent before one.
    with_tools, default = (
        "\n" + templates[name].removesuffix("\n") + "{{ '' }}" for name in ("tool_use", "default")
    )
    return "{% if tools is not none %}" + with_tools + "{% else %}" + default + "{% endif %}"


def _checked(template: str) -> str:
    if "messages" not in template:
        raise ConfigError("--chat-template is not a Jinja template that reads `messages`")
    try:
        environment = ImmutableSandboxedEnvironment(extensions=["jinja2.ext.loopcontrols"])
        if "endgeneration" not in template:  # a tag that only transformers knows
            environment.parse(template)
    except TemplateSyntaxError as error:
        raise ConfigError(f"--chat-template, line {error.lineno}: {error.message}") from None
    return template
