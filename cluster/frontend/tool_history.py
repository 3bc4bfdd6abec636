"""Rewrites a conversation's earlier tool calls into the form that its chat template can render.

Templates disagree on that form, and given another they raise or silently drop the calls. So each
template is tried once on sample conversations.
"""

import contextlib
import hashlib
import itertools
import json
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any, Literal

from outrider.cluster.frontend.chat_messages import Message
from outrider.configs.client_json import load_json
from outrider.configs.errors import RequestError

_SHORT_ID_LENGTH = 9


@dataclass(frozen=True)
class ToolHistoryFormat:
    # Mistral's takes only ids of nine letters and digits. Kimi's shows an id in place of the name.
    ids: Literal["given", "short", "named"] = "given"
    null_content: bool = False  # R1-Distill's shows calls only beside a content of null
    arguments_as_text: bool = False  # DeepSeek's takes JSON text, and most take the object
    one_call_a_message: bool = False  # Llama 3's refuses parallel calls
    content_apart: bool = False  # text beside calls must be a message of its own
    drops_content: bool = False  # or else, as in Mistral's, be put into the rendered text
    one_preamble: bool = False  # gpt-oss's takes either `thinking` or text before a call
    shows_calls: bool = True

    @classmethod
    def detect(cls, render: Callable[[list[Message]], str | None]) -> "ToolHistoryFormat":
        """The format with the fewest changes in which every call reaches the prompt."""

        def shows(fmt: ToolHistoryFormat, names: list[str], content: str = "") -> bool:
            text = render(fmt.apply(sample_calls(names, content))) or ""
            return all(word in text for word in [*names, content])

        flags = (False, True)
        choices = itertools.product(("given", "short", "named"), flags, flags)
        candidates = (cls(*choice) for choice in choices)  # type: ignore[arg-type]
        fmt = next((fmt for fmt in candidates if shows(fmt, ["alpha"])), None)
        if fmt is None:
            return cls(shows_calls=False)
        # Mistral's drops text beside calls too, but counts a message for that text as a turn.
        answered = [*sample_calls(["alpha"], "gamma"), {"role": "assistant", "content": "a"}]
        takes_text_apart = render(replace(fmt, content_apart=True).apply(answered)) is not None
        drops_text = not shows(fmt, ["alpha"], "gamma")
        user, call, result = fmt.apply(sample_calls(["alpha"], "gamma"))
        # Gemma 4's puts the text after the result, and ends the turn that the model should go on.
        moves_text = (
            "gamma"
            in (render([user, call, result | {"content": "delta"}]) or "").partition("delta")[2]
        )
        return replace(
            fmt,
            one_call_a_message=not shows(fmt, ["alpha", "omega"]),
            content_apart=drops_text and takes_text_apart,
            drops_content=moves_text or (drops_text and not takes_text_apart),
            one_preamble=not drops_text and not render([user, call | {"thinking": "a"}, result]),
        )

    def apply(self, messages: list[Message]) -> list[Message]:
        """Takes normalized messages, and leaves them unchanged."""
        if self.one_call_a_message:
            messages = list(_one_call_a_message(messages))
        if self.ids == "named":
            messages = list(_with_named_ids(messages))
        return [part for message in messages for part in self._convert(message)]

    def _convert(self, message: Message) -> Iterator[Message]:
        if self.ids == "short" and "tool_call_id" in message:
            message = message | {"tool_call_id": _short_id(message["tool_call_id"])}
        if "tool_calls" in message:
            if self.content_apart and message["content"]:
                if not message["content"].isspace():
                    yield {name: value for name, value in message.items() if name != "tool_calls"}
                message = {
                    "role": message["role"],
                    "content": "",
                    "tool_calls": message["tool_calls"],
                }
            message = message | {"tool_calls": list(map(self._convert_call, message["tool_calls"]))}
            if self.one_preamble and "reasoning_content" in message:
                parts = filter(None, [str(message["reasoning_content"]), message["content"]])
                message |= {"thinking": "\n\n".join(parts), "content": ""}
            if self.null_content:
                message["content"] = message["content"] or None
        yield message

    def _convert_call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = arguments_as_object(call["function"].get("arguments"))
        text = self.arguments_as_text and json.dumps(arguments, ensure_ascii=False)
        call = call | {"function": call["function"] | {"arguments": text or arguments}}
        return call | {"id": _short_id(call.get("id"))} if self.ids == "short" else call


def arguments_as_object(arguments: Any) -> dict[str, Any]:
    """A model may have written anything there, or been cut off by `max_tokens`."""
    if isinstance(arguments, str) and arguments.strip():
        with contextlib.suppress(RequestError, UnicodeEncodeError):
            arguments = load_json(arguments.encode(), allow_partial=True)
    if isinstance(arguments, dict):
        return arguments
    return {} if arguments is None or not str(arguments).strip() else {"arguments": arguments}


def with_results_paired(messages: list[Message]) -> Iterator[Message]:
    """Puts results in the order of their calls, and gives each the name of its function.

    Agents send results as they finish, but most templates show no ids. Kimi's shows the name.
    """
    calls: list[dict[str, Any]] = []
    for role, group in itertools.groupby(messages, itemgetter("role")):
        run = list(group)
        if role == "tool":
            yield from _paired(run, calls)
        else:
            calls = run[-1].get("tool_calls", [])
            yield from run


def _paired(results: list[Message], calls: list[dict[str, Any]]) -> list[Message]:
    places = {str(call.get("id")): place for place, call in enumerate(calls)}
    ids = [str(result.get("tool_call_id")) for result in results]
    if len(places) < len(calls) or not places.keys() >= set(ids):  # the ids do not tell
        return results
    pairs = sorted(zip(map(places.__getitem__, ids), results, strict=True), key=itemgetter(0))
    return [{"name": calls[place]["function"]["name"]} | result for place, result in pairs]


def _one_call_a_message(messages: list[Message]) -> Iterator[Message]:
    """Turns parallel calls into a sequence, in which each call is followed by its result."""
    index = 0
    while index < len(messages):
        message, first_result = messages[index], (index := index + 1)
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        while index < len(messages) and messages[index]["role"] == "tool":
            index += 1
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        results: list[list[Message]] = [[] for _ in calls]
        for place, result in enumerate(messages[first_result:index]):
            if len(places) == len(calls):  # the ids tell the calls apart
                place = places.get(str(result.get("tool_call_id")), place)
            results[min(place, len(calls) - 1)].append(result)
        for call, own_results in zip(calls, results, strict=True):
            yield message | {"tool_calls": [call]}
            yield from own_results
            message = {"role": message["role"], "content": ""}


def _with_named_ids(messages: list[Message]) -> Iterator[Message]:
    """Gives the calls the ids that Kimi writes, which count through the conversation."""
    numbers, new_ids = itertools.count(), dict[str, str]()
    for message in messages:
        calls = list[dict[str, Any]]()
        for call in message.get("tool_calls", ()):
            calls.append(call | {"id": f"functions.{call['function']['name']}:{next(numbers)}"})
            new_ids[str(call.get("id"))] = calls[-1]["id"]
        if calls:
            message = message | {"tool_calls": calls}
        if new_id := new_ids.get(str(message.get("tool_call_id", ""))):
            message = message | {"tool_call_id": new_id}
        yield message


def render_with_dropped_content(
    render: Callable[[list[Message]], str], messages: list[Message], start_tag: str
) -> str:
    """Puts each message's text before its calls, which a secret mark in a name shows the way to."""
    marked, contents = list[Message](), dict[str, str]()
    for message in messages:
        if "tool_calls" in message and message["content"]:
            contents[mark := secrets.token_hex(8)] = message["content"]
            first, *others = message["tool_calls"]
            function = first["function"] | {"name": mark + first["function"]["name"]}
            calls = [first | {"function": function}, *others]
            message = message | {"tool_calls": calls, "content": ""}
        marked.append(message)
    rest, pieces = render(marked), []
    for mark, content in contents.items():
        if mark in rest:
            head, _, rest = rest.partition(mark)
            before, tag, after = head.rpartition(start_tag)
            pieces += [before, content, tag, after] if tag else [after]
            rest = rest.replace(mark, "")  # a result may repeat the name
    return "".join([*pieces, rest])


def _short_id(given: Any) -> str:
    if isinstance(given, str) and len(given) == _SHORT_ID_LENGTH:
        return given
    return hashlib.sha256(ascii(given).encode()).hexdigest()[:_SHORT_ID_LENGTH]


def sample_calls(names: list[str], content: str) -> list[Message]:
    ids = [f"call_{number}" for number in range(len(names))]
    calls = [
        {"id": id_, "type": "function", "function": {"name": name, "arguments": '{"a": 1}'}}
        for id_, name in zip(ids, names, strict=True)
    ]
    return [
        {"role": "user", "content": "a"},
        {"role": "assistant", "content": content, "tool_calls": calls},
        *({"role": "tool", "content": "a", "tool_call_id": id_} for id_ in ids),
    ]
