"""A chat's grammar, parser and stop strings allow for a thought, with or without the flag."""

import functools

import pytest

from outrider.cluster.api.chat.preprocess import ChatPreprocessor
from outrider.cluster.api.openai.protocol import ChatBody
from outrider.cluster.api.openai.serving import ChatWriter
from outrider.cluster.ipc.messages import EngineCoreOutput
from outrider.configs.text.llguidance import compile_grammar, load_ll_tokenizer
from tests.support import tiny
from tests.support.engines import client_of, make_engine

pytestmark = pytest.mark.xdist_group("api")
CALL = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
TOOLS = [{"function": {"name": "f"}}]
THOUGHT = "<think>\nSo.\n</think>\n\n"


@pytest.fixture(scope="module")
def reply(thinker):
    """The choice for a request whose model writes `text`. Any grammar must allow that."""

    @functools.cache
    def client(parser):
        template = str(thinker / "own.jinja")
        engine = make_engine(thinker, chat_template=template, reasoning_parser=parser, device="cpu")
        return client_of(engine)

    def reply(text, parser=None, finish_reason="stop", **fields):
        body = ChatBody(messages=[{"role": "user", "content": "Hi"}], **fields)
        chat = ChatPreprocessor(client(parser).config, body.chat_request())
        (reply,) = chat.preprocess(client(parser).input_processor)
        state = reply.state
        tokens = [*state.tokenizer.encode(text), tiny.EOS]
        if logits_params := state.request.logits_params:
            ll_tokenizer = load_ll_tokenizer(thinker, 260, frozenset({tiny.EOS}))
            matcher = compile_grammar(ll_tokenizer, logits_params.grammar)
            assert matcher.try_consume_tokens(tokens[:-1]) == len(tokens) - 1
        state.extend(EngineCoreOutput(state.id, tokens, finish_reason, 0, 0))
        (choice,) = ChatWriter(body, [reply], "tiny").whole()["choices"]
        message = choice["message"]
        names = [call["function"]["name"] for call in message.get("tool_calls", ())]
        return message.get("reasoning_content"), message["content"], names

    return reply


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [{"function": {"name": "f", "strict": True}}]},
        {"tools": TOOLS, "tool_choice": "required"},
    ],
)
def test_a_grammar_for_calls_lets_the_model_think(reply, fields):
    assert reply(THOUGHT + CALL, **fields) == (None, THOUGHT.strip(), ["f"])
    assert reply(THOUGHT + CALL, "qwen3", **fields) == ("So.", None, ["f"])


@pytest.mark.parametrize("parser", [None, "qwen3"])
def test_content_with_a_format_never_holds_the_thought(reply, parser):
    assert reply(THOUGHT + "yes", parser, regex="yes") == ("So.", "yes", [])


@pytest.mark.parametrize("flags", [{}, {"parser": "qwen3", "separate_reasoning": False}])
def test_a_call_that_a_thought_quotes_is_not_real(reply, flags):
    text = f"<think>Not {CALL}, no.</think>Hello"
    assert reply(text, tools=TOOLS, **flags) == (None, text, [])


def test_a_call_that_ends_an_unclosed_thought_is_real(reply):
    text = f"<think>So.\n{CALL}"
    assert reply(text, "qwen3", tools=TOOLS) == ("So.", None, ["f"])
    assert reply(text, "qwen3", "length", tools=TOOLS) == (f"So.\n{CALL}", "", [])


def test_stop_strings_apply_to_the_answer(reply):
    assert reply(THOUGHT + "a\nb", "qwen3", stop="\n") == ("So.", "a", [])
    assert reply(THOUGHT + "a\nb", None, stop="\n") == (None, "", [])
