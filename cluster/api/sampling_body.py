"""The fields that the bodies of all generating routes under `/v1` share."""

from typing import Annotated, Any

from pydantic import Field, StrictInt

from outrider.cluster.api.chat.request import Schema
from outrider.cluster.api.http.body import Body, RequestId
from outrider.cluster.frontend.structured_output.grammar import any_of
from outrider.configs.client_json import Items
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import SamplingParams, Seed, SharedSamplingFields, TokenCount

Choices = Annotated[Items[str], Field(min_length=1)]
ANY_OBJECT = {"type": "object"}
# From OpenAI's and vLLM's names to SGLang's.
_RENAMED = {"seed": "sampling_seed", "min_tokens": "min_new_tokens"}


class StructuredOutputs(Body):
    definition: str | Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    grammar: str | None = None
    choice: Choices | None = None


_NO_STRUCTURED_OUTPUTS = StructuredOutputs.model_construct()


class SamplingBody(Body, SharedSamplingFields):
    model: str = "default"
    stream: bool = False
    seed: Seed | None = None
    stop: str | Items[str] = []  # noqa: RUF012
    # SGLang's and vLLM's additions.
    min_tokens: TokenCount = 0
    stop_token_ids: Items[StrictInt] = []  # noqa: RUF012
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputs | None = None
    guided_json: str | Schema | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    guided_choice: Choices | None = None
    rid: RequestId | None = None

    def _sampling_params(
        self, max_tokens: int | None, schema: Schema | None, **own: Any
    ) -> SamplingParams:
        """Translates to SGLang's names. An unset field stays unset, for the model's default.

        The arguments are those that each protocol spells in its own way.
        """
        given = {_RENAMED.get(name, name): getattr(self, name) for name in self.model_fields_set}
        shared = {name: v for name, v in given.items() if name in SamplingParams.model_fields}
        shared["no_stop_trim"] = self.no_stop_trim or self.include_stop_str_in_output
        shared |= {name: value for name, value in own.items() if value is not None}
        shared |= {"max_new_tokens": max_tokens} | self._constraint(schema)
        return SamplingParams.parse(shared)

    def _constraint(self, schema: Schema | None) -> dict[str, Any]:
        """The one structured-output constraint, under whichever server's name it came."""
        vllm = self.structured_outputs or _NO_STRUCTURED_OUTPUTS
        aliases = {
            "json_schema": (
                self.json_schema,
                schema,
                self.guided_json,
                vllm.definition,
                ANY_OBJECT if vllm.json_object else None,
            ),
            "regex": (self.regex, self.guided_regex, vllm.regex),
            "ebnf": (
                self.ebnf,
                self.guided_grammar,
                vllm.grammar,
                *(any_of(choices) for choices in (self.guided_choice, vllm.choice) if choices),
            ),
        }
        given = [(kind, v) for kind, values in aliases.items() for v in values if v is not None]
        if len(given) > 1:
            raise RequestError(
                "give only one of a response format, a schema, a regex and a grammar"
            )
        return dict(given)
