"""The API's link to the router: many requests over one socket."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator, Sequence

import msgspec
import zmq
import zmq.asyncio

from ...configs.errors import OutriderError
from ..completion import Completion
from ..requests import Output, Request
from ..wire import Abort, Endpoints, open_socket


class UnavailableError(OutriderError):
    """The server cannot generate at present."""


class Mailbox:
    """New text for one HTTP request. It piles up here while its client is slow."""

    def __init__(self) -> None:
        self.texts: dict[int, str] = {}  # by choice
        self.failure: str | None = None
        self.has_news = asyncio.Event()


class RouterClient:
    def __init__(self, endpoints: Endpoints) -> None:
        self._socket = open_socket(zmq.asyncio.Context(), zmq.DEALER)
        self._socket.connect(endpoints.requests)
        self._unfinished: dict[str, tuple[Completion, int, Mailbox]] = {}
        self._mailboxes: set[Mailbox] = set()
        self._reader = asyncio.create_task(self._read())
        self.refusal: str | None = None  # why no new request is taken

    @property
    def num_open_requests(self) -> int:
        return len(self._mailboxes)

    def check_available(self) -> None:
        if self.refusal:
            raise UnavailableError(self.refusal)
        if self._reader.done():
            raise UnavailableError(f"the API lost the router: {self._reader.exception()!r}")

    def fail_open_requests(self, reason: str) -> None:
        self.refusal = reason
        for mailbox in self._mailboxes:
            mailbox.failure = reason
            mailbox.has_news.set()

    async def stream(
        self, completions: Sequence[Completion]
    ) -> AsyncGenerator[dict[int, str], None]:
        """Yields the new text of each completion that has advanced, by its index.

        Whoever reads it must close it, which aborts what has not finished.
        """
        with self._submit(completions) as mailbox:
            while mailbox.texts or not all(c.finish_reason for c in completions):
                await mailbox.has_news.wait()
                mailbox.has_news.clear()
                texts, mailbox.texts = mailbox.texts, {}
                if mailbox.failure:
                    raise UnavailableError(mailbox.failure)
                yield texts

    async def finish(self, completions: Sequence[Completion]) -> None:
        async for _ in self.stream(completions):
            pass

    @contextlib.contextmanager
    def _submit(self, completions: Sequence[Completion]) -> Iterator[Mailbox]:
        self.check_available()
        mailbox = Mailbox()
        self._mailboxes.add(mailbox)
        try:
            for index, completion in enumerate(completions):
                self._unfinished[completion.request.id] = (completion, index, mailbox)
                self._send(completion.request)
            yield mailbox
        finally:
            self._mailboxes.remove(mailbox)
            for completion in completions:
                if self._unfinished.pop(completion.request.id, None):
                    self._send(Abort(completion.request.id))

    def _send(self, message: Request | Abort) -> None:
        # The queue has no limit, so this completes at once, even in a task that is being cancelled.
        self._socket.send(msgspec.msgpack.encode(message))

    async def _read(self) -> None:
        decoder = msgspec.msgpack.Decoder(list[Output])
        while True:
            for output in decoder.decode(await self._socket.recv()):
                if output.id in self._unfinished:
                    self._deliver(output)
            await asyncio.sleep(0)  # `recv` does not yield while messages are waiting

    def _deliver(self, output: Output) -> None:
        completion, index, mailbox = self._unfinished[output.id]
        mailbox.texts[index] = mailbox.texts.get(index, "") + completion.extend(output)
        mailbox.has_news.set()
        if completion.finish_reason:
            del self._unfinished[output.id]
            if not output.finish_reason:
                self._send(Abort(output.id))
