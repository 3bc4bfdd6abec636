"""The state that all routes share, and admission control."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from fastapi import HTTPException, Response

from outrider.cluster.api.chat.preprocess import ChatPreprocessor
from outrider.cluster.api.chat.reply import ChatReply
from outrider.cluster.api.chat.request import ChatRequest
from outrider.cluster.api.http.streaming import Writer, event_stream, json_response
from outrider.cluster.api.response_store import ResponseStore
from outrider.cluster.frontend.input_processor import InputProcessor
from outrider.cluster.frontend.output_processor import RequestState
from outrider.cluster.routing.client import EngineClient
from outrider.configs.engine import EngineConfig
from outrider.configs.errors import RequestError

T = TypeVar("T")


@dataclass
class ApiState:
    config: EngineConfig
    input_processor: InputProcessor
    client: EngineClient
    call_other_servers: Callable[[Callable[["ApiState"], Any]], Awaitable[list[Any]]] | None = None
    # Queue places of the HTTP requests that are being tokenized. A refusal comes before that work.
    _reserved: dict[asyncio.Task | None, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        max_bytes = self.config.settings.max_stored_response_bytes // self.config.num_api_servers
        self.responses = ResponseStore(max_bytes)

    async def on_every_server(self, function: Callable[["ApiState"], T]) -> list[T]:
        """Runs it here, and then on the other API servers, to which it is pickled."""
        own = function(self)
        return [own, *await self.call_other_servers(function)] if self.call_other_servers else [own]

    @property
    def model_names(self) -> list[str]:
        return self.config.settings.served_model_names or [self.config.model_name]

    def check_model(self, model: str) -> None:
        if model not in ("default", *self.model_names, self.config.settings.model_path):
            name = self.config.model_name
            raise HTTPException(404, f"the model {model!r} is not served here; {name!r} is")

    async def preprocess(
        self, work: Callable[[InputProcessor], T], num_choices: int = 1, is_quick: bool = False
    ) -> T:
        """Reserves queue places, then tokenizes in a thread, so that no stream stalls for it.

        Quick work stays here, because handing it to a thread would take longer.
        """
        self._reserve(num_choices)
        if is_quick and num_choices == 1:
            return work(self.input_processor)
        return await asyncio.to_thread(work, self.input_processor)

    async def admit(
        self,
        num_choices: int,
        preprocess: Callable[[InputProcessor], list[RequestState]],
        rid: str | list[str] | None,
        is_quick: bool = False,
    ) -> list[RequestState]:
        arrival_time = time.monotonic()
        states = await self.preprocess(preprocess, num_choices, is_quick)
        for index, state in enumerate(states):
            state.arrival_time = arrival_time
            state.id = rid[index] if isinstance(rid, list) else rid or state.id
        self.client.check_accepting()  # while the status code can still say so
        return states

    async def admit_chat(
        self,
        num_choices: int,
        translate: Callable[[], ChatRequest],
        rid: str,
        is_quick: bool = False,
    ) -> list[ChatReply]:
        replies: list[ChatReply] = []

        def preprocess(processor: InputProcessor) -> list[RequestState]:
            replies.extend(ChatPreprocessor(self.config, translate()).preprocess(processor))
            return [reply.state for reply in replies]

        await self.admit(num_choices, preprocess, rid, is_quick)
        return replies

    async def respond(self, writer: Writer, stream: bool) -> Response:
        """Runs admitted choices, and answers with their output."""
        if stream:
            return event_stream(self._stream(writer.states), writer)
        await self.generate(writer.states)
        return await json_response(writer.whole(), writer.headers())

    async def generate(self, states: list[RequestState], in_metrics: bool = True) -> None:
        async for _ in self._stream(states, in_metrics):
            pass

    def check_capacity(self, num_choices: int) -> int:
        """Refuses a request that could never fit. Returns the most choices that can be open."""
        self.client.check_accepting()
        capacity = max(len(self.client.pool.ready), 1) * self.config.max_requests_per_replica
        capacity += self.config.settings.max_queued_requests
        if num_choices > capacity:
            raise RequestError(f"this asks for {num_choices} completions; the most is {capacity}")
        return capacity

    def _stream(
        self, states: list[RequestState], in_metrics: bool = True
    ) -> AsyncGenerator[dict[int, str], None]:
        """From its submission on, each choice has its queue place until it ends itself."""
        release = partial(self._reserved.pop, asyncio.current_task(), 0)
        return self.client.stream(states, in_metrics, on_submit=release)

    def _reserve(self, num_choices: int) -> None:
        num_taken = len(self.client.requests) + sum(self._reserved.values())
        num_taken += self.client.other_servers.num_requests
        if num_choices + num_taken > self.check_capacity(num_choices):
            raise HTTPException(429, "the queue is full; try again", {"Retry-After": "1"})
        task = asyncio.current_task()
        assert task is not None
        self._reserved[task] = num_choices
        task.add_done_callback(lambda _: self._reserved.pop(task, 0))  # if it is never submitted
