"""vLLM's routes to the tokenizer: `/tokenize`, `/detokenize` and `/tokenizer_info`."""

from typing import Self

from fastapi import APIRouter, Request, Response
from pydantic import StrictInt, model_validator

from outrider.cluster.api.chat.prompt import tokenize_chat
from outrider.cluster.api.http.body import Body, Json
from outrider.cluster.api.http.streaming import json_response
from outrider.cluster.api.openai.protocol import ChatBody
from outrider.cluster.api.state import ApiState
from outrider.cluster.frontend.chat_messages import Message
from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.configs.client_json import Items


class TokenizeBody(ChatBody):
    """It takes any chat's body, so that a client can count exactly what it is about to send."""

    prompt: str | None = None
    messages: Items[Message] = []  # noqa: RUF012
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_one_input(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("give either prompt or messages")
        return self

    def tokenize(self, processor: InputProcessor) -> Json:
        if self.prompt is None:
            tokens = tokenize_chat(processor, self.chat_request())
        else:
            tokens = processor.tokenize(self.prompt, self.add_special_tokens)
        names = processor.tokenizer.token_names(tokens) if self.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": processor.max_length}
        return sizes | {"tokens": tokens, "token_strs": names}


class DetokenizeBody(Body):
    model: str = "default"
    tokens: Items[StrictInt]


def tokenize_routes(api: ApiState) -> APIRouter:
    routes = APIRouter()

    @routes.post("/tokenize", openapi_extra=TokenizeBody.openapi())
    async def tokenize(request: Request) -> Response:
        body = await TokenizeBody.read(request)
        api.check_model(body.model)
        return await json_response(await api.preprocess(body.tokenize))

    @routes.post("/detokenize", openapi_extra=DetokenizeBody.openapi())
    async def detokenize(request: Request) -> Response:
        body = await DetokenizeBody.read(request)
        api.check_model(body.model)
        text = await api.preprocess(lambda processor: processor.detokenize(body.tokens))
        return await json_response({"prompt": text})

    @routes.get("/tokenizer_info")
    async def tokenizer_info() -> Json:
        return api.input_processor.tokenizer.info()

    return routes
