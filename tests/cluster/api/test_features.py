"""Each request feature through Serve's proxy and the `openai` client, with speculation on."""

import http.client
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pydantic
import pytest

from tests.support import tiny
from tests.support.servers import wait_until

pytestmark = pytest.mark.xdist_group("api")
HELLO = [{"role": "user", "content": "Hello"}]
END_THINK = 258
DIGITS = {"type": "integer", "minimum": 0, "maximum": 9999}
SCHEMA = {
    "type": "object",
    "properties": {"a": DIGITS, "b": {"type": "string", "maxLength": 4}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "thing", "schema": SCHEMA}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("f", "g")
]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
# The tiny model would write white space wherever JSON allows it.
TERSE = dict.fromkeys(["220", "198", "197", "201"], -100)


def chat(server, **fields):
    return server.client.chat.completions.create(model="tiny", messages=HELLO, **fields)


def complete(server, prompt="Hi", **fields):
    return server.client.completions.create(model="tiny", prompt=prompt, **fields)


def events(text):
    *lines, done = text.strip().split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def test_penalties_bias_and_min_tokens(server, plain):
    shared = {
        "frequency_penalty": 0.5,
        "presence_penalty": -0.3,
        "logit_bias": {"256": 100, "9": 3},
    }
    extra = {"repetition_penalty": 1.2, "min_p": 0.02}
    reply = complete(server, seed=4, max_tokens=50, **shared, extra_body=extra | {"min_tokens": 30})
    expected = plain.generate("Hi", shared | extra | {"sampling_seed": 4, "min_new_tokens": 30})
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected["text"], "stop")
    assert reply.usage.completion_tokens == 31


def test_a_stop_string_waits_for_min_tokens_and_can_be_kept(server):
    def ask(**extra):
        fields = {"logit_bias": {"64": 100}, "stop": "aa", "extra_body": extra}  # 64 is "a"
        return complete(server, **fields).choices[0].text

    assert ask() == ""
    assert ask(include_stop_str_in_output=True) == "aa"
    for either in (False, True):  # a client may send its own default for the other name
        assert ask(include_stop_str_in_output=either, no_stop_trim=not either) == "aa"
    assert ask(min_tokens=6, no_stop_trim=True) in ("a" * 7, "a" * 8)


def test_chat_logprobs_whole_and_streamed(server, plain):
    fields = {"seed": 1, "max_tokens": 40, "logprobs": True, "top_logprobs": 5}
    fields["extra_body"] = {"ignore_eos": True}
    params = {"sampling_seed": 1, "max_new_tokens": 40, "ignore_eos": True}
    expected = plain.chat(HELLO, params, return_logprob=True, top_logprobs_num=5)["meta_info"]
    chunks = chat(server, stream=True, **fields)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    for entries in (streamed, chat(server, **fields).choices[0].logprobs.content):
        assert [entry.logprob for entry in entries] == pytest.approx(
            [value for value, _, _ in expected["output_token_logprobs"]], abs=2e-4
        )
        assert [top.logprob for entry in entries for top in entry.top_logprobs] == pytest.approx(
            [value for row in expected["output_top_logprobs"] for value, _, _ in row], abs=2e-4
        )


def test_echo_with_logprobs(server, plain):
    prompt, fields = "aé b", {"echo": True, "logprobs": 2, "temperature": 0, "max_tokens": 6}
    meta = plain.generate(
        prompt, {"temperature": 0, "max_new_tokens": 6}, return_logprob=True, logprob_start_len=0
    )["meta_info"]
    expected = [v for v, _, _ in meta["input_token_logprobs"] + meta["output_token_logprobs"]]
    choice = complete(server, prompt, **fields).choices[0]
    assert choice.text.startswith(prompt)
    assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=2e-4)
    assert choice.logprobs.tokens[:5] == ["a", "bytes:\\xc3", "bytes:\\xa9", " ", "b"]
    assert choice.logprobs.text_offset[:6] == [0, 1, 1, 2, 3, 4]
    assert [top and len(top) for top in choice.logprobs.top_logprobs[::5]] == [None, 2, 2]

    chunks = [chunk.choices[0] for chunk in complete(server, prompt, stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [token for c in chunks for token in c.logprobs.tokens] == choice.logprobs.tokens
    scored = complete(server, [64, 65], echo=True, logprobs=0, max_tokens=0).choices[0]
    assert (scored.text, scored.logprobs.tokens) == ("ab", ["a", "b"])
    assert (
        complete(server, max_tokens=1, extra_body={"logprobs": False}).choices[0].logprobs is None
    )


def test_100_of_100_outputs_fit_a_schema(server):
    before = server.info()
    fields = {"response_format": FORMAT, "logit_bias": TERSE, "extra_body": NO_THINKING}
    choices = [c for seed in (0, 50) for c in chat(server, n=50, seed=seed, **fields).choices]
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert len({choice.message.content for choice in choices}) > 90
    tokens, steps = (
        server.info()[n] - before[n] for n in ("num_output_tokens", "num_verify_steps")
    )
    assert tokens - 100 > steps  # some draft tokens were legal, and accepted


def test_the_clients_own_structured_output(server):
    class Verdict(pydantic.BaseModel):
        is_true: bool

    reply = server.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Verdict, seed=0, extra_body=NO_THINKING
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"response_format": {"type": "json_object"}, "logit_bias": {"92": 100}}, r"\{\}"),
        ({"regex": r"\d{3}"}, "[0-9]{3}"),
        ({"guided_regex": "x{3}"}, "xxx"),
        ({"ebnf": 'root ::= "p" | "q"'}, "p|q"),
        ({"guided_choice": ["red", "green"]}, "red|green"),
        ({"structured_outputs": {"json": {"enum": [7]}}}, "7"),
    ],
)
def test_each_spelling_of_a_constraint(server, fields, pattern):
    choice = complete(server, extra_body=fields).choices[0]
    assert re.fullmatch(pattern, choice.text)
    assert choice.finish_reason == "stop"


def test_reasoning_that_ends_within_a_step_before_a_schema(server):
    extra = {"chat_template_kwargs": {"enable_thinking": True}, "return_runs": True}
    fields = {"response_format": FORMAT, "seed": 0, "n": 12, "max_tokens": 300}
    fields["logit_bias"] = TERSE | {str(END_THINK): 5}
    choices = chat(server, **fields, extra_body=extra).choices
    undrafted = chat(server, **fields, extra_body=extra | {"speculative": False}).choices
    assert [choice.message for choice in choices] == [choice.message for choice in undrafted]
    assert {run["tokens"] for choice in undrafted for run in choice.runs} == {1}
    for choice in choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert any(getattr(choice.message, "reasoning_content", "") for choice in choices)
    assert any(re.search(".</think>|</think>.", run["text"]) for c in choices for run in c.runs)

    joined = chat(server, **fields, extra_body=extra | {"separate_reasoning": False}).choices[0]
    assert joined.message.content.endswith("</think>" + choices[0].message.content)


def calls_of(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


def test_required_tool_calls_whole_and_streamed(server):
    fields = {"tools": TOOLS, "tool_choice": "required", "seed": 1, "n": 8, "max_tokens": 900}
    fields["logit_bias"] = TERSE | {str(END_THINK): 6, "198": 0}
    fields["extra_body"] = {"chat_template_kwargs": {"enable_thinking": True}}
    choices = chat(server, **fields).choices
    with server.client.chat.completions.stream(model="tiny", messages=HELLO, **fields) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    finished = [choice for choice in choices if choice.finish_reason == "tool_calls"]
    assert max(len(choice.message.tool_calls) for choice in finished) > 1
    for choice in finished:
        assert choice.message.content is None
        for _, arguments in calls_of(choice.message):
            jsonschema.validate(json.loads(arguments), SCHEMA)
    for whole, pieces in zip(choices, streamed, strict=True):
        assert (calls_of(whole.message), whole.finish_reason) == (
            calls_of(pieces.message),
            pieces.finish_reason,
        )


def test_a_named_tool_and_none(server):
    named = {"type": "function", "function": {"name": "g"}}
    reply = chat(server, tools=TOOLS, tool_choice=named, n=3, seed=0, extra_body=NO_THINKING)
    assert [[name for name, _ in calls_of(c.message)] for c in reply.choices] == [["g"]] * 3
    hidden, without = (
        chat(server, max_tokens=9, seed=0, **fields)
        for fields in ({"tools": TOOLS, "tool_choice": "none"}, {})
    )
    assert hidden.choices == without.choices
    assert chat(server, max_tokens=1, tools=TOOLS).usage.prompt_tokens > hidden.usage.prompt_tokens


def test_generate_in_a_batch_with_choices_ids_and_logprobs(server, plain):
    body = {
        "input_ids": tiny.prompts(5, 9),
        "sampling_params": [{"sampling_seed": 1, "max_new_tokens": 9, "n": n} for n in (2, 1)],
        "return_logprob": [True, False],
        "token_ids_logprob": [[3], None],
        "return_hidden_states": True,
    }
    expected = plain.generate(**body)
    _, results = server.call("/generate", body | {"rid": ["x", "y"]})
    assert [r["meta_info"]["id"] for r in results] == ["x", "x", "y"]
    streamed = events(server.call("/generate", body | {"stream": True})[1])
    lasts = {event["index"]: event for event in streamed}
    for index, reference in enumerate(expected):
        for result in (results[index], lasts[index]):
            assert result["output_ids"] == reference["output_ids"]
            assert result["meta_info"].keys() == reference["meta_info"].keys()
            assert len(result["meta_info"]["hidden_states"]) == len(result["output_ids"])
    assert "output_token_ids_logprobs" in lasts[1]["meta_info"]
    assert "output_token_logprobs" not in lasts[2]["meta_info"]


def test_a_stream_of_everything_so_far_stays_linear(server):
    params = {"max_new_tokens": 600, "ignore_eos": True, "speculative": False}
    body = {"text": "a", "sampling_params": params, "stream": True}
    lengths = [len(event["output_ids"]) for event in events(server.call("/generate", body)[1])]
    assert lengths[-1] == 600
    assert sum(lengths) <= 66 * 600


def test_abort_by_id_and_all(server):
    endless = {"text": "a", "sampling_params": {"max_new_tokens": None, "ignore_eos": True}}
    with ThreadPoolExecutor() as pool:
        first, second = (pool.submit(server.call, "/generate", endless | {"rid": r}) for r in "ab")
        third = pool.submit(chat, server, extra_body={"ignore_eos": True, "rid": "c"})
        wait_until(lambda: server.info()["requests"]["running"] == 3)
        assert server.call("/abort_request", {"rid": "a"})[0] == 200
        assert first.result()[1]["meta_info"]["finish_reason"]["type"] == "abort"
        wait_until(lambda: server.info()["requests"]["running"] == 2)
        assert server.call("/health_generate")[0] == 200
        server.call("/abort_request", {"abort_all": True})
    assert second.result()[1]["meta_info"]["finish_reason"]["type"] == "abort"
    assert (third.result().id, third.result().choices[0].finish_reason) == ("c", "abort")
    wait_until(lambda: server.info()["pages"]["held"] == 0)


def test_flush_cache_and_the_routes_that_describe(server, thinker):
    def num_cached():
        body = {"input_ids": tiny.prompts(70, seed=5)[0], "sampling_params": {"max_new_tokens": 1}}
        return server.call("/generate", body)[1]["meta_info"]["cached_tokens"]

    assert [num_cached(), num_cached()] == [0, 68]
    assert server.call("/flush_cache", b"")[0] == 200
    assert server.info()["pages"]["free"] == server.info()["pages"]["total"]
    assert num_cached() == 0
    assert (server.call("/reset_prefix_cache", b"")[0], num_cached()) == (200, 0)
    assert server.call("/health_generate")[0] == 200
    assert server.call("/get_model_info") == server.call("/model_info")
    assert server.call("/model_info")[1]["model_path"] == str(thinker)
    assert server.call("/get_server_info")[1]["served_model_name"] == "tiny"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"logit_bias": {"260": 1}}, "logit_bias"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"min_tokens": 9, "max_tokens": 8}, r"min_new_tokens \(min_tokens\)"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logprobs": True, "top_logprobs": 128, "n": 8}, "values"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": FORMAT, "regex": "a"}, "only one"),
        ({"guided_json": {"type": "nothing"}}, "nothing"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "same name"),
        ({"tools": [{"type": "web_search"}]}, "tools"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"chat_template_kwargs": {"probe": True}}, "unsafe"),
        ({"stop_token_ids": [1] * 1025}, "stop_token_ids"),
        ({"prompt_logprobs": 1}, "prompt_logprobs cannot be streamed"),
        ({"messages": HELLO * 40_000}, "prompt is too long"),
        ({"n": 129}, "n: "),
        ({"stop": list(map(str, range(65)))}, "stop"),
        ({"rid": "a\nb"}, "rid"),
        ({"use_beam_search": True}, "use_beam_search"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_named(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(server, stream=True, extra_body=fields)


def test_tools_that_the_template_would_drop_are_refused(server):
    with pytest.raises(openai.BadRequestError, match="leaves them out of the prompt"):
        chat(server, tools=TOOLS, extra_body={"chat_template_kwargs": {"is_blind": True}})


def test_a_client_that_does_not_read_holds_nothing_and_loses_nothing(server):
    body = {"prompt": "Hi", "max_tokens": 600, "ignore_eos": True, "logprobs": 100, "stream": True}
    before = server.info()["num_output_tokens"]
    with server.send("/v1/completions", body) as connection:
        wait_until(lambda: server.info()["num_output_tokens"] == before + 600, 120)
        assert server.info()["pages"]["held"] == 0
        response = http.client.HTTPResponse(connection)
        response.begin()
        chunks = events(response.read().decode())
    assert sum(len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks) == 600


def test_an_echo_has_special_tokens_and_stop_tokens_in_their_places(server):
    fields = {"echo": True, "logprobs": 0, "max_tokens": 0, "extra_body": {"stop_token_ids": [65]}}
    for prompt in ("<|end|>abc", [tiny.EOS, 64, 65, 66]):
        choice = complete(server, prompt, **fields).choices[0]
        assert (choice.text, choice.logprobs.text_offset) == ("<|end|>abc", [0, 7, 8, 9])


@pytest.mark.parametrize(("stop", "reason"), [('"b"', "stop"), ("</tool_call>", "tool_calls")])
def test_a_call_that_a_stop_string_cuts_short_is_not_called_finished(server, stop, reason):
    fields = {"tools": TOOLS, "tool_choice": "required", "seed": 0, "extra_body": NO_THINKING}
    assert chat(server, stop=stop, **fields).choices[0].finish_reason == reason


def test_other_servers_fields_that_ask_for_nothing(server):
    ignored = {
        "priority": 0,
        "echo": False,
        "length_penalty": 1.0,
        "bad_words": [],
        "request_id": "a",
    }
    assert chat(server, max_tokens=1, extra_body=ignored | {"add_special_tokens": False}).choices
    assert complete(server, max_tokens=1, extra_body=ignored | {"add_special_tokens": True}).choices
