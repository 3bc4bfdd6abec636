"""SGLang's native routes: `/generate` and `/abort_request`."""

import asyncio
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import StrictInt

from outrider.cluster.api.http.body import Body, Json, RequestId
from outrider.cluster.api.http.streaming import Writer
from outrider.cluster.api.state import ApiState
from outrider.cluster.frontend.generate_args import GenerateArgs, as_batch
from outrider.cluster.frontend.meta_info import generate_result
from outrider.cluster.frontend.output_processor import RequestState
from outrider.configs.client_json import Items
from outrider.configs.errors import RequestError
from outrider.configs.sampling_params import ReturnParams

# Each event repeats everything so far, and Serve buffers those that a client has not read. So one
# is sent only when the output has grown by this fraction, which keeps their total size linear.
_MIN_GROWTH = 1 / 64
_OUTER_PARAMS = {"priority", "cache_salt"}  # SGLang has them outside `sampling_params`


class GenerateBody(Body):
    text: str | Items[str] | None = None
    input_ids: Items[StrictInt] | Items[Items[StrictInt]] | None = None
    sampling_params: dict[str, Any] | Items[dict[str, Any]] | None = None
    stream: bool = False
    rid: RequestId | Items[RequestId] | None = None
    return_logprob: bool | Items[bool] = False
    logprob_start_len: int | Items[int] = -1
    top_logprobs_num: int | Items[int] = 0
    token_ids_logprob: Items[StrictInt] | Items[Items[StrictInt] | None] = []  # noqa: RUF012
    return_text_in_logprobs: bool = False
    return_hidden_states: bool | Items[bool] = False
    return_aux_hidden_states: bool | Items[bool] = False
    return_routed_experts: bool | Items[bool] = False
    routed_experts_start_len: int | Items[int] = 0
    prompt_logprobs: int | Items[int] | None = None
    priority: int | None = None
    cache_salt: str | None = None

    def args(self, prompts: list[Any], is_batch: bool) -> GenerateArgs:
        names = self.model_fields_set & ReturnParams.model_fields.keys()
        return_params = {name: getattr(self, name) for name in names}
        outer, own = self.model_dump(include=_OUTER_PARAMS, exclude_none=True), self.sampling_params
        params = [outer | each for each in own] if isinstance(own, list) else outer | (own or {})
        return GenerateArgs.parse(prompts, is_batch, params, return_params)


class AbortBody(Body):
    rid: str = ""
    abort_all: bool = False


class GenerateWriter(Writer):
    def __init__(self, args: GenerateArgs, states: list[RequestState]) -> None:
        super().__init__(states)
        self._args, self._num_sent = args, [0] * len(states)

    def headers(self) -> dict[str, str]:
        return {}  # each prompt may have an id of its own

    def whole(self) -> Any:
        return self._args.results(self.states, iter)

    def events(self, index: int, text: str) -> Iterator[Json]:
        state = self.states[index]
        if state.finish_reason or len(state.tokens) >= self._num_sent[index] * (1 + _MIN_GROWTH):
            self._num_sent[index] = len(state.tokens)
            yield generate_result(state, iter) | ({"index": index} if self._args.is_batch else {})


def sglang_routes(api: ApiState) -> APIRouter:
    routes = APIRouter()

    @routes.post("/generate", openapi_extra=GenerateBody.openapi())
    async def generate(request: Request) -> Response:
        body = await GenerateBody.read(request)
        prompts, is_batch = as_batch(body.text, body.input_ids)
        api.check_capacity(len(prompts))
        args = await asyncio.to_thread(body.args, prompts, is_batch)
        states = await api.admit(args.num_choices, args.preprocess, _rid_by_choice(body.rid, args))
        return await api.respond(GenerateWriter(args, states), body.stream)

    @routes.post("/abort_request", openapi_extra=AbortBody.openapi())
    async def abort_request(request: Request) -> Response:
        body = await AbortBody.read(request)
        if not (body.rid or body.abort_all):
            raise RequestError("give rid, or set abort_all")
        rid = None if body.abort_all else body.rid
        await api.on_every_server(lambda each: each.client.abort(rid))
        return Response()

    return routes


def _rid_by_choice(rid: str | list[str] | None, args: GenerateArgs) -> str | list[str] | None:
    """Repeats each prompt's id for its choices."""
    if not isinstance(rid, list):
        return rid
    if len(rid) != len(args.inputs):
        raise RequestError(f"{len(args.inputs)} prompts came with {len(rid)} rid")
    pairs = zip(rid, args.inputs, strict=True)
    return [own for own, (_, params, _) in pairs for _ in range(params.n)]
