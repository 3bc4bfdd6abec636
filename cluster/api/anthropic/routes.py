"""The routes of Anthropic's Messages protocol, under `/v1/messages`."""

import uuid

from fastapi import APIRouter, Request, Response

from outrider.cluster.api.anthropic.protocol import CountTokensBody, MessagesBody
from outrider.cluster.api.anthropic.serving import MessagesWriter
from outrider.cluster.api.chat.prompt import tokenize_chat
from outrider.cluster.api.http.body import Json
from outrider.cluster.api.state import ApiState


def anthropic_routes(api: ApiState) -> APIRouter:
    routes = APIRouter(prefix="/v1/messages")

    @routes.post("", openapi_extra=MessagesBody.openapi())
    async def create_message(request: Request) -> Response:
        body = await MessagesBody.read(request)
        api.check_model(body.model)
        (reply,) = await api.admit_chat(1, body.chat_request, body.rid or f"msg_{uuid.uuid4().hex}")
        writer = MessagesWriter(reply, api.config.model_name, body.max_tokens)
        return await api.respond(writer, body.stream)

    @routes.post("/count_tokens", openapi_extra=CountTokensBody.openapi())
    async def count_tokens(request: Request) -> Json:
        body = await CountTokensBody.read(request)
        api.check_model(body.model)
        tokens = await api.preprocess(lambda it: tokenize_chat(it, body.chat_request()))
        return {"input_tokens": len(tokens)}

    return routes
