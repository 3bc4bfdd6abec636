"""The request body of `/v1/responses`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from outrider.cluster.api.chat.conversation import merge_turns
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
from outrider.cluster.api.responses.custom_tools import CustomTool
from outrider.cluster.api.responses.items import Item, qualified_name
from outrider.cluster.api.sampling_body import ANY_OBJECT, SamplingBody
from outrider.cluster.frontend.chat_messages import Message
from outrider.configs.client_json import Items
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import NumLogprobs, ReturnParams, TokenLimit

_CALLABLE = ("function", "custom")


class FunctionTool(OpenBody, Function):
    type: Literal["function"]

    def function(self, name: str) -> Function:
        fields = {field: getattr(self, field) for field in self.model_fields_set - {"type"}}
        return Function.model_construct(None, **fields | {"name": name})


class Namespace(OpenBody):
    """A group of functions, such as those of one MCP server."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: Items[
        Annotated[FunctionTool | CustomTool, Field(discriminator="type"), only_types(*_CALLABLE)]
    ]


class NamedFunction(Body):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[NamedFunction, only_types(*_CALLABLE)]]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = "response"
    description: str = ""
    strict: bool = False
    definition: Schema | None = Field(None, alias="schema")

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.definition is not None):
            raise ValueError("the field schema and the type json_schema go together")
        return self


class TextOptions(Body):
    format: TextFormat = TextFormat.model_construct()


class Reasoning(Body):
    ignored_fields = frozenset({"summary", "generate_summary", "context"})

    effort: Effort | None = None


Tool = Annotated[
    FunctionTool | CustomTool | Namespace,
    Field(discriminator="type"),
    only_types(*_CALLABLE, "namespace"),
]


class ResponsesBody(SamplingBody):
    # `max_tool_calls` counts only the calls of built-in tools.
    ignored_fields = frozenset({"stream_options", "max_tool_calls"})

    input: Annotated[Items[Item], text_or_list("content", role="user")] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: dict[str, Any] = {}
    max_output_tokens: TokenLimit | None = None
    tools: Items[Tool] = []
    tool_choice: Annotated[
        ToolMode | NamedFunction | AllowedTools, only_types(*_CALLABLE, "allowed_tools")
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: Items[str] = []
    top_logprobs: NumLogprobs = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    chat_template_kwargs: dict[str, Any] = {}
    n: Literal[1] = 1

    def chat_request(self, history: list[Message]) -> ChatRequest:
        """`history` is the whole conversation, but for `instructions`, which no response keeps."""
        if not (history or self.instructions):
            raise RequestError("input is empty")
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        fmt, thinking = self.text.format, Thinking(effort=self.reasoning.effort)
        schema = ANY_OBJECT if fmt.type == "json_object" else fmt.definition
        has_logprobs = bool(self.top_logprobs) or "message.output_text.logprobs" in self.include
        return ChatRequest(
            merge_turns([*system, *history]),
            self._sampling_params(
                self.max_output_tokens, schema, thinking_token_budget=thinking.token_budget
            ),
            ReturnParams(return_logprob=has_logprobs, top_logprobs_num=self.top_logprobs),
            [tool.function(qualified_name(space, tool.name)) for space, tool in self.functions()],
            self._tool_choice(),
            self.chat_template_kwargs,
            thinking,
            is_strict=fmt.strict,
            always_separates=True,
            drops_old_turns=self.truncation == "auto",
        )

    def functions(self) -> Iterator[tuple[str | None, FunctionTool | CustomTool]]:
        """Each with its namespace."""
        for tool in self.tools:
            if isinstance(tool, Namespace):
                yield from ((tool.name, function) for function in tool.tools)
            else:
                yield None, tool

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedFunction):
            return ToolChoice.one_call_of(qualified_name(choice.namespace, choice.name))
        if isinstance(choice, AllowedTools):
            names = frozenset(qualified_name(tool.namespace, tool.name) for tool in choice.tools)
            return ToolChoice(choice.mode, self.parallel_tool_calls, names)
        return ToolChoice(choice, self.parallel_tool_calls)
