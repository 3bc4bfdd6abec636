"""Turns a list of items or content blocks into messages that any chat template takes.

Coding agents send several system messages, some in mid-conversation, and several user messages in a
row. Many templates refuse those.
"""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any

from outrider.cluster.frontend.chat_messages import Message
from outrider.cluster.frontend.turn_order import system_only_first


def join_parts(texts: Iterable[str], role: str) -> str:
    """A reply's parts are pieces of one text. Others are apart, such as the items of a result."""
    return ("" if role == "assistant" else "\n").join(filter(None, texts))


def call_message(call_id: str, name: str, arguments: Any) -> Message:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def merge_turns(messages: Iterable[Message]) -> list[Message]:
    """Makes one message of each run that has one role, except of tools' results."""
    turns: list[Message] = []
    for role, group in groupby(system_only_first(messages), itemgetter("role")):
        run = list(group)
        if role == "tool":
            turns += run
            continue
        turn = {
            name: "\n\n".join(message[name] for message in run if message.get(name))
            for name in ("content", "reasoning_content")
        }
        calls = [call for message in run for call in message.get("tool_calls", ())]
        turn = {name: text for name, text in turn.items() if text}
        turns.append({"role": role, "content": "", **turn, "tool_calls": calls})
    return turns
