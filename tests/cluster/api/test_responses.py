"""The Responses protocol, through the `openai` client and against its types."""

import itertools
import json

import openai
import pydantic
import pytest
from fastapi import HTTPException
from openai.types.responses import Response, ResponseStreamEvent

from outrider.cluster.api.response_store import ResponseStore
from outrider.cluster.api.responses.custom_tools import InputDecoder
from outrider.cluster.routing.client import UnavailableError
from tests.support.scripted_api import CONTEXT, written_call

pytestmark = pytest.mark.xdist_group("api")
PATH = "/v1/responses"
EVENTS = pydantic.TypeAdapter(list[ResponseStreamEvent])
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in "fg"]
BUSY = f"<think>So.</think>Let me see.{written_call('f', a='é')}\n{written_call('g')}"


def create(scripted, **fields):
    return scripted.openai.responses.create(model="tiny", **{"input": "Hi"} | fields)


def summary(response):
    return [
        (item.name, item.arguments) if item.type == "function_call" else item.content[0].text
        for item in response.output
    ]


def test_reasoning_text_and_calls_whole_and_streamed(scripted):
    scripted.will_write(BUSY, num_cached=4)
    whole = Response.model_validate(
        scripted.http.post(PATH, json={"input": "Hi", "tools": TOOLS}).json(), strict=True
    )
    with scripted.openai.responses.stream(model="tiny", input="Hi", tools=TOOLS) as stream:
        streamed = stream.get_final_response()
    for response in (whole, streamed):
        assert summary(response) == ["So.", "Let me see.", ("f", '{"a": "\\u00e9"}'), ("g", "{}")]
        assert [item.type for item in response.output[:2]] == ["reasoning", "message"]
        assert {item.status for item in [response, *response.output]} == {"completed"}
        assert [tool.name for tool in response.tools] == ["f", "g"]
        usage = response.usage
        assert usage.input_tokens == len(scripted.request.prompt)
        assert usage.total_tokens == usage.input_tokens + usage.output_tokens
        assert usage.input_tokens_details.cached_tokens == 4
        assert usage.output_tokens_details.reasoning_tokens == 5


def test_the_events_come_in_order_and_add_up(scripted):
    scripted.will_write(BUSY)
    events = scripted.named_events(PATH, {"input": "Hi", "tools": TOOLS})
    EVENTS.validate_python(events, strict=True)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    text = "output_item.added content_part.added {0}.delta {0}.done content_part.done "
    text += "output_item.done "
    call = "output_item.added {0}.delta {0}.done output_item.done ".format(
        "function_call_arguments"
    )
    order = f"created in_progress {text.format('reasoning_text')}{text.format('output_text')}"
    types = [name for name, _ in itertools.groupby(event["type"] for event in events)]
    assert types == [f"response.{name}" for name in f"{order}{call}{call}completed".split()]
    output = events[-1]["response"]["output"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == output
    for index, item in enumerate(output):
        own = [e for e in events if e.get("item_id") == item["id"]]
        assert {event["output_index"] for event in own} == {index}
        whole = item.get("arguments") or item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in own) == whole


def test_each_way_to_send_the_history_gives_one_prompt(scripted):
    scripted.will_write(BUSY)
    first = create(scripted, tools=TOOLS, instructions="Forgotten")
    f, g = (item.call_id for item in first.output[2:])
    results = [
        {"type": "function_call_output", "call_id": f, "output": "1"},
        {"type": "function_call_output", "call_id": g, "output": [{"text": "2"}]},
    ]
    hi, references = {"role": "user", "content": "Hi"}, [{"id": i.id} for i in first.output]
    expected = f'[user]Hi[assistant](So.)Let me see.[call {f} f {{"a": "é"}}][call {g} g {{}}]'
    expected += f"[tool {f}]1[tool {g}]2[assistant]"
    scripted.will_write("Done")
    for fields in (
        {"input": [hi, *first.output, *results]},
        {"input": [hi, *references, *results]},
        {"input": results, "previous_response_id": first.id},
    ):
        second = create(scripted, **fields)
        assert scripted.prompt == expected
    assert scripted.openai.responses.retrieve(first.id) == first
    scripted.openai.responses.delete(first.id)
    create(scripted, input="More", previous_response_id=second.id, instructions="New")
    assert scripted.prompt == f"[system]New{expected}Done[user]More[assistant]"
    for id_ in (first.id, create(scripted, store=False).id):
        with pytest.raises(openai.NotFoundError, match=id_):
            create(scripted, previous_response_id=id_, stream=True)
    with pytest.raises(openai.NotFoundError, match=first.output[0].id):
        create(scripted, input=references)


def test_the_store_drops_the_oldest_to_stay_within_its_bytes():
    def kept():
        for name in "abcd":
            try:
                store.response(name)
                yield name
            except HTTPException:
                pass

    store = ResponseStore(250)
    for name, size in [("a", 90), ("b", 90), ("b", 90), ("d", 300)]:
        store.add({"id": name}, ["x" * size], [])
    assert list(kept()) == ["a", "b"]
    store.add({"id": "c"}, [], ["x" * 90])
    assert list(kept()) == ["b", "c"]


def test_a_coding_agents_request(scripted):
    def message(role, text):
        return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}

    roles = ["developer", "user", "user", "assistant", "developer", "user"]
    body = {
        "instructions": "Be brief",
        "input": [message(role, text) for role, text in zip(roles, "ABCDEF", strict=True)],
        "tools": [{"type": "namespace", "name": "git", "description": "", "tools": TOOLS[:1]}],
        "reasoning": {"effort": "high", "summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "stream_options": {"include_obfuscation": False},
        "store": False,
        "background": False,
        "prompt_cache_key": "a",
        "client_metadata": {"window": "1"},
    }
    scripted.will_write(f"So.</think>{written_call('git.f')}")
    last = EVENTS.validate_python(scripted.named_events(PATH, body))[-1]
    assert scripted.prompt.endswith(
        "[effort high][system]Be brief\n\nA[user]B\n\nC[assistant]D[user]E\n\nF[assistant]<think>"
    )
    call = last.response.output[1]
    assert (call.namespace, call.name) == ("git", "f")
    create(scripted, input=[call])
    assert f"[call {call.call_id} git.f {{}}]" in scripted.prompt


def test_a_custom_tool_takes_free_text(scripted):
    patch, grammar = '*** Begin\n+ print("é\\n")\n', 'start: "*** Begin" /(.|\\n)*/'
    fmt = {"type": "grammar", "syntax": "lark", "definition": grammar}
    tools = [{"type": "custom", "name": "patch", "format": fmt}, TOOLS[0]]
    scripted.will_write(written_call("patch", input=patch) + written_call("f"))
    events = EVENTS.validate_python(scripted.named_events(PATH, {"input": "Hi", "tools": tools}))
    assert json.dumps(grammar)[1:-1] in scripted.prompt
    *deltas, done = (event for event in events if "custom_tool_call_input" in event.type)
    assert len(deltas) > 1
    assert "".join(event.delta for event in deltas) == done.input == patch
    scripted.will_write(written_call("patch", input=patch))
    whole = create(scripted, tools=tools, tool_choice={"type": "custom", "name": "patch"})
    assert whole.not_enforced == ["tool patch: format"]
    assert [item.type for item in events[-1].response.output] == [
        "custom_tool_call",
        "function_call",
    ]
    (call,) = whole.output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", patch)

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    arguments = json.dumps({"input": patch}, ensure_ascii=False)
    expected = f"[call {call.call_id} patch {arguments}][tool {call.call_id}]Done[assistant]"
    for item in (call, {"id": call.id}):
        create(scripted, input=[item, result])
        assert scripted.prompt.endswith(expected)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (json.dumps({"input": 'a"\\\né😀', "more": "b"}), 'a"\\\né😀'),
        (r'{"input": "\d \usr \ud83d."}', r"\d \usr ?."),
        ('{"input": "cut o', "cut o"),
        ('{"patch": "a"}', "a"),
        ('{"path": "a", "input": "b"}', "b"),
        ('{"a": 1}', '{"a": 1}'),
        ("{}", ""),
    ],
)
def test_a_custom_tools_input_in_any_chunking(arguments, text):
    for chunks in ([arguments], list(arguments)):
        decoder = InputDecoder()
        deltas = [*map(decoder.feed, chunks), decoder.feed("", is_last=True)]
        assert "".join(deltas) == decoder.text == text


def test_parts_do_not_run_together(scripted):
    parts = [{"type": "input_text", "text": text} for text in "12"]
    result = {"type": "function_call_output", "call_id": "a", "output": parts}
    turns = [{"role": role, "content": parts} for role in ("developer", "user", "assistant")]
    scripted.will_write("")
    create(scripted, input=[*turns, result])
    assert scripted.prompt == "[system]1\n2[user]1\n2[assistant]12[tool a]1\n2[assistant]"


def test_a_parsed_format(scripted):
    class Verdict(pydantic.BaseModel):
        is_true: bool

    scripted.will_write('<think>So.</think>{"is_true": true}')
    response = scripted.openai.responses.parse(model="tiny", input="Hi", text_format=Verdict)
    assert response.output_parsed == Verdict(is_true=True)
    assert "is_true" in scripted.request.logits_params.grammar
    assert Response.model_validate(response.to_dict(warnings=False)).text.format.name == "Verdict"


@pytest.mark.parametrize(("ending", "status"), [("length", "incomplete"), ("abort", "cancelled")])
def test_an_answer_that_is_cut_off(scripted, ending, status):
    scripted.will_write(BUSY[:-16], ending)
    events = scripted.named_events(PATH, {"input": "Hi", "tools": TOOLS})
    last = EVENTS.validate_python(events)[-1]
    assert (last.type, last.response.status) == ("response.incomplete", status)
    assert [item.status for item in last.response.output] == ["completed"] * 3 + ["incomplete"]
    assert bool(last.response.incomplete_details) == (ending == "length")


def test_a_failure_in_a_stream(scripted):
    scripted.will_write("Hel", UnavailableError("it is gone"))
    *_, error, failed = EVENTS.validate_python(scripted.named_events(PATH, {"input": "Hi"}))
    assert (error.type, failed.type) == ("error", "response.failed")
    assert (failed.response.error.message, failed.response.output_text) == ("it is gone", "Hel")
    with pytest.raises(openai.APIError, match="it is gone"):
        list(create(scripted, stream=True))


def test_truncation_drops_old_turns_and_keeps_the_instructions(scripted):
    roles = itertools.cycle(["user", "assistant"])
    turns = [{"role": next(roles), "content": letter * (CONTEXT // 4)} for letter in "abcdefg"]
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        create(scripted, input=turns)
    scripted.will_write("Ok")
    create(scripted, input=turns, instructions="Be brief", truncation="auto")
    assert scripted.prompt.startswith("[system]Be brief[user]eee")
    assert scripted.prompt.endswith("ggg[assistant]")


IMAGE = {"type": "input_image", "image_url": "data:,"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools.0: the type 'web_search' is not supported"),
        ({"tool_choice": {"type": "file_search"}}, "'file_search' is not supported"),
        ({"input": [{"role": "user", "content": [IMAGE]}]}, "'input_image' is not supported"),
        (
            {"input": [{"type": "function_call_output", "call_id": "1", "output": [IMAGE]}]},
            "'input_image' is not supported",
        ),
        ({"input": [{"type": "computer_call"}]}, "'computer_call' is not supported"),
        ({"input": [{"id": "a"}] * 2}, "same id"),
        ({"input": []}, "input"),
        ({"background": True}, "background"),
        ({"conversation": "a"}, "conversation"),
        ({"n": 2}, "n: "),
        ({"text": {"format": {"type": "json_schema"}}}, "schema"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "h"}}, "not among"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_done_is_named(scripted, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        create(scripted, stream=True, extra_body=fields)
