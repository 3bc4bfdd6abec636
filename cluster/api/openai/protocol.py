"""The request bodies of OpenAI's routes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StrictInt, model_validator

from outrider.cluster.api.chat.request import ChatRequest, Function, Schema, ToolChoice, ToolMode
from outrider.cluster.api.http.body import Body
from outrider.cluster.api.sampling_body import ANY_OBJECT, SamplingBody
from outrider.cluster.frontend.chat_messages import Message
from outrider.configs.client_json import Items
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import NumLogprobs, ReturnParams, SamplingParams, TokenCount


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
    strict: bool = True  # it is enforced either way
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


class OpenAIBody(SamplingBody):
    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenCount | None = None
    max_completion_tokens: TokenCount | None = None
    response_format: ResponseFormat | None = None
    # Ours.
    return_runs: bool = False

    def sampling_params(self) -> SamplingParams:
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        schema = self.response_format.definition if self.response_format else None
        return self._sampling_params(limit, schema)


class CompletionBody(OpenAIBody):
    prompt: Annotated[
        Items[str | Items[StrictInt]],
        BeforeValidator(_as_list, json_schema_input_type=str | list[int] | list[str | list[int]]),
    ]
    max_tokens: TokenCount | None = 16
    logprobs: NumLogprobs | Literal[False] = Field(False, union_mode="smart")
    echo: bool = False
    add_special_tokens: Literal[True] = True

    def return_params(self) -> ReturnParams:
        return ReturnParams(
            return_logprob=self.logprobs is not False,
            logprob_start_len=0 if self.echo else -1,
            top_logprobs_num=int(self.logprobs),
        )


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(OpenAIBody):
    messages: Items[Message]
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0
    tools: Items[Tool] = []
    tool_choice: ToolMode | Tool = "auto"
    parallel_tool_calls: bool = True
    separate_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: Literal[False] = False

    def chat_request(self) -> ChatRequest:
        return ChatRequest(
            self.messages,
            self.sampling_params(),
            self._return_params(),
            [tool.function for tool in self.tools],
            self._tool_choice(),
            self.chat_template_kwargs,
            separate_reasoning=self.separate_reasoning,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, Tool):
            return ToolChoice.one_call_of(self.tool_choice.function.name)
        return ToolChoice(self.tool_choice, self.parallel_tool_calls)

    def _return_params(self) -> ReturnParams:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        return ReturnParams(return_logprob=self.logprobs, top_logprobs_num=self.top_logprobs)
