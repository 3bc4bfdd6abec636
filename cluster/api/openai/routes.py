"""OpenAI's routes: `/v1/chat/completions`, `/v1/completions` and `/v1/models`."""

import time
import uuid
from functools import partial

from fastapi import APIRouter, Request, Response

from outrider.cluster.api.http.body import Json
from outrider.cluster.api.openai.protocol import ChatBody, CompletionBody, OpenAIBody
from outrider.cluster.api.openai.serving import ChatWriter, CompletionWriter
from outrider.cluster.api.state import ApiState
from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.cluster.frontend.output_processor import RequestState

_MAX_QUICK_BYTES = 2048  # of a body, which takes under a millisecond to tokenize


async def _is_quick(request: Request, body: OpenAIBody) -> bool:
    """Even a short grammar can take long to check."""
    return len(await request.body()) <= _MAX_QUICK_BYTES and not body.has_constraint


def openai_routes(api: ApiState) -> APIRouter:
    routes, name = APIRouter(prefix="/v1"), api.config.model_name
    created = int(time.time())

    def model_card(model: str) -> Json:
        card = {"id": model, "object": "model", "created": created, "owned_by": "outrider"}
        return card | {"max_model_len": api.client.pool.max_length}

    @routes.post("/chat/completions", openapi_extra=ChatBody.openapi())
    async def chat_completions(request: Request) -> Response:
        body = await ChatBody.read(request)
        api.check_model(body.model)
        rid = body.rid or f"chatcmpl-{uuid.uuid4().hex}"
        is_quick = await _is_quick(request, body) and not body.tools
        replies = await api.admit_chat(body.n, body.chat_request, rid, is_quick)
        return await api.respond(ChatWriter(body, replies, name), body.stream)

    @routes.post("/completions", openapi_extra=CompletionBody.openapi())
    async def completions(request: Request) -> Response:
        body = await CompletionBody.read(request)
        api.check_model(body.model)

        def preprocess(processor: InputProcessor) -> list[RequestState]:
            params = (body.sampling_params(), body.return_params())
            choices = partial(processor.process_choices, is_strict=body.is_strict)
            return [state for prompt in body.prompt for state in choices(prompt, *params)]

        rid = body.rid or f"cmpl-{uuid.uuid4().hex}"
        is_quick = await _is_quick(request, body)
        states = await api.admit(body.n * len(body.prompt), preprocess, rid, is_quick)
        return await api.respond(CompletionWriter(body, states, name), body.stream)

    @routes.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": list(map(model_card, api.model_names))}

    @routes.get("/models/{model:path}")
    async def one_model(model: str) -> Json:
        api.check_model(model)
        return model_card(model if model in api.model_names else name)

    return routes
