"""One kept-alive HTTP connection that carries one stream at a time."""

import asyncio
from collections.abc import Sequence
from time import perf_counter
from typing import cast

import httptools

from orchestrator.bench.messages import Outcome
from orchestrator.bench.stream import Stream

SIMULATED_HEADER = b"x-orch-simulated"


class Connection(asyncio.Protocol):
    def __init__(self) -> None:
        self.is_open = True
        self.is_idle = False  # whether it has lain unused, so that the server may be closing it
        self.is_simulated = False
        self.answered = False  # whether any byte of the current response has arrived
        self.stream = Stream(0, 0.0)
        self._parser = httptools.HttpResponseParser(self)
        self._outcome: asyncio.Future[Outcome] | None = None
        self._now = 0.0
        self._status = 200
        self._has_length = False
        self._error_body = b""

    def request(self, parts: Sequence[bytes | memoryview], tokens: int) -> asyncio.Future[Outcome]:
        self._outcome = asyncio.get_running_loop().create_future()
        self._status, self._error_body, self._has_length, self.answered = 200, b"", False, False
        self.is_idle = False
        self.stream = Stream(tokens, perf_counter())
        self._transport.writelines(parts)
        return self._outcome

    def abort(self, cause: str, detail: str) -> None:
        if self._outcome:
            self.stream.fail(cause, detail)
        self._close()
        self._finish(is_whole=False)

    def quiet_for(self, now: float) -> float:
        """Seconds since the last chunk. Comments and pings are no progress."""
        return now - (self.stream.last or self.stream.sent) if self._outcome else 0.0

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._now = perf_counter()  # before any parsing
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.abort("bad response", f"not HTTP: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        # A response with no stated length ends when its connection closes.
        self._finish(is_whole=self.answered and not self._has_length and exc is None)

    # Called by the parser.

    def on_message_begin(self) -> None:
        self.answered = True

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self._has_length |= name in (b"content-length", b"transfer-encoding")
        self.is_simulated |= name == SIMULATED_HEADER

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self._status == 200:
            self.stream.feed(body, self._now)
            if not self._has_length and self.stream.done:  # no need to wait for the server's close
                self._close()
        else:
            self._error_body = (self._error_body + body)[:1000]

    def on_message_complete(self) -> None:
        if self._status >= 200:
            self.is_idle = True
            if not self._parser.should_keep_alive():
                self._close()
            self._finish(is_whole=True)

    def _close(self) -> None:
        self.is_open = False
        self._transport.abort()

    def _finish(self, *, is_whole: bool) -> None:
        outcome, self._outcome = self._outcome, None
        if outcome and not outcome.done():
            if self._status != 200:
                self.stream.fail(f"HTTP {self._status}", self._error_body.decode(errors="replace"))
            outcome.set_result(self.stream.finish(perf_counter(), is_whole=is_whole))
