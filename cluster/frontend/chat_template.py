"""Renders chat messages with the model's Jinja template, which transformers runs in a sandbox."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

from outrider.cluster.frontend.chat_messages import Message, normalize
from outrider.cluster.frontend.simpler_tools import simpler_tools
from outrider.cluster.frontend.tool_history import (
    ToolHistoryFormat,
    render_with_dropped_content,
    sample_calls,
    with_results_paired,
)
from outrider.cluster.frontend.tool_prompt import (
    calls_as_text,
    with_calls_as_text,
    with_tools_described,
)
from outrider.cluster.frontend.turn_order import TurnOrder
from outrider.configs.errors import RequestError
from outrider.configs.text.chat_template import without_list_changes
from outrider.configs.text.tool_formats import (
    HARMONY,
    detect_tool_format,
    find_tool_format,
    reads_tools,
)

Tools = list[dict[str, Any]] | None

# gpt-oss knows three efforts, and its template would show it any word.
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}

# Sample inputs, for finding out once how a template treats tools.
_FUNCTION = {"name": "f", "description": "", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_SYSTEM, _USER = {"role": "system", "content": "a"}, {"role": "user", "content": "a"}


class ChatTemplate:
    def __init__(self, backend: Any) -> None:
        self._backend = backend
        if isinstance(backend.chat_template, str):
            backend.chat_template = without_list_changes(backend.chat_template)
        # A template's variables share these keywords, and one of them would replace the template.
        self._reserved = inspect.signature(backend.apply_chat_template).parameters.keys()

    def render(
        self,
        messages: list[Message],
        tools: Tools,
        template_kwargs: Mapping[str, Any],
        **options: Any,
    ) -> str:
        messages, tools = self._adapt(normalize(messages), tools)
        if taken := template_kwargs.keys() & self._reserved:
            raise RequestError(f"chat_template_kwargs cannot set {', '.join(sorted(taken))}")
        variables = options | dict(template_kwargs)
        nearest = _HARMONY_EFFORTS.get(str(variables.get("reasoning_effort")))
        if nearest and detect_tool_format(self._source) is HARMONY:
            variables["reasoning_effort"] = nearest
        render = partial(self._render, messages, variables)
        # Only a request like the samples is spared a second rendering, without its tools.
        is_usual = not template_kwargs and any(m["role"] == "user" for m in messages)
        try:
            text = _render_with_tools(render, tools)
        except Exception as error:  # a template can raise anything
            raise RequestError(f"the chat template refused these messages: {error}") from None
        drops_tools = False
        with contextlib.suppress(Exception):  # Hermes's template for tools raises without them
            drops_tools = (
                bool(tools) and not (is_usual and self._shows_tools) and text == render(None)
            )
        if drops_tools:
            raise RequestError(
                "tools: this model's chat template leaves them out of the prompt; "
                "start the server with a --chat-template that shows them"
            )
        return text

    @property
    def plain_sample(self) -> str:
        """A conversation without tools, which has the template's marker for each role."""
        turns = [_USER, {"role": "assistant", "content": "a"}, _USER]
        return self._try([_SYSTEM, *turns], None) or self._try(turns, None) or ""

    def _adapt(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Brings normalized messages and their tools into a form that this template shows."""
        messages = list(with_results_paired(messages))
        has_calls = any("tool_calls" in message for message in messages)
        if (tools or has_calls) and not reads_tools(self._source):
            fmt = find_tool_format(None, self._source)
            assert fmt
            is_own_format = fmt is detect_tool_format(self._source)
            if not self._history_format.shows_calls or (tools and not is_own_format):
                messages = list(with_calls_as_text(messages, fmt))
            elif is_own_format and self._opens_calls_once:
                messages = [calls_as_text(message, fmt) for message in messages]
            if tools:
                role = "system" if self._takes_system else "user"
                messages, tools = with_tools_described(messages, tools, fmt, role), None
        return self._history_format.apply(self._turn_order.apply(messages)), tools

    def _render(self, messages: list[Message], variables: dict[str, Any], tools: Tools) -> str:
        def render(messages: list[Message]) -> str:
            return self._apply(messages, tools, **variables)

        if self._history_format.drops_content and (fmt := detect_tool_format(self._source)):
            return render_with_dropped_content(render, messages, fmt.start)
        return render(messages)

    @cached_property
    def _source(self) -> str:
        return self._backend.get_chat_template(tools=_TOOLS)

    @cached_property
    def _takes_system(self) -> bool:
        return "gamma" in (self._try([_SYSTEM | {"content": "gamma"}, _USER], None) or "")

    @cached_property
    def _shows_tools(self) -> bool:
        """Whether tools reach the prompt, both with and without a system message."""
        return all(
            len({self._try(messages, _TOOLS), self._try(messages, None)} - {None}) == 2
            for messages in ([_USER], [_SYSTEM, _USER])
        )

    @cached_property
    def _history_format(self) -> ToolHistoryFormat:
        return ToolHistoryFormat.detect(partial(self._try, tools=_TOOLS))

    @cached_property
    def _opens_calls_once(self) -> bool:
        """DeepSeek-V3's and R1's write the start tag only before a conversation's first calls."""
        fmt, turn = detect_tool_format(self._source), sample_calls(["f"], "")
        assert fmt
        text = self._try(self._history_format.apply([*turn, *turn]), None)
        return text is not None and text.count(fmt.start) == 1

    @cached_property
    def _turn_order(self) -> TurnOrder:
        return TurnOrder.detect(
            lambda sample: self._try(self._history_format.apply(sample), _TOOLS)
        )

    def _try(self, messages: list[Message], tools: Tools) -> str | None:
        with contextlib.suppress(Exception):
            return self._apply(messages, tools=tools, add_generation_prompt=True)
        return None

    def _apply(self, messages: list[Message], tools: Tools = None, **variables: Any) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        backend = self._backend
        if all(message["content"] is not None for message in messages):
            return backend.apply_chat_template(messages, tools, tokenize=False, **variables)
        # That method would drop a null content, which this template needs.
        variables = backend.special_tokens_map | variables
        template: Any = backend.get_chat_template(tools=tools)
        return render_jinja_template([messages], tools, None, template, **variables)[0][0]  # type: ignore[arg-type]


def _render_with_tools(render: Callable[[Tools], str], tools: Tools) -> str:
    """Templates that turn a schema into a signature raise on those that they did not foresee."""
    try:
        return render(tools)
    except Exception:
        for simpler in simpler_tools(tools) if tools else ():
            with contextlib.suppress(Exception):
                return render(simpler)
        raise
