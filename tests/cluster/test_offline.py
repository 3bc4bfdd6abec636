"""`Engine` in a data pipeline: arrays, template arguments, bad rows and streams."""

import numpy as np
import pytest

from outrider.configs.errors import OutriderError, RequestError
from tests.support import tiny
from tests.support.engines import GREEDY, coordinator_of, make_engine, output_ids

SHORT = GREEDY | {"max_new_tokens": 6}
TEMPLATE = "{{ greeting }}{{ tools[0].function.name if tools }}" + tiny.CHAT_TEMPLATE
HI, HELLO = ({"role": "user", "content": text} for text in ("Hi", "Hello"))
ANSWER = {"role": "assistant", "content": "Well"}


@pytest.fixture(scope="module")
def engine(target, tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "own.jinja"
    path.write_text(TEMPLATE)
    return make_engine(target, chat_template=str(path), page_size=4)


def column(*rows):
    """An array of objects, as Ray Data and pandas give for rows of different lengths."""
    array = np.empty(len(rows), object)
    for index, row in enumerate(rows):
        array[index] = row
    return array


def test_arrays_are_taken_as_lists(engine):
    def same(method, name, array, rows):
        params = column(SHORT | {"max_new_tokens": np.int64(2), "stop": np.array(["ab"])}, SHORT)
        results = method(**{name: array}, sampling_params=params, return_logprob=np.array([1, 0]))
        expected = method(**{name: rows}, sampling_params=[SHORT | {"max_new_tokens": 2}, SHORT])
        assert output_ids(results) == output_ids(expected)
        assert ["output_token_logprobs" in r["meta_info"] for r in results] == [True, False]

    same(engine.generate, "prompt", np.array(["a", "bc"]), ["a", "bc"])
    same(engine.generate, "prompt", column("a", "bc"), ["a", "bc"])
    same(engine.generate, "input_ids", column(np.array([1]), np.array([2, 3])), [[1], [2, 3]])
    parts = HELLO | {"content": column({"type": "text", "text": "Hello"}), "tool_calls": None}
    chats = column(column(HI, ANSWER, parts), column(HELLO))
    same(engine.chat, "messages", chats, [[HI, ANSWER, HELLO], [HELLO]])
    same(engine.chat, "messages", np.array([[HI], [HELLO]]), [[HI], [HELLO]])
    assert engine.generate(np.array([], str)) == engine.chat(column()) == []
    assert engine.generate(input_ids=np.zeros((0, 3), int)) == []


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ({}, "<u>Hi<|end|><a>Well<|end|><a>"),
        ({"chat_template_kwargs": {"greeting": "Yo"}}, "Yo<u>Hi<|end|><a>Well<|end|><a>"),
        ({"tools": [{"function": {"name": "f"}}]}, "f<u>Hi<|end|><a>Well<|end|><a>"),
        ({"add_generation_prompt": False}, "<u>Hi<|end|><a>Well<|end|>"),
        ({"continue_final_message": True}, "<u>Hi<|end|><a>Well"),
    ],
    ids=range(5),
)
def test_template_arguments(engine, options, prompt):
    asked = {"return_logprob": True, "logprob_start_len": 0, "return_text_in_logprobs": True}
    info = engine.chat([HI, ANSWER], {"max_new_tokens": 0}, **options, **asked)["meta_info"]
    assert "".join(text for _, _, text in info["input_token_logprobs"]) == prompt


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("generate", {"prompt": ["a", "b", ""]}, "row 2: the prompt is empty"),
        ("generate", {"prompt": column("a", None)}, "row 1: a prompt must be text"),
        ("generate", {"prompt": ["a", "b" * 600], "stream": True}, "row 1: prompt is too long"),
        ("generate", {"input_ids": [[1], [999]]}, "row 1: the prompt holds 999"),
        ("generate", {"input_ids": [None, [1]]}, "row 0: input_ids must be"),
        ("generate", {"input_ids": [[1], None]}, "row 1: input_ids must be"),
        ("generate", {"prompt": ["a", "b"], "sampling_params": [{}, {"n": 0}]}, "row 1: n: "),
        ("generate", {"prompt": ["a", "b"], "top_logprobs_num": [0, -1]}, "row 1: top_logprobs"),
        ("generate", {"prompt": ["a", "b"], "sampling_params": {"n": 0}}, "n: "),
        ("generate", {"prompt": ["a", "b"], "no_such": 1}, "no_such: "),
        ("generate", {"prompt": ""}, "the prompt is empty"),
        ("chat", {"messages": [[HI], [{"role": "cat"}]]}, "row 1: messages.0.role"),
        ("chat", {"messages": [None, [HI]]}, "row 0: messages"),
        ("chat", {"messages": [HI], "chat_template_kwargs": [{}]}, "chat_template_kwargs must"),
        ("chat", {"messages": [HI], "tools": {"function": {"name": "f"}}}, "tools must"),
        ("chat", {"messages": [[HI]], "tools": [[{"function": {"name": "f"}}]]}, "tools must"),
    ],
    ids=range(16),
)
def test_an_error_names_the_row_that_caused_it(engine, method, arguments, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        getattr(engine, method)(**arguments)


def test_a_stream_grows_to_the_whole_results(engine):
    events = list(engine.generate(["a", "b"], SHORT, stream=True))
    for index, whole in enumerate(engine.generate(["a", "b"], SHORT)):
        own = [event for event in events if event["index"] == index]
        assert output_ids(own) == [whole["output_ids"][:count] for count in range(1, 7)]
        assert [bool(event["meta_info"]["finish_reason"]) for event in own] == [False] * 5 + [True]
        assert own[-1]["text"] == whole["text"]
    *_, last = engine.chat([HI], SHORT, stream=True)
    assert last.keys() == {"text", "output_ids", "meta_info"}


def test_a_later_call_ends_an_unfinished_stream_and_keeps_the_prefix_cache(engine):
    stream = engine.generate("left halfway", GREEDY | {"max_new_tokens": 400}, stream=True)
    assert len(next(stream)["output_ids"]) == 1
    num_steps = coordinator_of(engine).num_steps
    assert engine.generate("left halfway", SHORT)["meta_info"]["cached_tokens"] == 8
    assert coordinator_of(engine).num_steps < num_steps + 10
    assert coordinator_of(engine).pages().held == 0
    with pytest.raises(OutriderError, match="ended by a later call"):
        next(stream)
