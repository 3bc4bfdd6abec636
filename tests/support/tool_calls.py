"""Writes a tool call as a model of each format would, and parses an output."""

import json

from outrider.cluster.frontend.parsers.message import MessageParser
from outrider.cluster.frontend.parsers.tool_calls import ToolParserConfig
from outrider.configs.text.tool_formats import LLAMA3, MISTRAL_LIST, TOOL_FORMATS

_NAMES = "hermes llama3 deepseekv3 deepseekv31 qwen3_coder glm45 glm47 kimi_k2 minimax_m2 mistral"
_NAMES += " nemotron_json gemma4 gpt-oss"
FORMATS = {name: TOOL_FORMATS[name] for name in _NAMES.split()} | {"mistral list": MISTRAL_LIST}


def written_call(fmt, name, **values):
    arguments, start = json.dumps(values, ensure_ascii=False), "" if fmt is LLAMA3 else fmt.start
    if tags := fmt.parameters:
        arguments = "".join(
            f"{tags.before_key}{key}{tags.after_key}"
            f"{value if isinstance(value, str) else json.dumps(value)}{tags.after_value}"
            for key, value in values.items()
        )
    elif fmt.quote:
        arguments = _with_bare_keys(values, fmt.quote)
    call = fmt.before_name + name + fmt.after_name + arguments + fmt.after_arguments
    return start + fmt.after_start + call + fmt.end


def _with_bare_keys(value, quote):
    if isinstance(value, dict):
        members = (f"{key}:{_with_bare_keys(value[key], quote)}" for key in sorted(value))
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_with_bare_keys(item, quote) for item in value) + "]"
    return quote + value + quote if isinstance(value, str) else json.dumps(value)


def collected(deltas):
    """The reasoning, the content, and each call's name and arguments."""
    texts, calls = {"reasoning": "", "content": ""}, []
    for kind, text in deltas:
        if kind == "call":
            calls.append((text, ""))
        elif kind == "arguments":
            calls[-1] = (calls[-1][0], calls[-1][1] + text)
        else:
            texts[kind] += text
    return texts["reasoning"], texts["content"], calls


def parsed_calls(fmt, schemas, text):
    """An output that must be nothing but calls."""
    deltas = MessageParser("off", ToolParserConfig(fmt, schemas)).feed(text, True)
    _, content, calls = collected(deltas)
    assert not content, text
    return [(name, json.loads(arguments)) for name, arguments in calls]
