"""Formats whose tags are special tokens are recognized from the template, with no flag."""

import functools
from types import SimpleNamespace

import pytest

from outrider.cluster.api.chat.preprocess import ChatPreprocessor
from outrider.cluster.api.openai.protocol import ChatBody
from outrider.cluster.api.openai.serving import ChatWriter
from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.cluster.frontend.tokenizer import Tokenizer
from outrider.cluster.ipc.messages import EngineCoreOutput
from outrider.configs.engine import resolve
from outrider.configs.errors import RequestError
from outrider.configs.settings import Settings
from outrider.workers.model_loader import detect_hardware
from tests.support import tiny
from tests.support.grammars import TAGS, VOCAB_SIZE, Grammars
from tests.support.tool_calls import FORMATS, written_call

# A thought, and what comes before an answer.
THOUGHTS = {
    "mistral": ("[THINK]So final[/THINK]", ""),
    "gemma4": ("<|channel>thought\nSo final\n<channel|>", ""),
    "gpt-oss": (
        "<|channel|>analysis<|message|>So final<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
}
TAGS_SCHEMA = {"properties": {"tags": {"type": "array", "uniqueItems": True}}}


@pytest.fixture(scope="module")
def reply(target, tmp_path_factory):
    """The response to a request whose model writes `text`."""
    fields = {"vocab_size": VOCAB_SIZE, "eos_token_id": []}  # the tokenizer has its own
    folder = tiny.edited_copy(target, tmp_path_factory.mktemp("formats"), **fields)
    (folder / "generation_config.json").unlink()
    Grammars(folder, TAGS)

    @functools.cache
    def frontend(name):
        signs = "".join(THOUGHTS[name]) + written_call(FORMATS[name], "f")
        template = f"{{# {signs} #}}{{{{ tools }}}}{{{{ messages }}}}"
        settings = Settings.parse({"model_path": str(folder), "chat_template": template})
        config = resolve(settings, detect_hardware())
        return config, InputProcessor(config, Tokenizer.of(config), SimpleNamespace(max_length=999))

    def reply(name, text, **fields):
        config, processor = frontend(name)
        body = ChatBody(messages=[{"role": "user", "content": "Hi"}], **fields)
        (reply,) = ChatPreprocessor(config, body.chat_request()).preprocess(processor)
        tokens = [*processor.tokenizer.encode(text), *processor.tokenizer.eos_token_ids]
        reply.state.extend(EngineCoreOutput(reply.state.id, tokens, "stop", 0, 0))
        (choice,) = ChatWriter(body, [reply], "tiny").whole()["choices"]
        return choice["message"], reply.state

    return reply


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_thought_is_separated_and_spared_by_stop_strings(reply, name):
    message, _ = reply(name, "".join(THOUGHTS[name]) + "The final word", stop="final")
    assert (message["reasoning_content"], message["content"]) == ("So final", "The ")


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_call_after_a_thought(reply, name):
    text = THOUGHTS[name][0] + written_call(FORMATS[name], "f", a="b")
    message, _ = reply(name, text, tools=[{"function": {"name": "f"}}])
    assert (message["reasoning_content"], message["content"]) == ("So final", None)
    assert [call["function"] for call in message["tool_calls"]] == [
        {"name": "f", "arguments": '{"a": "b"}'}
    ]


@pytest.mark.parametrize("subject", ["tool f", "json_schema"])
def test_strict_reaches_the_grammar(reply, subject):
    def fields(strict):
        if subject == "json_schema":
            schema = {"name": "s", "schema": TAGS_SCHEMA, "strict": strict}
            return {"response_format": {"type": "json_schema", "json_schema": schema}}
        function = {"name": "f", "parameters": TAGS_SCHEMA, "strict": strict}
        return {"tools": [{"function": function}], "tool_choice": "required"}

    _, state = reply("gemma4", "", **fields(False))
    assert state.not_enforced == (f"{subject}: uniqueItems at /properties/tags",)
    with pytest.raises(RequestError, match=f"{subject} is strict"):
        reply("gemma4", "", **fields(True))
