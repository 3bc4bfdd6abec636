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
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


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
class Thinking:
    """What a request says about reasoning. Where it says nothing, the template's default stands."""

    is_on: bool | None = None
    effort: Effort | None = None
    budget: int | None = None  # in tokens

    @property
    def is_off(self) -> bool:
        return self.is_on is False or self.effort == "none"

    @property
    def token_budget(self) -> int | None:
        """0 turns off the thinking of a model whose template has no switch for it."""
        return 0 if self.is_off else self.budget

    def template_kwargs(self) -> dict[str, Any]:
        """The same under each name that templates have for it."""
        if self.is_on is None and self.effort is None:
            return {}
        switches = dict.fromkeys(("enable_thinking", "thinking"), not self.is_off)
        return switches | ({"reasoning_effort": self.effort} if self.effort else {})


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]  # in the form of chat completions, which templates are written for
    params: SamplingParams
    return_params: ReturnParams = DEFAULT_RETURN_PARAMS
    tools: Sequence[Function] = ()
    tool_choice: ToolChoice = field(default_factory=ToolChoice)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    thinking: Thinking = field(default_factory=Thinking)
    is_strict: bool = False  # whether a response format that cannot be enforced whole is refused
    separate_reasoning: bool = True
    always_separates: bool = False  # even without --reasoning-parser, if the template reasons
    drops_old_turns: bool = False  # of a conversation that is over the context
    add_generation_prompt: bool = True
    continue_final_message: bool = False
