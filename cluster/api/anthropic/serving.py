"""Writes a chat reply as Anthropic's message, or as its events. Each part is a content block."""

from collections.abc import Iterator

from outrider.cluster.api.chat.reply import ChatReply, Part
from outrider.cluster.api.http.body import Json
from outrider.cluster.api.http.errors import anthropic_error
from outrider.cluster.api.http.streaming import Writer
from outrider.cluster.frontend.tool_history import arguments_as_object

# By the kind of part: its deltas' type, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# Nothing checks it, but clients drop a thinking block that has none from their history.
_SIGNATURE = "outrider"


class MessagesWriter(Writer):
    names_events = True

    def __init__(self, reply: ChatReply, model: str, max_tokens: int) -> None:
        super().__init__([reply.state])
        self._reply, self._state, self._max_tokens = reply, reply.state, max_tokens
        self._header = {"id": reply.state.id, "type": "message", "role": "assistant"}
        self._header |= {"model": model, **self.notices()}
        self._has_started = False

    def headers(self) -> dict[str, str]:
        return super().headers() | {"Request-Id": self._state.id}

    def whole(self) -> Json:
        self._reply.feed(self._state.text)
        content = [_block(part, part.text) for part in self._reply.parts]
        return self._header | {"content": content, **self._stop(), "usage": self._usage()}

    def events(self, index: int, text: str) -> Iterator[Json]:
        if not self._has_started:  # not earlier, since the prefill tells how much was cached
            self._has_started = True
            empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            usage = self._input_usage() | {"output_tokens": 0}
            yield {"type": "message_start", "message": self._header | empty | {"usage": usage}}
        for kind, part, delta in self._reply.feed(text):
            if kind == "start":
                yield _block_event("start", part, content_block=_block(part, ""))
            elif kind == "delta":
                delta_type, key = _DELTAS[part.kind]
                yield _block_event("delta", part, delta={"type": delta_type, key: delta})
            else:
                if part.kind == "reasoning":
                    signature = {"type": "signature_delta", "signature": _SIGNATURE}
                    yield _block_event("delta", part, delta=signature)
                yield _block_event("stop", part)

    def last_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_events(self, error: Exception) -> Iterator[Json]:
        yield anthropic_error(error)

    def _stop(self) -> Json:
        state, reason = self._state, self._reply.finish_reason
        if reason == "stop" and isinstance(state.matched_stop, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": state.matched_stop}
        is_context_full = len(state.tokens) != self._max_tokens
        names = {
            "stop": "end_turn",
            "tool_calls": "tool_use",
            "length": "model_context_window_exceeded" if is_context_full else "max_tokens",
            "abort": "max_tokens",  # the protocol's only other word for an answer that is cut off
        }
        assert reason
        return {"stop_reason": names[reason], "stop_sequence": None}

    def _input_usage(self) -> Json:
        """Unlike OpenAI's, these counts do not overlap."""
        num_cached = self._state.num_cached_tokens
        return {
            "input_tokens": len(self._state.request.prompt) - num_cached,
            "cache_read_input_tokens": num_cached,
            "cache_creation_input_tokens": 0,
        }

    def _usage(self) -> Json:
        return self._input_usage() | {
            "output_tokens": len(self._state.tokens),
            "output_tokens_details": {"thinking_tokens": self._state.num_reasoning_tokens},
        }


def _block(part: Part, text: str) -> Json:
    if part.kind == "call":
        call = {"id": part.call_id, "name": part.name, "input": arguments_as_object(text)}
        return {"type": "tool_use"} | call
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _SIGNATURE}
    return {"type": "text", "text": text}


def _block_event(name: str, part: Part, **fields: Json) -> Json:
    return {"type": f"content_block_{name}", "index": part.index, **fields}
