"""Writes a chat reply as a Responses object, or as its events. Each part is an output item."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import count

from outrider.cluster.api.chat.conversation import call_message
from outrider.cluster.api.chat.reply import ChatReply, Part
from outrider.cluster.api.http.body import Json
from outrider.cluster.api.http.errors import openai_error
from outrider.cluster.api.http.streaming import Writer
from outrider.cluster.api.openai.logprobs import chat_logprobs
from outrider.cluster.api.response_store import item_id
from outrider.cluster.api.responses.custom_tools import CustomTool, InputDecoder
from outrider.cluster.api.responses.items import qualified_name
from outrider.cluster.api.responses.protocol import ResponsesBody
from outrider.cluster.frontend.chat_messages import Message
from outrider.cluster.frontend.output_processor import TokenWithLogprobs

# By the kind of part: the prefix of its item's id, and the stem of its events' types.
_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_STEMS = {
    "reasoning": "reasoning_text",
    "content": "output_text",
    "call": "function_call_arguments",
}
_STATUSES = {None: "in_progress", "length": "incomplete", "abort": "cancelled"}
_ECHOED = {
    "instructions",
    "previous_response_id",
    "store",
    "metadata",
    "max_output_tokens",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "top_logprobs",
    "truncation",
}


class ResponsesWriter(Writer):
    names_events = True

    def __init__(
        self,
        body: ResponsesBody,
        reply: ChatReply,
        model: str,
        on_finish: Callable[[Json, list[Message]], None],
    ) -> None:
        """`on_finish` gets the response and its output as messages, before the client does."""
        super().__init__([reply.state])
        self._reply, self._state, self._on_finish = reply, reply.state, on_finish
        self._numbers, self._num_tokens = count(), 0
        self._logprobs: dict[int, list[TokenWithLogprobs]] = defaultdict(list)  # by part
        self._namespaced = {
            qualified_name(namespace, tool.name): {"name": tool.name, "namespace": namespace}
            for namespace, tool in body.functions()
            if namespace
        }
        self._custom = {
            qualified_name(namespace, tool.name): tool
            for namespace, tool in body.functions()
            if isinstance(tool, CustomTool)
        }
        self._inputs: dict[int, InputDecoder] = defaultdict(InputDecoder)  # by part
        self._header = {
            "id": reply.state.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            **_settings(body),
            **self.notices(),
        }

    def notices(self) -> Json:
        formats = (name for name, tool in self._custom.items() if tool.format.type == "grammar")
        notes = [*self._state.not_enforced, *(f"tool {name}: format" for name in formats)]
        return {"not_enforced": notes} if notes else {}

    def whole(self) -> Json:
        for _ in self.events(0, self._state.text):
            pass
        return self._finish()

    def first_events(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response("in_progress", []))

    def events(self, index: int, text: str) -> Iterator[Json]:
        for kind, part, delta in self._reply.feed(text):
            if kind == "start":
                yield from self._start(part)
            elif kind == "end":
                yield from self._end(part)
            elif part.name in self._custom:
                yield from self._input_delta(part, delta)
            else:
                fields = self._logprobs_field(part, self._take_logprobs(part))
                yield self._part_event(f"{_STEMS[part.kind]}.delta", part, delta=delta, **fields)

    def last_events(self) -> Iterator[Json]:
        response = self._finish()
        name = "completed" if response["status"] == "completed" else "incomplete"
        yield self._event(name, response=response)

    def error_events(self, error: Exception) -> Iterator[Json]:
        nested = openai_error(error)  # OpenAI's client raises only for an event with this key
        fields = {"code": "server_error", "message": nested["error"]["message"]}
        if nested["error"]["code"] < 500:
            fields["code"] = "invalid_prompt"
        yield {"type": "error", "sequence_number": next(self._numbers), **fields, **nested}
        output = [self._item(part, "incomplete") for part in self._reply.parts]
        yield self._event("failed", response=self._response("failed", output) | {"error": fields})

    def _start(self, part: Part) -> Iterator[Json]:
        item = self._item(part, "in_progress")
        yield self._event("output_item.added", output_index=part.index, item=item)
        if part.kind != "call":
            yield self._part_event("content_part.added", part, part=self._content(part, "", []))

    def _end(self, part: Part) -> Iterator[Json]:
        name, text, logprobs = f"{_STEMS[part.kind]}.done", part.text, self._logprobs[part.index]
        if part.name in self._custom:
            yield from self._input_delta(part, "", is_last=True)
            text = self._inputs[part.index].text
            yield self._part_event("custom_tool_call_input.done", part, input=text)
        elif part.kind == "call":
            yield self._part_event(name, part, arguments=text, name=self._callee(part)["name"])
        else:
            yield self._part_event(name, part, text=text, **self._logprobs_field(part, logprobs))
            content = self._content(part, text, logprobs)
            yield self._part_event("content_part.done", part, part=content)
        yield self._event("output_item.done", output_index=part.index, item=self._done_item(part))

    def _input_delta(self, part: Part, arguments: str, is_last: bool = False) -> Iterator[Json]:
        if delta := self._inputs[part.index].feed(arguments, is_last):
            yield self._part_event("custom_tool_call_input.delta", part, delta=delta)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}

    def _part_event(self, name: str, part: Part, /, **fields: object) -> Json:
        place: Json = {"item_id": self._item_id(part), "output_index": part.index}
        if part.kind != "call":
            place["content_index"] = 0
        return self._event(name, **place, **fields)

    def _finish(self) -> Json:
        parts, status = self._reply.parts, _STATUSES.get(self._state.finish_reason, "completed")
        response = self._response(status, [self._done_item(part) for part in parts])
        response["usage"] = self._usage()
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._logprobs.clear()  # they are too large to store
        stored = response | {"output": [self._done_item(part) for part in parts]}
        self._on_finish(stored, [_as_message(part) for part in parts])
        return response

    def _response(self, status: str, output: list[Json]) -> Json:
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return self._header | {"status": status, "output": output} | unknown

    def _done_item(self, part: Part) -> Json:
        is_cut_off = self._state.finish_reason in ("length", "abort")
        is_last = part is self._reply.parts[-1]
        return self._item(part, "incomplete" if is_cut_off and is_last else "completed")

    def _item(self, part: Part, status: str) -> Json:
        item: Json = {"id": self._item_id(part), "status": status}
        text = "" if status == "in_progress" else part.text
        if part.kind == "call":
            call = {"type": "function_call", "arguments": text}
            if part.name in self._custom:
                call = {"type": "custom_tool_call", "input": self._inputs[part.index].text}
            return item | call | {"call_id": part.call_id} | self._callee(part)
        item["content"] = [self._content(part, text, self._logprobs[part.index])] if text else []
        if part.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _item_id(self, part: Part) -> str:
        prefix = "ctc" if part.name in self._custom else _ID_PREFIXES[part.kind]
        return item_id(prefix, self._state.id, part.index)

    def _callee(self, part: Part) -> Json:
        return self._namespaced.get(part.name, {"name": part.name})

    def _content(self, part: Part, text: str, logprobs: list[TokenWithLogprobs]) -> Json:
        content = {"type": _STEMS[part.kind], "text": text} | self._logprobs_field(part, logprobs)
        return content | {"annotations": []} if part.kind == "content" else content

    def _logprobs_field(self, part: Part, tokens: list[TokenWithLogprobs]) -> Json:
        if part.kind != "content":
            return {}
        return {"logprobs": chat_logprobs(self._state.tokenizer, tokens) if tokens else []}

    def _take_logprobs(self, part: Part) -> list[TokenWithLogprobs]:
        """Gives content the tokens that have come since its last delta, reasoning apart."""
        state = self._state
        if part.kind != "content" or not state.return_params.return_logprob:
            return []
        start = len(state.request.prompt) + max(self._num_tokens, state.num_reasoning_tokens)
        tokens = [pair for pair in state.tokens_with_logprobs(start) if state.output_bytes(pair[0])]
        self._num_tokens = len(state.tokens)
        self._logprobs[part.index] += tokens
        return tokens

    def _usage(self) -> Json:
        state = self._state
        num_input, num_output = len(state.request.prompt), len(state.tokens)
        cache = {"cached_tokens": state.num_cached_tokens, "cache_write_tokens": 0}
        return {
            "input_tokens": num_input,
            "input_tokens_details": cache,
            "output_tokens": num_output,
            "output_tokens_details": {"reasoning_tokens": state.num_reasoning_tokens},
            "total_tokens": num_input + num_output,
        }


def _settings(body: ResponsesBody) -> Json:
    """The fields of the request that a response repeats."""
    settings = body.model_dump(include=_ECHOED)
    for name in ("temperature", "top_p"):  # where unset, the model's default applies
        settings[name] = getattr(body, name) if name in body.model_fields_set else None
    fmt = body.text.format
    fields = fmt.model_dump(by_alias=True) if fmt.type == "json_schema" else {"type": fmt.type}
    return settings | {"text": {"format": fields}}


def _as_message(part: Part) -> Message:
    if part.kind == "call":
        return call_message(part.call_id, part.name, part.text)
    name = "content" if part.kind == "content" else "reasoning_content"
    return {"role": "assistant", name: part.text}
