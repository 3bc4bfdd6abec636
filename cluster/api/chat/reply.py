"""One choice's reply as a stream of events, which each protocol writes in its own format.

A reply is a sequence of parts: reasoning, content and tool calls. Each part starts, grows by deltas
and ends before the next one starts.
"""

import json
import uuid
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from outrider.cluster.frontend.output_processor import RequestState
from outrider.cluster.frontend.parsers.message import MessageParser
from outrider.cluster.frontend.parsers.tool_calls import Delta
from outrider.configs.errors import RequestError


@dataclass
class Part:
    kind: Literal["reasoning", "content", "call"]
    index: int  # among the reply's parts
    name: str = ""  # of the tool that is called
    call_id: str = ""
    deltas: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        """For a call, its arguments as JSON."""
        return "".join(self.deltas)


class Event(NamedTuple):
    kind: Literal["start", "delta", "end"]
    part: Part
    text: str = ""  # of a delta


class ChatReply:
    def __init__(self, state: RequestState, parser: MessageParser | None) -> None:
        """Without a parser, the whole output is content."""
        self.state, self._parser = state, parser
        self.parts: list[Part] = []
        self.num_calls = 0

    def feed(self, text: str) -> list[Event]:
        """The events for the output's new text. Once the request has finished, they end it."""
        if self.state.failure:
            raise RequestError(self.state.failure)
        reason, parts = self.state.finish_reason, self.parts
        events: list[Event] = []
        if self._parser:
            deltas = self._parser.feed(text, bool(reason), is_cut_off=reason != "stop")
        else:
            deltas = [Delta("content", text)] if text else []
        for kind, delta in deltas:
            if kind != "arguments" and (kind == "call" or not parts or parts[-1].kind != kind):
                events += (Event("end", part) for part in parts[-1:])
                parts.append(Part(kind, len(parts)))
                events.append(Event("start", parts[-1]))
            if kind == "call":
                parts[-1].name, parts[-1].call_id = delta, f"call_{uuid.uuid4().hex[:24]}"
                self.num_calls += 1
            else:
                parts[-1].deltas.append(delta)
                events.append(Event("delta", parts[-1], delta))
        if reason and parts:
            events.append(Event("end", parts[-1]))
        return events

    @property
    def finish_reason(self) -> Literal["stop", "tool_calls", "length", "abort"] | None:
        if self.state.finish_reason != "stop" or not self.num_calls:
            return self.state.finish_reason
        last_call = next(part for part in reversed(self.parts) if part.kind == "call")
        may_be_cut = isinstance(self.state.matched_stop, str)  # by a stop string
        return "stop" if may_be_cut and not _is_json(last_call.text) else "tool_calls"


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True
