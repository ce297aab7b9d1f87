"""One kept-alive HTTP connection that carries one stream at a time."""

import array
import asyncio
import contextlib
import fcntl
import socket
import termios
from collections.abc import Sequence
from time import perf_counter
from typing import cast

import httptools

from orchestrator.bench.load import token_pattern
from orchestrator.bench.load.messages import Outcome
from orchestrator.bench.load.stream import Stream

SIMULATED_HEADER = b"x-orch-simulated"
CROSSING_SECONDS = 0.02  # a close this soon was on its way before the request could be read


class Connection(asyncio.Protocol):
    # With thousands of streams, each object that the hot path touches is a miss in the cache.
    __slots__ = ("__dict__", "_is_token", "_times")

    def __init__(self) -> None:
        self.is_open = True
        self.is_simulated = False
        self.was_closed_idle = False  # by the server, which never took up the last request
        self._is_reused = False
        self._answered = False  # whether any byte of the current response has arrived
        self._begin(Stream(0, 0.0))
        self._parser = httptools.HttpResponseParser(self)
        self._outcome: asyncio.Future[Outcome] | None = None
        self._now = 0.0
        self._status = 200
        self._has_length = False
        self._error_body = b""

    def request(self, parts: Sequence[bytes | memoryview], tokens: int) -> asyncio.Future[Outcome]:
        self._outcome = asyncio.get_running_loop().create_future()
        self._status, self._error_body, self._has_length, self._answered = 200, b"", False, False
        self._begin(Stream(tokens, perf_counter()))
        self._transport.writelines(parts)
        self._acknowledge_at_once()
        return self._outcome

    def abort(self, cause: str, detail: str) -> None:
        if self._outcome:
            self.stream.fail(cause, detail)
        self.close()
        self._finish(is_whole=False)

    def abort_if_failed(self, now: float, stall_timeout: float) -> None:
        """A stream that has failed may never end, so nothing waits for it."""
        if self._outcome:
            self.stream.fail_if_hung(now, stall_timeout)
            if self.stream.failure:
                self.abort(self.stream.failure, self.stream.detail)

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket = transport.get_extra_info("socket")

    def data_received(self, data: bytes) -> None:
        """This is the hot path of a sweep."""
        now = perf_counter()
        if self._is_token(data):
            self._times.append(now)
        else:
            self._parse(data, now)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.is_open and self._outcome and not self._answered:
            is_prompt = perf_counter() - self.stream.sent < CROSSING_SECONDS
            self.was_closed_idle = (is_prompt and self._is_reused) or self._is_request_undelivered()
        self.is_open = False
        # A response with no stated length ends when its connection closes.
        self._finish(is_whole=self._answered and not self._has_length and exc is None)

    # Called by the parser.

    def on_message_begin(self) -> None:
        self._answered = True
        self._acknowledge_at_once()  # sending the rest of a long prompt has undone it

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
                self.close()
        else:
            self._error_body = (self._error_body + body)[:1000]

    def on_message_complete(self) -> None:
        if self._status >= 200:
            self._is_reused = True
            if not self._parser.should_keep_alive():
                self.close()
            self._finish(is_whole=True)

    def _begin(self, stream: Stream) -> None:
        self.stream, self._times = stream, stream.times
        self._is_token: token_pattern.Recogniser = token_pattern.nothing

    def _parse(self, data: bytes, now: float) -> None:
        self._now = now
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.abort("bad response", f"not HTTP: {error}")
        # A whole chunk may bypass the parsers only while they are between two chunks.
        is_between = data.endswith(token_pattern.END_OF_CHUNK)
        self._is_token = self.stream.is_token if is_between else token_pattern.nothing

    def _acknowledge_at_once(self) -> None:
        """The routers leave Nagle's algorithm on, so a chunk waits until the last is acknowledged.

        After a request on a reused connection, Linux would hold that acknowledgement for 40 ms.
        """
        with contextlib.suppress(OSError):  # it has been closed
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def _is_request_undelivered(self) -> bool:
        """Whether the server's kernel has left some of it unacknowledged."""
        unacknowledged = array.array("i", [0])
        with contextlib.suppress(OSError, ValueError):
            fcntl.ioctl(self._socket.fileno(), termios.TIOCOUTQ, unacknowledged)
        return unacknowledged[0] > 0

    def close(self) -> None:
        self.is_open = False
        self._transport.abort()

    def _finish(self, *, is_whole: bool) -> None:
        outcome, self._outcome = self._outcome, None
        if outcome and not outcome.done():
            if self._status != 200:
                self.stream.fail(f"HTTP {self._status}", self._error_body.decode(errors="replace"))
            elif not self._answered:
                self.stream.fail("dropped", "the connection closed with no answer")
            outcome.set_result(self.stream.finish(perf_counter(), is_whole=is_whole))
