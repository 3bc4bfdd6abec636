"""A chat request's prompt, as token ids."""

from typing import Any

from outrider.cluster.api.chat.request import ChatRequest
from outrider.cluster.frontend.chat_messages import Message
from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.cluster.frontend.tokenizer import PromptTooLongError


def encode_chat(processor: InputProcessor, request: ChatRequest) -> list[int]:
    """The prompt to generate from, which fits the context."""
    messages, options = request.messages, _template_options(request)
    while True:
        try:
            _check_count(processor, messages)
            return processor.encode_chat(messages, request.params, **options)
        except PromptTooLongError:
            starts = [n for n, message in enumerate(messages) if message.get("role") == "user"]
            if not request.drops_old_turns or len(starts) < 2:
                raise
            # Half at a time: it takes few tries, and leaves room for the answer.
            messages = messages[: starts[0]] + messages[starts[len(starts) // 2] :]


def tokenize_chat(processor: InputProcessor, request: ChatRequest) -> list[int]:
    """The whole prompt, even if it is over the context."""
    _check_count(processor, request.messages)
    adds = request.params.add_special_tokens
    return processor.tokenize(request.messages, adds, **_template_options(request))


def _check_count(processor: InputProcessor, messages: list[Message]) -> None:
    if len(messages) > processor.max_length:  # rendering them all would take long
        raise PromptTooLongError(processor.max_length)


def _template_options(request: ChatRequest) -> dict[str, Any]:
    tools = [
        {"type": "function", "function": tool.model_dump(exclude_unset=True)}
        for tool in request.tools
    ]
    return {
        "add_generation_prompt": request.add_generation_prompt,
        "continue_final_message": request.continue_final_message,
        "tools": tools if tools and request.tool_choice.mode != "none" else None,
        "template_kwargs": {**request.thinking.template_kwargs(), **request.template_kwargs},
    }
