"""Fits the order of a conversation's roles to a chat template that would refuse or drop a message.

Agents send several system messages, and a user's text right after a tool's result. Each template is
tried once on such conversations, and a template that takes them is given them as they are.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from outrider.cluster.frontend.chat_messages import Message


@dataclass(frozen=True)
class TurnOrder:
    one_system: bool = False  # Qwen3.5's refuses a second system message, and gpt-oss's drops it
    alternates: bool = False  # Gemma 3's refuses two messages of one role in a row
    user_first: bool = False
    answers_results: bool = False  # Mistral's refuses a user's message right after a result
    # Mistral's puts the system prompt into the last message, and drops it if that is no user's.
    shows_system: Literal["always", "before a last user", "never"] = "always"

    @classmethod
    def detect(cls, render: Callable[[list[Message]], str | None]) -> "TurnOrder":
        """`render` gives None for a conversation that the template refuses."""

        def shows(*roles: str) -> bool:
            messages = [_sample(role, f"gamma{place}") for place, role in enumerate(roles)]
            text = render(messages)
            wanted = (m["content"] for m in messages if m["role"] in ("system", "user"))
            return text is not None and all(word in text for word in wanted)

        if not shows("user", "assistant", "user"):  # then the samples tell nothing
            return cls()
        call = ("user", "call", "tool")
        shows_system: Literal["always", "before a last user", "never"] = "always"
        if not shows("system", "user"):
            shows_system = "never"
        elif shows(*call) and not shows("system", *call):
            shows_system = "before a last user"
        return cls(
            one_system=not (
                shows("system", "system", "user") and shows("user", "assistant", "system", "user")
            ),
            alternates=not shows("user", "user"),
            user_first=not shows("assistant", "user"),
            answers_results=not shows(*call, "user") and shows(*call, "assistant", "user"),
            shows_system=shows_system,
        )

    def apply(self, messages: list[Message]) -> list[Message]:
        """Takes normalized messages, and leaves them unchanged."""
        if self.one_system:
            messages = list(_joined(system_only_first(messages), ("system",)))
        if self.alternates:
            messages = list(_joined(messages, ("user", "assistant")))
        messages = list(self._with_empty_turns(messages))
        users = [place for place, message in enumerate(messages) if message["role"] == "user"]
        if users and messages[0]["role"] == "system":
            if self.shows_system == "never":
                return _with_system_in(messages, users[0])
            if self.shows_system == "before a last user" and messages[-1]["role"] != "user":
                return _with_system_in(messages, users[-1])
        return messages

    def _with_empty_turns(self, messages: list[Message]) -> Iterator[Message]:
        previous, has_begun = "", False
        for message in messages:
            role = message["role"]
            if self.user_first and role == "assistant" and not has_begun:
                yield {"role": "user", "content": ""}
            elif self.answers_results and (previous, role) == ("tool", "user"):
                yield {"role": "assistant", "content": ""}
            yield message
            previous, has_begun = role, has_begun or role != "system"


def system_only_first(messages: Iterable[Message]) -> Iterator[Message]:
    """A later system message becomes the user's. Moved to the top, it would undo prefix caching."""
    has_begun = False
    for message in messages:
        if message["role"] in ("system", "developer"):
            yield message | {"role": "user" if has_begun else "system"}
        else:
            has_begun = True
            yield message


def _joined(messages: Iterable[Message], roles: tuple[str, ...]) -> Iterator[Message]:
    """Makes one message of each run that has one of the `roles`, and no calls."""
    for (role, has_calls), group in groupby(messages, lambda m: (m["role"], "tool_calls" in m)):
        if has_calls or role not in roles:
            yield from group
        else:
            run = list(group)
            yield run[-1] | {"content": _paragraphs(run)}


def _with_system_in(messages: list[Message], place: int) -> list[Message]:
    user = messages[place] | {"content": _paragraphs([messages[0], messages[place]])}
    return [*messages[1:place], user, *messages[place + 1 :]]


def _paragraphs(messages: list[Message]) -> str:
    return "\n\n".join(message["content"] for message in messages if message["content"])


def _sample(role: str, content: str) -> Message:
    if role == "call":
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    return {"role": role, "content": content} | ({"tool_call_id": "1"} if role == "tool" else {})
