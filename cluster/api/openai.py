"""OpenAI's routes."""

import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from ..completion import Completion, Intake
from .responses import event_stream
from .schemas import ChatBody, CompletionBody, OpenAIBody
from .service import Service

Json = dict[str, Any]


class TextReply:
    """The answer to `/v1/completions`, whole or as chunks."""

    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: OpenAIBody, completions: Sequence[Completion], model: str) -> None:
        self._body = body
        self._completions = completions
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._started: set[int] = set()

    def whole(self) -> Json:
        choices = [
            self._choice(index) | self._content(completion.text)
            for index, completion in enumerate(self._completions)
        ]
        return self._header | {
            "object": self.whole_kind,
            "choices": choices,
            "usage": self._usage(),
        }

    def chunks(self, index: int, text: str) -> Iterator[Json]:
        if text or self._completions[index].finish_reason:
            choice = self._choice(index) | self._delta(text, is_first=index not in self._started)
            self._started.add(index)
            yield self._header | {"object": self.chunk_kind, "choices": [choice]}

    def last_chunks(self) -> Iterator[Json]:
        if self._body.stream_options.include_usage:
            yield self._header | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _delta(self, text: str, is_first: bool) -> Json:
        return {"text": text}

    def _choice(self, index: int) -> Json:
        finish_reason = self._completions[index].finish_reason
        return {"index": index, "logprobs": None, "finish_reason": finish_reason}

    def _usage(self) -> Json:
        firsts = self._completions[:: self._body.n]  # a prompt counts once, however many choices
        num_prompt = sum(len(completion.request.prompt) for completion in firsts)
        num_output = sum(len(completion.tokens) for completion in self._completions)
        return {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_output,
            "total_tokens": num_prompt + num_output,
            "prompt_tokens_details": {"cached_tokens": sum(c.num_cached_tokens for c in firsts)},
        }


class ChatReply(TextReply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _delta(self, text: str, is_first: bool) -> Json:
        return {"delta": ({"role": "assistant"} if is_first else {}) | {"content": text}}


def openai_routes(service: Service) -> APIRouter:
    routes, name = APIRouter(prefix="/v1"), service.config.model_name
    created = int(time.time())

    def card() -> Json:
        about = {"id": name, "object": "model", "created": created, "owned_by": "outrider"}
        return about | {"max_model_len": service.max_length}

    def check_model(model: str) -> None:
        if model not in ("default", name, service.config.settings.model_path):
            raise HTTPException(404, f"the model {model!r} is not served here; {name!r} is")

    async def answer(
        body: OpenAIBody, completions: list[Completion], kind: type[TextReply]
    ) -> Response:
        reply = kind(body, completions, name)
        if body.stream:
            return event_stream(service.client.stream(completions), reply.chunks, reply.last_chunks)
        await service.client.finish(completions)
        return JSONResponse(reply.whole())

    @routes.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = ChatBody.parse(await request.body())
        check_model(body.model)

        def choices(intake: Intake) -> list[Completion]:
            prompt = intake.tokenizer.encode_chat(body.messages)
            return [intake.open(prompt, body.sampling_params(i)) for i in range(body.n)]

        return await answer(body, await service.open(body.n, choices), ChatReply)

    @routes.post("/completions")
    async def completions(request: Request) -> Response:
        body = CompletionBody.parse(await request.body())
        check_model(body.model)

        def choices(intake: Intake) -> list[Completion]:
            params = [body.sampling_params(i) for i in range(body.n)]
            return [intake.open(prompt, own) for prompt in body.prompt for own in params]

        return await answer(body, await service.open(body.n * len(body.prompt), choices), TextReply)

    @routes.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [card()]}

    @routes.get("/models/{model:path}")
    async def one_model(model: str) -> Json:
        check_model(model)
        return card()

    return routes
