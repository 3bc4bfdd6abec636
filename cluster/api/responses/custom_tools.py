"""Custom tools, which take free text. A model knows each as a function with one string argument."""

import json
import re
from typing import Literal

from outrider.cluster.api.chat.request import Function, ToolName
from outrider.cluster.api.http.body import OpenBody
from outrider.cluster.frontend.tool_history import arguments_as_object

INPUT = "input"  # the argument's name
_OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_PAIR = r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_PIECE = re.compile(rf'[^"\\]+|{_PAIR}|\\u[0-9a-fA-F]{{4}}|\\.', re.DOTALL)
_PAIR_LENGTH = 12


class InputFormat(OpenBody):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(OpenBody):
    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()

    def function(self, name: str) -> Function:
        text = "The tool's whole input, as plain text."
        if self.format.type == "grammar":
            text += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {INPUT: {"type": "string", "description": text}},
            "required": [INPUT],
            "additionalProperties": False,
        }
        return Function.model_construct(
            name=name, description=self.description, parameters=parameters
        )


class InputDecoder:
    """Takes a call's arguments as they stream, and gives the text of their one string."""

    def __init__(self) -> None:
        self._unread, self._has_begun = "", False
        self._texts: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def feed(self, arguments: str, is_last: bool = False) -> str:
        self._unread += arguments
        if not self._has_begun and (opening := _OPENING.match(self._unread)):
            self._unread, self._has_begun = self._unread[opening.end() :], True
        if self._has_begun:
            self._texts.append(self._read(is_last))
        else:
            self._texts.append(_likely_input(self._unread) if is_last else "")
        return self._texts[-1]

    def _read(self, is_last: bool) -> str:
        """Up to the closing quote, or to an escape that may not be whole yet."""
        unread, position, pieces = self._unread, 0, []
        while match := _PIECE.match(unread, position):
            if match[0].startswith("\\u") and len(unread) < position + _PAIR_LENGTH and not is_last:
                break
            pieces.append(_unescaped(match[0]) if match[0].startswith("\\") else match[0])
            position = match.end()
        self._unread = unread[position:]
        return "".join(pieces)


def _unescaped(escape: str) -> str:
    try:
        return json.loads(f'"{escape}"').encode(errors="replace").decode()
    except ValueError:  # the model meant a backslash
        return escape


def _likely_input(arguments: str) -> str:
    """Without a grammar, a model may give the argument another name, or write others too."""
    values = arguments_as_object(arguments)
    text = next(iter(values.values())) if len(values) == 1 else values.get(INPUT)
    if isinstance(text, str):
        return text
    return arguments if values else ""
