"""How each family of models writes its tool calls, and the names of `--tool-call-parser`."""

import re
from dataclasses import dataclass, replace

AUTO = "auto"  # as a parser's name: whichever the chat template shows


@dataclass(frozen=True)
class ParameterTags:
    """The fixed text around each argument, in a format that writes a string as raw text."""

    before_key: str
    after_key: str
    after_value: str

    @property
    def is_on_own_lines(self) -> bool:
        return self.after_key.endswith("\n")


@dataclass(frozen=True)
class ToolFormat:
    """The fixed text around a message's tool calls, in the order in which it is written."""

    start: str  # before the first call
    before_name: str
    after_name: str
    after_arguments: str
    separator: str | None  # between calls. None if a message has only one
    end: str  # after the last call
    tags: tuple[str, ...]  # each may be one special token
    after_start: str = ""
    # A marker and a regex, for an id that the model writes between the name and `after_name`.
    call_id: tuple[str, str] | None = None
    # With neither of these, the arguments are a JSON object.
    parameters: ParameterTags | None = None
    quote: str | None = None  # around a string, in an object that is like JSON but has bare keys

    @property
    def has_json_arguments(self) -> bool:
        return not (self.parameters or self.quote)

    @property
    def is_json(self) -> bool:
        """Whether the name and the arguments are the fields of one object."""
        return self.before_name.endswith('"name": "')


HERMES = ToolFormat(
    start="<tool_call>",
    before_name='\n{"name": "',
    after_name='", "arguments": ',
    after_arguments="}\n</tool_call>",
    separator="\n<tool_call>",
    end="",
    tags=("<tool_call>", "</tool_call>"),
)
# Its start tag is optional at the beginning of a message.
LLAMA3 = ToolFormat(
    "<|python_tag|>", '{"name": "', '", "parameters": ', "}", "; ", "", ("<|python_tag|>",)
)

QWEN_XML = replace(
    HERMES,
    before_name="\n<function=",
    after_name=">\n",
    after_arguments="</function>\n</tool_call>",
    parameters=ParameterTags("<parameter=", ">\n", "\n</parameter>\n"),
)
GLM45 = replace(
    HERMES,
    before_name="",
    after_name="\n",
    after_arguments="</tool_call>",
    tags=(*HERMES.tags, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    parameters=ParameterTags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n"),
)
GLM47 = replace(
    GLM45,
    after_name="",
    separator="<tool_call>",
    parameters=ParameterTags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
)

_BAR, _GAP = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_DEEPSEEK_TAGS = _CALLS, _CALL, _SEP, _END_CALL, _END_CALLS = tuple(
    f"<{_BAR}tool{_GAP}{words.replace(' ', _GAP)}{_BAR}>"
    for words in ("calls begin", "call begin", "sep", "call end", "calls end")
)
DEEPSEEK_V3 = ToolFormat(
    start=_CALLS,
    before_name=f"{_CALL}function{_SEP}",
    after_name="\n```json\n",
    after_arguments=f"\n```{_END_CALL}",
    separator="\n",
    end=_END_CALLS,
    tags=_DEEPSEEK_TAGS,
)
DEEPSEEK_V31 = ToolFormat(_CALLS, _CALL, _SEP, _END_CALL, "", _END_CALLS, _DEEPSEEK_TAGS)

KIMI_K2 = ToolFormat(
    start="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>functions.",
    after_name="<|tool_call_argument_begin|>",
    after_arguments="<|tool_call_end|>",
    separator="",
    end="<|tool_calls_section_end|>",
    tags=(
        *("<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>"),
        *("<|tool_call_end|>", "<|tool_calls_section_end|>"),
    ),
    call_id=(":", "[0-9]{1,6}"),
)
MINIMAX_M2 = ToolFormat(
    start="<minimax:tool_call>",
    before_name='\n<invoke name="',
    after_name='">\n',
    after_arguments="</invoke>",
    separator="",
    end="\n</minimax:tool_call>",
    tags=("<minimax:tool_call>", "</minimax:tool_call>"),
    parameters=ParameterTags('<parameter name="', '">', "</parameter>\n"),
)

MISTRAL = ToolFormat(
    start="[TOOL_CALLS]",
    before_name="",
    after_name="[ARGS]",
    after_arguments="",
    separator="[TOOL_CALLS]",
    end="",
    tags=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    call_id=("[CALL_ID]", "[A-Za-z0-9]{9}"),
)
# Before version 11 of Mistral's tokenizer, the calls are a JSON list.
MISTRAL_LIST = ToolFormat(
    "[TOOL_CALLS]", '{"name": "', '", "arguments": ', "}", ", ", "]", ("[TOOL_CALLS]",), "["
)
NEMOTRON_JSON = replace(
    MISTRAL_LIST, start="<TOOLCALL>", end="]</TOOLCALL>", tags=("<TOOLCALL>", "</TOOLCALL>")
)

GEMMA4 = ToolFormat(
    start="<|tool_call>",
    before_name="call:",
    after_name="",
    after_arguments="<tool_call|>",
    separator="<|tool_call>",
    end="",
    tags=("<|tool_call>", "<tool_call|>", '<|"|>'),
    quote='<|"|>',
)
# This is the header that a grammar asks for. The parser reads any header of a harmony message.
HARMONY = ToolFormat(
    start="<|channel|>",
    before_name="commentary to=functions.",
    after_name=" <|constrain|>json<|message|>",
    after_arguments="",
    separator=None,  # `<|call|>` follows, which is an end token
    end="",
    tags=("<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|start|>"),
)

# By SGLang's and vLLM's names.
TOOL_FORMATS = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), HERMES),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), QWEN_XML),
    **dict.fromkeys(("glm", "glm45"), GLM45),
    "glm47": GLM47,
    **dict.fromkeys(("llama3", "llama3_json"), LLAMA3),
    **dict.fromkeys(("deepseekv3", "deepseek_v3"), DEEPSEEK_V3),
    **dict.fromkeys(("deepseekv31", "deepseek_v31"), DEEPSEEK_V31),
    "kimi_k2": KIMI_K2,
    **dict.fromkeys(("minimax_m2", "minimax-m2"), MINIMAX_M2),
    "mistral": MISTRAL,
    "nemotron_json": NEMOTRON_JSON,
    "gemma4": GEMMA4,
    **dict.fromkeys(("gpt-oss", "openai"), HARMONY),
}
TOOL_CALL_PARSERS = (*TOOL_FORMATS, AUTO)

# What a chat template has if it writes earlier calls in a format. The first that fits is taken.
_SIGNS = (
    (DEEPSEEK_V3, _CALLS, "```json"),
    (DEEPSEEK_V31, _CALLS),
    (KIMI_K2, KIMI_K2.start),
    (MINIMAX_M2, MINIMAX_M2.start),
    (MISTRAL, MISTRAL.start, MISTRAL.after_name),
    (MISTRAL_LIST, MISTRAL.start),
    (NEMOTRON_JSON, NEMOTRON_JSON.start),
    (GEMMA4, GEMMA4.start),
    (HARMONY, "<|channel|>commentary"),
    (GLM47, HERMES.start, "</arg_key><arg_value>"),
    (GLM45, HERMES.start, "<arg_key>"),
    (QWEN_XML, HERMES.start, "<function="),
    (HERMES, HERMES.start),
    (LLAMA3, '"parameters": '),
)


def detect_tool_format(template: str) -> ToolFormat | None:
    return next((fmt for fmt, *signs in _SIGNS if all(s in template for s in signs)), None)


def reads_tools(template: str) -> bool:
    """If a template does not, Outrider describes the tools in a message."""
    return bool(re.search(r"\btools\b", template))


def find_tool_format(parser: str | None, template: str) -> ToolFormat | None:
    """The format that `--tool-call-parser` names, or else the template's."""
    detected = detect_tool_format(template)
    if not reads_tools(template):  # then it is the one that our own description asks for
        return detected if detected and detected.has_json_arguments else HERMES
    named = TOOL_FORMATS.get(parser or AUTO, detected)
    return MISTRAL_LIST if named is MISTRAL and detected is MISTRAL_LIST else named
