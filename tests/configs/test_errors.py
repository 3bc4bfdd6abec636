import pytest
from pydantic import ValidationError

from outrider.cluster.api.openai.protocol import ChatBody, CompletionBody
from outrider.cluster.api.sglang import GenerateBody
from outrider.configs.errors import explain

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("body", "fields", "name"),
    [
        (CompletionBody, {"prompt": "Hi", "logprobs": 999}, "logprobs"),
        (GenerateBody, {"text": "Hi", "rid": 5}, "rid"),
        (GenerateBody, {"text": "Hi", "return_logprob": "often"}, "return_logprob"),
        (ChatBody, CHAT | {"tool_choice": 5}, "tool_choice"),
        (ChatBody, CHAT | {"Temperature": 1}, "Temperature"),
    ],
)
def test_an_error_names_the_field_and_no_branch_of_its_type(body, fields, name):
    with pytest.raises(ValidationError) as caught:
        body.model_validate(fields)
    assert {cause.partition(": ")[0] for cause in explain(caught.value).split("; ")} == {name}
