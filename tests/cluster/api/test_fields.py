"""What the fields of chat completions and completions ask of the engine, and what comes back."""

import openai
import pytest

from tests.support import tiny
from tests.support.scripted_api import CONTEXT, written_call

pytestmark = pytest.mark.xdist_group("api")
HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": name}} for name in ("first", "second")]
ABC = [64, 65, 66]


def chat(scripted, text="", **fields):
    scripted.will_write(text)
    return scripted.openai.chat.completions.create(model="tiny", messages=HI, **fields)


def complete(scripted, prompt, text="", **fields):
    scripted.will_write(text)
    return scripted.openai.completions.create(model="tiny", prompt=prompt, **fields)


def test_reasoning_effort_reaches_the_template_and_reasoning_is_counted(scripted):
    usage = chat(scripted, "So.</think>Yes", reasoning_effort="high").usage
    assert scripted.prompt == "[effort high][user]Hi[assistant]<think>"
    assert (usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens) == (8, 4)
    chat(scripted, reasoning_effort="none")
    assert scripted.prompt.endswith("<think></think>")
    chat(scripted, extra_body={"thinking_token_budget": 9})
    assert scripted.request.thinking_budget.num_tokens == 9


def test_no_effort_ends_a_thought_that_the_template_opens(scripted):
    kwargs = {"chat_template_kwargs": {"enable_thinking": True}}
    chat(scripted, reasoning_effort="none", extra_body=kwargs)
    assert scripted.request.thinking_budget.num_tokens == 0


def test_a_prediction_is_counted(scripted):
    parts = [{"type": "text", "text": "abcdefgh"}, {"type": "text", "text": "XYZ"}]
    usage = chat(scripted, "abcdefgh", prediction={"type": "content", "content": parts}).usage
    details = usage.completion_tokens_details
    assert (details.accepted_prediction_tokens, details.rejected_prediction_tokens) == (8, 3)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_leave_the_prompt_as_it_is(scripted, mode):
    chat(scripted, tools=TOOLS)
    prompt = scripted.prompt
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}
    reply = chat(scripted, written_call("second"), tools=TOOLS, tool_choice=choice)
    assert reply.choices[0].message.tool_calls[0].function.name == "second"
    grammar = scripted.request.logits_params.grammar
    assert (scripted.prompt, "first" in grammar, "second" in grammar) == (prompt, False, True)
    with pytest.raises(openai.BadRequestError, match="not among the tools"):
        chat(scripted, tools=TOOLS[:1], tool_choice=choice)


def test_token_ids_whole_and_streamed(scripted):
    extra, output = {"extra_body": {"return_token_ids": True}}, [*ABC, *ABC, tiny.EOS]
    whole = chat(scripted, "abcabc", **extra)
    first, *rest = chunks = list(chat(scripted, "abcabc", stream=True, **extra))
    assert whole.prompt_token_ids == first.prompt_token_ids == scripted.request.prompt
    assert not any(hasattr(chunk, "prompt_token_ids") for chunk in rest)
    assert whole.choices[0].token_ids == output
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == output
    choice = complete(scripted, "abc", "abcabc", **extra).choices[0]
    assert (choice.prompt_token_ids, choice.token_ids) == (ABC, output)


def test_sentinels_and_scheduling_fields(scripted):
    extra = {"top_k": 0, "priority": -3, "cache_salt": "a"}
    chat(scripted, top_p=0, max_tokens=-1, extra_body=extra)
    request = scripted.request
    assert (request.sampling.temperature, request.max_length, request.priority) == (0, CONTEXT, -3)
    scripted.http.post("/generate", json={"text": "a", "priority": 2, "cache_salt": "a"})
    assert scripted.request.priority == 2
    assert scripted.request.cache_salt == request.cache_salt != b""


def test_a_truncated_prompt_is_echoed_as_it_was_run(scripted):
    extra = {"truncate_prompt_tokens": 3, "add_special_tokens": False}
    assert complete(scripted, "abcde", "f", echo=True, extra_body=extra).choices[0].text == "cdef"
    chat(scripted, extra_body=extra)
    assert scripted.prompt == "nt]"


def test_tokenize_and_detokenize(scripted):
    def post(path, **body):
        return scripted.http.post(path, json=body).json()

    assert post("/tokenize", prompt="a c", return_token_strs=True) == {
        "count": 3,
        "max_model_len": CONTEXT,
        "tokens": [64, 220, 66],
        "token_strs": ["a", "Ġ", "c"],
    }
    assert post("/tokenize", prompt="a" * 9 * CONTEXT)["count"] == 9 * CONTEXT
    chat(scripted, tools=TOOLS, reasoning_effort="low")
    tokens = post("/tokenize", messages=HI, tools=TOOLS, reasoning_effort="low")["tokens"]
    assert tokens == scripted.request.prompt
    assert post("/detokenize", tokens=[*ABC, tiny.EOS]) == {"prompt": "abc<|end|>"}
    assert "holds 999" in post("/detokenize", tokens=[999])["error"]["message"]
    assert "either prompt or messages" in post("/tokenize")["error"]["message"]
    info = scripted.http.get("/tokenizer_info").json()
    assert (info["eos_token"], "[assistant]" in info["chat_template"]) == ("<|end|>", True)


UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


@pytest.mark.parametrize("path", ["chat/completions", "completions", "responses"])
def test_a_format_that_cannot_be_enforced_is_reported_or_if_strict_refused(scripted, path):
    def post(**named):
        named |= {"name": "a", "schema": UNIQUE}
        body = {"response_format": {"type": "json_schema", "json_schema": named}}
        body |= {"prompt": "Hi"} if path == "completions" else {"messages": HI}
        if path == "responses":
            body = {"input": "Hi", "text": {"format": {"type": "json_schema"} | named}}
        return scripted.http.post(f"/v1/{path}", json=body).json()

    scripted.will_write("{}")
    (notice,) = post()["not_enforced"]
    assert "uniqueItems" in notice
    assert "uniqueItems" in post(strict=True)["error"]["message"]


def test_a_tool_that_cannot_be_enforced_is_reported_at_the_start_of_a_stream(scripted):
    tools = [{"type": "function", "function": {"name": "f", "parameters": UNIQUE}}]
    first, *rest = chat(
        scripted, written_call("f"), tools=tools, tool_choice="required", stream=True
    )
    assert "uniqueItems" in first.not_enforced[0]
    assert not any(hasattr(chunk, "not_enforced") for chunk in rest)
    body = {"messages": HI, "max_tokens": 9, "tool_choice": {"type": "any"}}
    body["tools"] = [{"name": "f", "input_schema": UNIQUE}]
    start, *_ = scripted.named_events("/v1/messages", body)
    assert start["message"]["not_enforced"] == first.not_enforced
