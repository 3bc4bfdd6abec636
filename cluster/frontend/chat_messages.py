"""Validates chat messages, and brings what different clients send into one form."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from outrider.configs.client_json import Items
from outrider.configs.errors import RequestError, explain

Message = dict[str, Any]


def _as_text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
            given = f", not {part['type']!r}" if isinstance(part, dict) and "type" in part else ""
            raise ValueError(f"only parts of type text are supported{given}")
    return "".join(part["text"] for part in content)


Text = Annotated[str, BeforeValidator(_as_text)]  # a string, or a list of text parts


class _Open(BaseModel):
    model_config = ConfigDict(extra="allow")  # templates read more than OpenAI defines


class _Function(_Open):
    name: str
    arguments: Any = None  # JSON text, as OpenAI has it, or the object


class _Call(_Open):
    function: _Function


class _Message(_Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    tool_calls: Items[_Call] | None = None


class _Chat(BaseModel):
    messages: Items[_Message] = Field(min_length=1)


def normalize(messages: Any) -> list[Message]:
    """Returns copies, in which `content` is text and a field without a value is absent."""
    try:
        checked = [m.model_dump(exclude_none=True) for m in _Chat(messages=messages).messages]
    except ValidationError as error:
        raise RequestError(explain(error)) from None
    for message in checked:
        if message["role"] == "developer":
            message["role"] = "system"
        if "reasoning" in message:  # vLLM's name
            message.setdefault("reasoning_content", message["reasoning"])
        if not message.get("tool_calls"):  # templates test for the key
            message.pop("tool_calls", None)
        for call in message.get("tool_calls", ()):
            call.setdefault("type", "function")
    return checked
