"""The request bodies of `/v1/messages` and `/v1/messages/count_tokens`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from outrider.cluster.api.chat.conversation import call_message, join_parts, merge_turns
from outrider.cluster.api.chat.request import (
    ChatRequest,
    Effort,
    Function,
    Schema,
    Thinking,
    ToolChoice,
    ToolMode,
    ToolName,
)
from outrider.cluster.api.http.body import Body, OpenBody, only_types, text_or_list
from outrider.cluster.api.sampling_body import SamplingBody
from outrider.cluster.frontend.chat_messages import Message
from outrider.configs.client_json import Items
from outrider.configs.sampling_params import TokenCount, TokenLimit

# Claude Code's first system block. It changes with each request, and would defeat the prefix cache.
_BILLING_PREFIX = "x-anthropic-billing-header:"
_TOOL_MODES: dict[str, ToolMode] = {"auto": "auto", "any": "required", "none": "none"}


class TextBlock(OpenBody):
    type: Literal["text"]
    text: str


Text = Annotated[Items[Annotated[TextBlock, only_types("text")]], text_or_list("text", type="text")]


class ThinkingBlock(OpenBody):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(OpenBody):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResult(OpenBody):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Text = []
    is_error: bool = False

    def message(self) -> Message:
        text = join_parts((block.text for block in self.content), "tool")
        content = f"Error: {text}" if self.is_error else text  # no template has a field for it
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


Block = Annotated[
    TextBlock | ThinkingBlock | ToolUse | ToolResult,
    Field(discriminator="type"),
    only_types("text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


class Turn(OpenBody):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], text_or_list("text", type="text")]

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        for block in self.content:
            role = "user" if isinstance(block, ToolResult) else "assistant"
            if not isinstance(block, TextBlock) and self.role != role:
                raise ValueError(f"a {block.type} block belongs in a message of the {role}")
        return self

    def messages(self) -> Iterator[Message]:
        """Tools' results come first, since templates want them right after the calls."""
        blocks = self.content
        results = [block.message() for block in blocks if isinstance(block, ToolResult)]
        yield from results
        text = join_parts((b.text for b in blocks if isinstance(b, TextBlock)), self.role)
        if text or not results:
            yield {"role": self.role, "content": text}
        for block in blocks:
            if isinstance(block, ThinkingBlock):
                yield {"role": "assistant", "reasoning_content": block.thinking}
            elif isinstance(block, ToolUse):
                yield call_message(block.id, block.name, block.input)


class Tool(OpenBody):
    name: ToolName
    description: str = ""
    parameters: Schema = Field(alias="input_schema")
    strict: bool = False

    def function(self) -> Function:
        return Function.model_construct(**{n: getattr(self, n) for n in self.model_fields_set})


class Choice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("the field name and the type tool go together")
        return self

    def tool_choice(self) -> ToolChoice:
        if self.name is not None:
            return ToolChoice.one_call_of(self.name)
        return ToolChoice(_TOOL_MODES[self.type], not self.disable_parallel_tool_use)


class ThinkingOptions(Body):
    ignored_fields = frozenset({"display"})

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: TokenCount | None = None


class JsonOutputFormat(Body):
    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class OutputConfig(Body):
    effort: Effort | None = None
    format: JsonOutputFormat | None = None


class CountTokensBody(SamplingBody):
    # `context_management` permits a server to shorten the history, and ours never does.
    ignored_fields = frozenset({"context_management", "diagnostics", "inference_geo", "speed"})

    messages: Items[Turn] = Field(min_length=1)
    system: Text = []
    max_tokens: TokenLimit | None = None
    stop_sequences: Items[str] | None = None
    tools: Items[Annotated[Tool, only_types("custom")]] = []
    tool_choice: Choice = Choice()
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: JsonOutputFormat | None = None  # the older place of `output_config.format`
    chat_template_kwargs: dict[str, Any] = {}
    n: Literal[1] = 1

    def chat_request(self) -> ChatRequest:
        messages, thinking = merge_turns(self._messages()), self._thinking()
        fmt, last = self.output_config.format or self.output_format, messages[-1]
        is_prefilled = last["role"] == "assistant" and not last["tool_calls"]
        if is_prefilled and not last["content"]:  # there is nothing to continue
            messages, is_prefilled = messages[:-1], False
        params = self._sampling_params(
            self.max_tokens,
            fmt.definition if fmt else None,
            stop=self.stop_sequences,
            thinking_token_budget=thinking.token_budget,
        )
        return ChatRequest(
            messages,
            params,
            tools=[tool.function() for tool in self.tools],
            tool_choice=self.tool_choice.tool_choice(),
            template_kwargs=self.chat_template_kwargs,
            thinking=thinking,
            always_separates=True,
            continue_final_message=is_prefilled,
        )

    def _thinking(self) -> Thinking:
        options, effort = self.thinking, self.output_config.effort
        if options is None:
            return Thinking(effort=effort)
        return Thinking(options.type != "disabled", effort, options.budget_tokens)

    def _messages(self) -> Iterator[Message]:
        texts = (block.text for block in self.system if not block.text.startswith(_BILLING_PREFIX))
        if system := join_parts(texts, "system"):
            yield {"role": "system", "content": system}
        for turn in self.messages:
            yield from turn.messages()


class MessagesBody(CountTokensBody):
    max_tokens: TokenLimit
