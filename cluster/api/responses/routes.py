"""The routes of OpenAI's Responses protocol, under `/v1/responses`."""

import uuid
from itertools import chain

from fastapi import APIRouter, Request, Response

from outrider.cluster.api.chat.request import ChatRequest
from outrider.cluster.api.http.body import Json
from outrider.cluster.api.response_store import ResponseStore
from outrider.cluster.api.responses.history import read_history, referenced_ids
from outrider.cluster.api.responses.protocol import ResponsesBody
from outrider.cluster.api.responses.serving import ResponsesWriter
from outrider.cluster.api.state import ApiState
from outrider.cluster.frontend.chat_messages import Message


def responses_routes(api: ApiState) -> APIRouter:
    routes = APIRouter(prefix="/v1/responses")

    async def find(ids: set[str]) -> ResponseStore:
        """Each response is stored by the API server that made it."""
        found = await api.on_every_server(lambda each: each.responses.entries(ids)) if ids else []
        return ResponseStore.of(chain(*found), api.config.settings.max_stored_response_bytes)

    @routes.post("", openapi_extra=ResponsesBody.openapi())
    async def create_response(request: Request) -> Response:
        body = await ResponsesBody.read(request)
        api.check_model(body.model)
        history: list[Message] = []
        store = await find(referenced_ids(body.previous_response_id, body.input))

        def translate() -> ChatRequest:
            history.extend(read_history(store, body.previous_response_id, body.input))
            return body.chat_request(history)

        def on_finish(response: Json, output: list[Message]) -> None:
            if body.store:
                api.responses.add(response, history, output)

        (reply,) = await api.admit_chat(1, translate, body.rid or f"resp_{uuid.uuid4().hex}")
        writer = ResponsesWriter(body, reply, api.config.model_name, on_finish)
        return await api.respond(writer, body.stream)

    @routes.get("/{response_id}")
    async def get_response(response_id: str) -> Response:
        store = await find({response_id})
        return Response(store.response(response_id), media_type="application/json")

    @routes.delete("/{response_id}")
    async def delete_response(response_id: str) -> Json:
        (await find({response_id})).response(response_id)  # or a 404
        await api.on_every_server(lambda each: each.responses.discard(response_id))
        return {"id": response_id, "object": "response", "deleted": True}

    return routes
