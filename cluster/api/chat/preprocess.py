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
from outrider.cluster.frontend.structured_output.grammar import ToolCallConstraint
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import RequestError
from outrider.configs.text.tool_formats import END_THINK, THINK, TOOL_FORMATS, detect_tool_format


@dataclass
class ChatPreprocessor:
    config: EngineConfig
    request: ChatRequest
    _reasoning: ReasoningState = "off"
    _separates: bool = False  # whether the reasoning is returned apart from the content
    _tools: ToolParserConfig | None = None

    def preprocess(self, processor: InputProcessor) -> list[ChatReply]:
        """Builds the request of each choice, and the reply that will parse its output."""
        request, tokenizer, functions = (
            self.request,
            processor.tokenizer,
            self._callable_functions(),
        )
        prompt, params, choice = (
            encode_chat(processor, request),
            request.params,
            request.tool_choice,
        )
        tags, constraint = list[str](), None
        if functions:
            name = self.config.settings.tool_call_parser
            fmt = TOOL_FORMATS[name] if name else detect_tool_format(tokenizer.tool_template)
            if fmt is None:
                raise RequestError("tools need a server that was started with --tool-call-parser")
            declared = {f.name: f.parameters or {} for f in functions}
            self._tools = ToolParserConfig(fmt, declared, choice.allows_parallel)
            tags += fmt.tags
            is_required = choice.mode == "required"
            is_restricted = is_required or choice.names is not None
            if is_restricted or params.constraints or any(f.strict for f in functions):
                schemas = {f.name: _argument_schema(f, is_required or f.strict) for f in functions}
                constraint = ToolCallConstraint(fmt, schemas, is_required, choice.allows_parallel)
        has_parser, has_format = (
            bool(self.config.settings.reasoning_parser),
            bool(params.constraints),
        )
        if has_parser or self._template_reasons(tokenizer, has_format, bool(constraint)):
            self._reasoning = processor.reasoning_state(prompt)
        if request.continue_final_message and self._reasoning == "possible":
            self._reasoning = "off"
        # Content that must have a format cannot hold the reasoning too.
        self._separates = request.always_separates or (
            request.separate_reasoning and (has_parser or has_format)
        )
        tags += [THINK, END_THINK] if self._reasoning != "off" else []
        tag_ids = frozenset(t for t in map(tokenizer.added_token, tags) if t is not None)
        output = OutputFormat(self._reasoning, self._separates, constraint, tag_ids)
        states = processor.process_choices(prompt, params, request.return_params, output)
        return [ChatReply(state, self._new_parser()) for state in states]

    def _new_parser(self) -> MessageParser | None:
        """A parser for one choice. None if the whole output is content."""
        if self._tools is None and (self._reasoning == "off" or not self._separates):
            return None
        return MessageParser(self._reasoning, self._tools, self._separates)

    def _template_reasons(self, tokenizer: Tokenizer, has_format: bool, has_strict: bool) -> bool:
        """Without a reasoning parser, whether a grammar or the calls must allow for a thought."""
        is_read = self.request.separate_reasoning if has_format else self._tools
        if not (is_read or self.request.always_separates):
            return False
        has_tokens = None not in map(tokenizer.added_token, (THINK, END_THINK))
        is_in_template = any(tag in tokenizer.tool_template for tag in (THINK, END_THINK))
        return is_in_template and (has_tokens or not (has_format or has_strict))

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
