"""Checks tool calls against real chat templates.

    python benchmarks/tool_templates.py FOLDER

FOLDER has one folder for each model, with its chat_template.jinja. Each template renders some
calls. The text must parse back to those calls in any chunking, and the reply must reach the
prompt when it is sent again as history.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from outrider.cluster.frontend.parsers.message import MessageParser
from outrider.cluster.frontend.parsers.tool_calls import ToolParserConfig
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.configs.errors import RequestError
from outrider.configs.text.reasoning_formats import find_reasoning_format
from outrider.configs.text.tool_formats import (
    HARMONY,
    LLAMA3,
    TOOL_FORMATS,
    ToolFormat,
    find_tool_format,
)

Call = tuple[str, dict[str, Any]]

TYPES = {"code": "string", "count": "integer", "flag": "boolean", "list": "array", "map": "object"}
PROPERTIES: dict[str, Any] = {key: {"type": name} for key, name in TYPES.items()}
PROPERTIES["list"] |= {"items": {"type": "string"}}
SCHEMAS = {
    "edit-file": {"type": "object", "properties": PROPERTIES, "required": ["code"]},
    "now": {"type": "object", "properties": {}},
}
TOOLS = [{"type": "function", "function": {"name": n, "parameters": s}} for n, s in SCHEMAS.items()]
CODE = '\n  if a < b:\n\tprint("é", \'\\n\', {"k": [1]})  # 서울\n\n'
TAGS = "a </parameter> b </arg_value> c </function> </invoke> </tool_call> ``` <tool_call|> d"
NESTED = {"count": -3, "flag": True, "list": ["it's", ""], "map": {"a": {"b": [1.5, None]}}}
CASES: list[list[Call]] = [
    [("edit-file", {"code": CODE})],
    [("edit-file", {"code": "12"} | NESTED)],
    [("edit-file", {"code": TAGS, "count": 1})],
    [("now", {})],
    [("edit-file", {"code": ""}), ("now", {})],
]
USER = {"role": "user", "content": "Go on"}
END = "</s>"


def save_tokenizer(folder: Path) -> None:
    """One token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: n for n, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    tags = sorted({tag for fmt in TOOL_FORMATS.values() for tag in fmt.tags})
    transformers.TokenizersBackend(
        tokenizer_object=backend, eos_token=END, bos_token="<s>", extra_special_tokens=tags
    ).save_pretrained(folder)


def history(calls: list[Call], content: str = "") -> list[dict[str, Any]]:
    """The reply as the API returns it, and a result for each call."""
    written = [
        {"id": f"call_{n}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": c["id"], "content": "OUTCOME"} for c in written]
    return [USER, {"role": "assistant", "content": content, "tool_calls": written}, *results]


def rendered_calls(tokenizer: Tokenizer, fmt: ToolFormat, calls: list[Call]) -> str:
    """From the start of the calls to the first result, so it ends with some role markers."""
    text = tokenizer.render_chat(history(calls), tools=TOOLS)
    text = text[text.rindex(USER["content"]) : text.index("OUTCOME")]
    if fmt is HARMONY:
        return text[text.index(" to=") : text.index("<|call|>")]
    return text[text.index("{" if fmt is LLAMA3 else fmt.start) :]


def parse(chunks: list[str], fmt: ToolFormat, template: str) -> list[Call]:
    reasoning_format = find_reasoning_format(None, template)
    parser = MessageParser("off", ToolParserConfig(fmt, SCHEMAS), True, reasoning_format)
    calls = list[list[str]]()
    for index, chunk in enumerate(chunks):
        for kind, text in parser.feed(chunk, index == len(chunks) - 1):
            if kind == "call":
                calls.append([text, ""])
            elif kind == "arguments":
                calls[-1][1] += text
    return [(name, json.loads(arguments)) for name, arguments in calls]


def chunkings(text: str) -> list[list[str]]:
    rng, found = random.Random(0), [[text], list(text)]
    for _ in range(50):
        ends = sorted(rng.choices(range(len(text)), k=8))
        found.append([text[a:b] for a, b in zip([0, *ends], [*ends, len(text)], strict=True)])
    return found


def problems(folder: Path, template: str) -> list[str]:
    tokenizer, found = Tokenizer(folder, False, template), []
    if not (fmt := find_tool_format(None, template)):
        return ["its format is not recognized"]
    for number, calls in enumerate(CASES):
        text = rendered_calls(tokenizer, fmt, calls)
        # Some templates take one call in a message, so the first result comes before the second.
        expected = calls if "now" in text else calls[:1]
        if any(parse(chunks, fmt, template) != expected for chunks in chunkings(text)):
            found.append(f"case {number} parses differently")
        prompt = tokenizer.render_chat(history(calls, "PREAMBLE"), tools=TOOLS)
        if "PREAMBLE" not in prompt or prompt.count("OUTCOME") < len(calls):
            found.append(f"case {number} loses text as history")
        elif prompt.index("PREAMBLE") > prompt.index("OUTCOME"):
            found.append(f"case {number} moves text after the result")
    if "edit-file" not in tokenizer.render_chat([USER], tools=TOOLS):
        found.append("the tools are not in the prompt")
    return found


def main(models: Path) -> int:
    paths, num_failed = sorted(models.glob("*/chat_template.jinja")), 0
    with tempfile.TemporaryDirectory() as name:
        save_tokenizer(folder := Path(name))
        for path in paths:
            try:
                found = problems(folder, path.read_text())
            except (RequestError, ValueError) as error:
                found = [str(error)]
            num_failed += bool(found)
            print(f"{path.parent.name}: {'; '.join(found) or 'ok'}")
    print(f"{len(paths) - num_failed} of {len(paths)} templates pass")
    return int(num_failed > 0 or not paths)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
