"""The API's link to the router: many requests over one socket."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterator, Sequence

import msgspec
import zmq
import zmq.asyncio

from ...configs.errors import OutriderError
from ..completion import Completion
from ..requests import Output, Request
from ..wire import Abort, Endpoints, open_socket

# Serve's proxy passes on a few thousand chunks a second, and opens requests in what time is left.
# Streams share this many; when steps are quicker, a chunk carries the text of several.
_CHUNKS_PER_SECOND = 1500
_MAX_PAUSE = 0.1


class UnavailableError(OutriderError):
    """The server cannot generate at present."""


class Mailbox:
    """New text for one HTTP request. It piles up here while its client is slow."""

    def __init__(self) -> None:
        self.texts: dict[int, str] = {}  # by choice
        self.failure: str | None = None
        self.has_news = asyncio.Event()
        self.quiet_until = 0.0


class RouterClient:
    def __init__(self, endpoints: Endpoints) -> None:
        self._socket = open_socket(zmq.asyncio.Context(), zmq.DEALER)
        self._socket.connect(endpoints.requests)
        self._unfinished: dict[str, tuple[Completion, int, Mailbox]] = {}
        self._mailboxes: set[Mailbox] = set()
        self._reader = asyncio.create_task(self._read())
        self.refusal: str | None = "the server is starting"  # why no new request is taken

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
            # `recv` does not yield while messages wait, so a busy loop merges steps into one chunk.
            outputs, now = decoder.decode(await self._socket.recv()), time.monotonic()
            for output in outputs:
                if output.id in self._unfinished:
                    self._deliver(output, now)

    def _deliver(self, output: Output, now: float) -> None:
        completion, index, mailbox = self._unfinished[output.id]
        mailbox.texts[index] = mailbox.texts.get(index, "") + completion.extend(output)
        if completion.finish_reason or now >= mailbox.quiet_until:
            mailbox.quiet_until = now + min(len(self._mailboxes) / _CHUNKS_PER_SECOND, _MAX_PAUSE)
            mailbox.has_news.set()
        if completion.finish_reason:
            del self._unfinished[output.id]
            if not output.finish_reason:
                self._send(Abort(output.id))
