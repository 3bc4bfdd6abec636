"""How each family of models marks its reasoning, and the names that `--reasoning-parser` takes."""

from dataclasses import dataclass

from outrider.configs.text.tool_formats import AUTO, HARMONY


@dataclass(frozen=True)
class ReasoningFormat:
    start: str
    end: str  # one token
    tags: tuple[str, ...]  # each may be one special token. The first begins `start`
    # Special tokens are left out of a text, so a client could not find the thought by itself.
    is_always_parsed: bool = True
    after_end: str = ""
    before_answer: str = ""

    def is_in(self, template: str) -> bool:
        return self.start in template or self.end in template


THINK_TAGS = ReasoningFormat("<think>", "</think>", ("<think>", "</think>"), is_always_parsed=False)
MISTRAL_THINK = ReasoningFormat("[THINK]", "[/THINK]", ("[THINK]", "[/THINK]"))
GEMMA4_CHANNEL = ReasoningFormat("<|channel>thought", "<channel|>", ("<|channel>", "<channel|>"))
HARMONY_CHANNELS = ReasoningFormat(
    start="<|channel|>analysis<|message|>",
    end="<|end|>",
    tags=HARMONY.tags,
    after_end="<|start|>assistant",
    before_answer="<|channel|>final<|message|>",
)

_THINK_TAGS_NAMES = (
    *("qwen3", "qwen3-thinking", "deepseek-r1", "deepseek_r1", "deepseek-v3", "deepseek_v3"),
    *("glm45", "glm47", "kimi_k2", "minimax", "minimax_m2", "nemotron_v3", "nemotron_3", "nano_v3"),
)
# By SGLang's and vLLM's names.
REASONING_FORMATS = dict.fromkeys(_THINK_TAGS_NAMES, THINK_TAGS) | {
    "mistral": MISTRAL_THINK,
    "gemma4": GEMMA4_CHANNEL,
    "gpt-oss": HARMONY_CHANNELS,
    "openai_gptoss": HARMONY_CHANNELS,
}
REASONING_PARSERS = (*REASONING_FORMATS, AUTO)


def find_reasoning_format(parser: str | None, template: str) -> ReasoningFormat:
    """The format that `--reasoning-parser` names, or else the template's, or else `<think>`."""
    if parser in REASONING_FORMATS:
        return REASONING_FORMATS[parser]
    if HARMONY_CHANNELS.before_answer in template:  # other families have an `<|end|>` too
        return HARMONY_CHANNELS
    return next((fmt for fmt in (GEMMA4_CHANNEL, MISTRAL_THINK) if fmt.is_in(template)), THINK_TAGS)
