"""The routes of OpenAI's Responses protocol, under `/v1/responses`."""

import uuid

from fastapi import APIRouter, Request, Response

from outrider.cluster.api.chat.request import ChatRequest
from outrider.cluster.api.http.body import Json
from outrider.cluster.api.responses.protocol import ResponsesBody
from outrider.cluster.api.responses.serving import ResponsesWriter
from outrider.cluster.api.responses.store import ResponseStore
from outrider.cluster.api.state import ApiState
from outrider.cluster.frontend.chat_messages import Message


def responses_routes(api: ApiState) -> APIRouter:
    routes = APIRouter(prefix="/v1/responses")
    store = ResponseStore(api.config.settings.max_stored_response_bytes)

    @routes.post("", openapi_extra=ResponsesBody.openapi())
    async def create_response(request: Request) -> Response:
        body = await ResponsesBody.read(request)
        api.check_model(body.model)
        history: list[Message] = []

        def translate() -> ChatRequest:
            history.extend(store.history(body.previous_response_id, body.input))
            return body.chat_request(history)

        def on_finish(response: Json, output: list[Message]) -> None:
            if body.store:
                store.add(response, history, output)

        (reply,) = await api.admit_chat(1, translate, body.rid or f"resp_{uuid.uuid4().hex}")
        writer = ResponsesWriter(body, reply, api.config.model_name, on_finish)
        return await api.respond(writer, body.stream)

    @routes.get("/{response_id}")
    async def get_response(response_id: str) -> Response:
        return Response(store.response(response_id), media_type="application/json")

    @routes.delete("/{response_id}")
    async def delete_response(response_id: str) -> Json:
        store.delete(response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    return routes
