"""The request bodies of OpenAI's routes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from outrider.cluster.api.chat.request import (
    ChatRequest,
    Effort,
    Function,
    Schema,
    Thinking,
    ToolChoice,
    ToolMode,
)
from outrider.cluster.api.http.body import Body, only_types
from outrider.cluster.api.sampling_body import ANY_OBJECT, SamplingBody
from outrider.cluster.frontend.chat_messages import Message, Text
from outrider.configs.client_json import Items
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import NumLogprobs, ReturnParams, SamplingParams, TokenLimit


def _as_list(prompts: Any) -> Any:
    """One prompt, as text or as token ids, becomes a list of one."""
    is_batch = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
    return prompts if is_batch else [prompts]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    strict: bool = False
    definition: Schema = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the field json_schema and the type json_schema go together")
        return self

    @property
    def definition(self) -> Schema | None:
        if self.json_schema:
            return self.json_schema.definition
        return ANY_OBJECT if self.type == "json_object" else None


class Prediction(Body):
    type: Literal["content"] = "content"
    content: Text


class OpenAIBody(SamplingBody):
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    response_format: ResponseFormat | None = None
    prediction: Prediction | None = None
    # vLLM's.
    return_token_ids: bool = False
    prompt_logprobs: NumLogprobs | None = None
    # Ours.
    return_runs: bool = False

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if self.stream and self.prompt_logprobs is not None:
            raise ValueError("prompt_logprobs cannot be streamed")
        return self

    @property
    def is_strict(self) -> bool:
        named = self.response_format and self.response_format.json_schema
        return bool(named and named.strict)

    @property
    def has_constraint(self) -> bool:
        return bool(self.response_format or self._constraint(None))

    def sampling_params(self, **own: Any) -> SamplingParams:
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        schema = self.response_format.definition if self.response_format else None
        prediction = self.prediction and self.prediction.content
        return self._sampling_params(limit, schema, prediction=prediction, **own)


class CompletionBody(OpenAIBody):
    prompt: Annotated[
        Items[str | Items[StrictInt]],
        BeforeValidator(_as_list, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ]
    max_tokens: TokenLimit | None = 16
    logprobs: NumLogprobs | Literal[False] = Field(False, union_mode="smart")
    echo: bool = False

    def return_params(self) -> ReturnParams:
        return ReturnParams(
            return_logprob=self.logprobs is not False,
            logprob_start_len=0 if self.echo else -1,
            top_logprobs_num=int(self.logprobs),
            prompt_logprobs=self.prompt_logprobs,
        )


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


FunctionTools = Items[Annotated[Tool, only_types("function")]]


class AllowedTools(Body):
    mode: Literal["auto", "required"] = "auto"
    tools: FunctionTools


class AllowedToolChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatBody(OpenAIBody):
    messages: Items[Message]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tools: FunctionTools = []
    tool_choice: Annotated[
        ToolMode | Tool | AllowedToolChoice, only_types("function", "allowed_tools")
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    separate_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def chat_request(self) -> ChatRequest:
        thinking = Thinking(effort=self.reasoning_effort)
        return ChatRequest(
            self.messages,
            self.sampling_params(thinking_token_budget=thinking.token_budget),
            self._return_params(),
            [tool.function for tool in self.tools],
            self._tool_choice(),
            self.chat_template_kwargs,
            thinking,
            is_strict=self.is_strict,
            separate_reasoning=self.separate_reasoning,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, Tool):
            return ToolChoice.one_call_of(self.tool_choice.function.name)
        if isinstance(self.tool_choice, AllowedToolChoice):
            allowed = self.tool_choice.allowed_tools
            names = frozenset(tool.function.name for tool in allowed.tools)
            return ToolChoice(allowed.mode, self.parallel_tool_calls, names)
        return ToolChoice(self.tool_choice, self.parallel_tool_calls)

    def _return_params(self) -> ReturnParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        return ReturnParams(
            return_logprob=self.logprobs,
            top_logprobs_num=self.top_logprobs,
            prompt_logprobs=self.prompt_logprobs,
        )
