"""Our own tool template, for a model whose chat template shows no tools.

It turns tools, calls and results into ordinary messages, so the model's template still supplies the
role markers that the model knows.
"""

import json
from collections.abc import Iterator
from typing import Any

from outrider.cluster.frontend.chat_messages import Message
from outrider.cluster.frontend.tool_history import arguments_as_object
from outrider.configs.text.tool_formats import ToolFormat

_INSTRUCTIONS = """\
You can call these functions. Each line gives one, with the JSON schema of its arguments:
{functions}

To call a function, write its name and its arguments in this form, and then wait for its result:
{example}

If no function is needed, answer in plain text."""


def with_tools_described(
    messages: list[Message], tools: list[dict[str, Any]], fmt: ToolFormat, role: str
) -> list[Message]:
    """Adds the description to the first message if that has the `role`, or else before it."""
    functions = "\n".join(_json(tool.get("function", tool)) for tool in tools)
    example = _written(fmt, [("NAME", {"ARGUMENT": "VALUE"})])
    text = _INSTRUCTIONS.format(functions=functions, example=example)
    first, *others = messages
    if first["role"] != role:
        return [{"role": role, "content": text}, *messages]
    parts = (first["content"], text) if role == "system" else (text, first["content"])
    return [first | {"content": "\n\n".join(parts)}, *others]


def with_calls_as_text(messages: list[Message], fmt: ToolFormat) -> Iterator[Message]:
    """Results go in one user message with any that follows, since turns may have to alternate."""
    results = list[str]()
    for message in messages:
        if message["role"] == "tool":
            results.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            continue
        if results and message["role"] == "user":
            message = message | {"content": "\n".join([*results, message["content"]])}
        elif results:
            yield {"role": "user", "content": "\n".join(results)}
        results.clear()
        yield calls_as_text(message, fmt)
    if results:
        yield {"role": "user", "content": "\n".join(results)}


def calls_as_text(message: Message, fmt: ToolFormat) -> Message:
    if "tool_calls" not in message:
        return message
    functions = (call["function"] for call in message["tool_calls"])
    calls = _written(fmt, [(f["name"], arguments_as_object(f.get("arguments"))) for f in functions])
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], calls]))}


def _written(fmt: ToolFormat, calls: list[tuple[str, dict[str, Any]]]) -> str:
    texts = (
        fmt.before_name + name + fmt.after_name + _json(arguments) + fmt.after_arguments
        for name, arguments in calls
    )
    return fmt.start + fmt.after_start + (fmt.separator or "").join(texts) + fmt.end


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
