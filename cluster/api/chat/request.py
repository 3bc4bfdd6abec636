"""The chat request that chat completions, Responses and Messages all translate to."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import Field

from outrider.cluster.api.http.body import Body
from outrider.cluster.frontend.chat_messages import Message
from outrider.cluster.frontend.output_processor import DEFAULT_RETURN_PARAMS
from outrider.configs.sampling_params import ReturnParams, SamplingParams

Schema = dict[str, Any]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,256}$")]
ToolMode = Literal["none", "auto", "required"]


class Function(Body):
    """A tool. Chat templates print the fields that are set."""

    name: ToolName
    description: str = ""
    parameters: Schema | None = None
    strict: bool = False


@dataclass(frozen=True)
class ToolChoice:
    mode: ToolMode = "auto"
    allows_parallel: bool = True
    names: frozenset[str] | None = None  # the tools that may be called. The prompt shows them all

    @classmethod
    def one_call_of(cls, name: str) -> "ToolChoice":
        return cls("required", False, frozenset({name}))


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]  # in the form of chat completions, which templates are written for
    params: SamplingParams
    return_params: ReturnParams = DEFAULT_RETURN_PARAMS
    tools: Sequence[Function] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    separate_reasoning: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
