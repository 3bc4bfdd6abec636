"""Simpler forms of a request's tools, for a chat template that raises on the real ones."""

import json
from collections.abc import Iterator
from typing import Any

from outrider.cluster.frontend.tool_parameters import parameter_types


def simpler_tools(tools: list[dict[str, Any]]) -> Iterator[list[dict[str, Any]]]:
    """The tools with every optional field, and then with their schemas only in their text."""
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    functions = [
        defaults | {name: value for name, value in tool.get("function", tool).items() if value}
        for tool in tools
    ]
    yield [{"type": "function", "function": function} for function in functions]
    yield [{"type": "function", "function": _with_flat_parameters(each)} for each in functions]


def _with_flat_parameters(function: dict[str, Any]) -> dict[str, Any]:
    schema, properties = function["parameters"], dict[str, Any]()
    for key in schema["properties"] if isinstance(schema.get("properties"), dict) else ():
        types = parameter_types(key, schema) - {"null", None}
        properties[key] = {"type": types.pop() if len(types) == 1 else "object", "description": ""}
    text = json.dumps(schema, ensure_ascii=False)
    description = f"{function['description']} The JSON schema of its arguments: {text}".strip()
    flat = {"type": "object", "properties": properties, "required": schema.get("required", [])}
    return function | {"description": description, "parameters": flat}
