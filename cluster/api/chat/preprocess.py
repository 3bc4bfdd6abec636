"""Turns a chat request into its prompt, its grammar and the parser for its output."""

from dataclasses import dataclass
from typing import Any

from outrider.cluster.api.chat.prompt import encode_chat
from outrider.cluster.api.chat.reply import ChatReply
from outrider.cluster.api.chat.request import ChatRequest, Function
from outrider.cluster.frontend.input_processor import InputProcessor, OutputFormat
from outrider.cluster.frontend.parsers.message import MessageParser
from outrider.cluster.frontend.parsers.reasoning import ReasoningState
from outrider.cluster.frontend.parsers.tool_calls import ToolParserConfig
from outrider.cluster.frontend.structured_output.tool_calls import ToolCallConstraint
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import RequestError
from outrider.configs.text.reasoning_formats import HARMONY_CHANNELS, ReasoningFormat
from outrider.configs.text.tool_formats import find_tool_format


@dataclass
class ChatPreprocessor:
    config: EngineConfig
    request: ChatRequest
    _reasoning: ReasoningState = "off"
    _separates: bool = False  # whether the reasoning is returned apart from the content
    _tools: ToolParserConfig | None = None

    def preprocess(self, processor: InputProcessor) -> list[ChatReply]:
        """Builds the request of each choice, and the reply that will parse its output."""
        request, tokenizer, fmt = self.request, processor.tokenizer, processor.reasoning_format
        functions = self._callable_functions()
        prompt = encode_chat(processor, request)
        constraint = self._prepare_tools(tokenizer, functions) if functions else None
        has_parser = bool(self.config.settings.reasoning_parser) or fmt.is_always_parsed
        has_format = bool(request.params.constraints)
        if has_parser or self._template_reasons(tokenizer, has_format, bool(constraint)):
            self._reasoning = processor.reasoning_state(prompt)
        if request.continue_final_message and self._reasoning == "possible":
            self._reasoning = "off"
        # Content that must have a format cannot hold the reasoning too.
        self._separates = request.always_separates or (
            request.separate_reasoning and (has_parser or has_format)
        )
        tags = [*(self._tools.fmt.tags if self._tools else ())]
        tags += fmt.tags if self._reasoning != "off" or fmt is HARMONY_CHANNELS else ()
        tag_ids = frozenset(t for t in map(tokenizer.added_token, tags) if t is not None)
        output = OutputFormat(self._reasoning, self._separates, constraint, tag_ids)
        states = processor.process_choices(
            prompt, request.params, request.return_params, output, request.is_strict
        )
        return [ChatReply(state, self._new_parser(fmt)) for state in states]

    def _prepare_tools(
        self, tokenizer: Tokenizer, functions: list[Function]
    ) -> ToolCallConstraint | None:
        """Sets what the parser looks for. Returns the calls' grammar, if they need one."""
        choice = self.request.tool_choice
        fmt = find_tool_format(self.config.settings.tool_call_parser, tokenizer.tool_template)
        if fmt is None:
            raise RequestError("tools need a server that was started with --tool-call-parser")
        declared = {f.name: f.parameters or {} for f in functions}
        self._tools = ToolParserConfig(fmt, declared, choice.allows_parallel)
        is_required = choice.mode == "required"
        strict = frozenset(f.name for f in functions if f.strict)
        if not (is_required or strict or choice.names or self.request.params.constraints):
            return None
        schemas = {f.name: _argument_schema(f, is_required or f.strict) for f in functions}
        return ToolCallConstraint(fmt, schemas, is_required, choice.allows_parallel, strict)

    def _new_parser(self, fmt: ReasoningFormat) -> MessageParser | None:
        """A parser for one choice. None if the whole output is content."""
        has_reasoning = self._reasoning != "off" and self._separates
        if not (self._tools or has_reasoning or fmt is HARMONY_CHANNELS):
            return None
        return MessageParser(self._reasoning, self._tools, self._separates, fmt)

    def _template_reasons(self, tokenizer: Tokenizer, has_format: bool, has_strict: bool) -> bool:
        """Without a reasoning parser, whether a grammar or the calls must allow for a thought."""
        is_read = self.request.separate_reasoning if has_format else self._tools
        if not (is_read or self.request.always_separates):
            return False
        fmt = tokenizer.reasoning_format
        has_tokens = None not in map(tokenizer.added_token, fmt.tags)
        return fmt.is_in(tokenizer.tool_template) and (has_tokens or not (has_format or has_strict))

    def _callable_functions(self) -> list[Function]:
        tools, choice = self.request.tools, self.request.tool_choice
        names = {tool.name for tool in tools}
        if len(names) < len(tools):
            raise RequestError("tools: two have the same name")
        functions = [tool for tool in tools if choice.names is None or tool.name in choice.names]
        if not names.issuperset(choice.names or ()) or (
            choice.mode == "required" and not functions
        ):
            raise RequestError("tool_choice asks for a tool that is not among the tools")
        return [] if choice.mode == "none" else functions


def _argument_schema(function: Function, is_enforced: bool) -> dict[str, Any]:
    if not is_enforced:
        return {"type": "object"}
    return {"type": "object"} | (function.parameters or {"additionalProperties": False})
