"""The items of a conversation in the Responses protocol, and the chat message that each is."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from outrider.cluster.api.chat.conversation import call_message, join_parts
from outrider.cluster.api.http.body import OpenBody, only_types, text_or_list
from outrider.cluster.api.responses.custom_tools import INPUT
from outrider.cluster.frontend.chat_messages import Message
from outrider.configs.client_json import Items

_TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")


class TextPart(OpenBody):
    text: str


Text = Annotated[
    Items[Annotated[TextPart, only_types(*_TEXT_TYPES)]], text_or_list("text", type="input_text")
]


def qualified_name(namespace: str | None, name: str) -> str:
    """The name by which the model knows a function."""
    return f"{namespace}.{name}" if namespace else name


def _join(parts: list[TextPart], role: str) -> str:
    return join_parts((part.text for part in parts), role)


class MessageItem(OpenBody):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text

    def message(self) -> Message:
        return {"role": self.role, "content": _join(self.content, self.role)}


class ReasoningItem(OpenBody):
    type: Literal["reasoning"]
    content: Text = []
    summary: Text = []

    def message(self) -> Message:
        text = _join(self.content or self.summary, "assistant")
        return {"role": "assistant", "reasoning_content": text}


class FunctionCall(OpenBody):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""

    def message(self) -> Message:
        return call_message(self.call_id, qualified_name(self.namespace, self.name), self.arguments)


class CustomToolCall(OpenBody):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str = ""

    def message(self) -> Message:
        name = qualified_name(self.namespace, self.name)
        return call_message(self.call_id, name, {INPUT: self.input})


class CallOutput(OpenBody):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Text

    def message(self) -> Message:
        return {"role": "tool", "tool_call_id": self.call_id, "content": _join(self.output, "tool")}


class ItemReference(OpenBody):
    """Stands for an output item of a stored response."""

    type: Literal["item_reference"]
    id: str


def _with_type(item: Any) -> Any:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "item_reference" if item.keys() <= {"id", "type"} else "message"}


Item = Annotated[
    MessageItem | ReasoningItem | FunctionCall | CustomToolCall | CallOutput | ItemReference,
    Field(discriminator="type"),
    only_types(
        *("message", "reasoning", "item_reference", "function_call", "function_call_output"),
        *("custom_tool_call", "custom_tool_call_output"),
    ),
    BeforeValidator(_with_type),
]
