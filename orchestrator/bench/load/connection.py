"""One HTTP connection to the server, which carries one streamed answer at a time."""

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
# If the server closes this soon after a request was sent, it closed before it read the request.
CROSSING_SECONDS = 0.02
MAX_ERROR_BODY_BYTES = 1000


class Connection(asyncio.Protocol):
    """An HTTP/1.1 client connection that records when each chunk of an answer arrives."""

    # `data_received` reads these two from slots. With thousands of streams, also touching the
    # instance's dict would cost a miss in the CPU's cache for every chunk.
    __slots__ = ("__dict__", "_is_token", "_times")

    def __init__(self) -> None:
        self.is_open = True
        self.is_simulated = False
        # True if the server closed the idle connection without reading the latest request.
        self.was_closed_idle = False
        self._is_reused = False
        self._parser = httptools.HttpResponseParser(self)
        self._outcome: asyncio.Future[Outcome] | None = None
        self._arrival_time = 0.0  # When the bytes that are being parsed arrived.
        self._error_body = b""
        self._expect_response(Stream(0, 0.0))

    def request(self, parts: Sequence[bytes | memoryview], tokens: int) -> asyncio.Future[Outcome]:
        """Send a request that asks for `tokens` output tokens, and return its future outcome."""
        self._outcome = asyncio.get_running_loop().create_future()
        self._expect_response(Stream(tokens, perf_counter()))
        self._transport.writelines(parts)
        self._acknowledge_at_once()
        return self._outcome

    def abort(self, cause: str, detail: str) -> None:
        """Close the connection, and fail the request in flight, if any, with this cause."""
        if self._outcome:
            self.stream.fail(cause, detail)
        self.close()
        self._finish(is_whole=False)

    def abort_if_failed(self, now: float, stall_timeout: float) -> None:
        """Abort the request in flight if it has failed or hung, since its answer may never end."""
        if self._outcome:
            self.stream.fail_if_hung(now, stall_timeout)
            if self.stream.failure:
                self.abort(self.stream.failure, self.stream.detail)

    def close(self) -> None:
        self.is_open = False
        self._transport.abort()

    # The event loop calls the next three methods.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._socket = transport.get_extra_info("socket")

    def data_received(self, data: bytes) -> None:
        """Record the arrival time of an ordinary token's chunk, and parse any other bytes.

        This runs once for every token of a benchmark, so it must do as little as it can.
        """
        now = perf_counter()
        if self._is_token(data):
            self._times.append(now)
        else:
            self._parse(data, now)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.is_open and self._outcome and not self._has_response:
            just_sent = perf_counter() - self.stream.sent < CROSSING_SECONDS
            self.was_closed_idle = (just_sent and self._is_reused) or self._is_request_undelivered()
        self.is_open = False
        # A response with no stated length ends when its connection closes.
        self._finish(is_whole=self._has_response and not self._has_length and exc is None)

    # The HTTP parser calls the next five methods.

    def on_message_begin(self) -> None:
        self._has_response = True
        # Sending the rest of a long prompt has turned quick acknowledgements off again.
        self._acknowledge_at_once()

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        self._has_length |= name in (b"content-length", b"transfer-encoding")
        self.is_simulated |= name == SIMULATED_HEADER

    def on_headers_complete(self) -> None:
        self._status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        if self._status != 200:
            self._error_body = (self._error_body + body)[:MAX_ERROR_BODY_BYTES]
            return
        self.stream.feed(body, self._arrival_time)
        if self.stream.done and not self._has_length:
            self.close()  # After [DONE], there is no need to wait for the server to close.

    def on_message_complete(self) -> None:
        if self._status >= 200:
            self._is_reused = True
            if not self._parser.should_keep_alive():
                self.close()
            self._finish(is_whole=True)

    def _expect_response(self, stream: Stream) -> None:
        """Forget the last HTTP response, and have `stream` parse the body of the next one."""
        self.stream = stream
        self._times = stream.times
        self._is_token: token_pattern.Matcher = token_pattern.match_nothing
        self._has_response = False
        self._has_length = False
        self._status = 200
        self._error_body = b""

    def _parse(self, data: bytes, now: float) -> None:
        self._arrival_time = now
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self.abort("bad response", f"not HTTP: {error}")
        # The next read may bypass the parsers only if they have stopped between two chunks.
        if data.endswith(token_pattern.END_OF_CHUNK):
            self._is_token = self.stream.is_token
        else:
            self._is_token = token_pattern.match_nothing

    def _acknowledge_at_once(self) -> None:
        """Tell Linux not to delay its TCP acknowledgements on this connection.

        The routers leave Nagle's algorithm on, so they hold a chunk until the one before it is
        acknowledged. On a reused connection, Linux would delay that acknowledgement by 40 ms.
        """
        with contextlib.suppress(OSError):  # The socket may have been closed.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def _is_request_undelivered(self) -> bool:
        """Return whether the server's kernel has left part of the request unacknowledged."""
        unacknowledged = array.array("i", [0])
        with contextlib.suppress(OSError, ValueError):
            fcntl.ioctl(self._socket.fileno(), termios.TIOCOUTQ, unacknowledged)
        return unacknowledged[0] > 0

    def _finish(self, *, is_whole: bool) -> None:
        """Complete the request in flight, if any. `is_whole` means the response ended properly."""
        outcome = self._outcome
        self._outcome = None
        if not outcome or outcome.done():
            return
        if self._status != 200:
            self.stream.fail(f"HTTP {self._status}", self._error_body.decode(errors="replace"))
        elif not self._has_response:
            self.stream.fail("dropped", "the connection closed with no answer")
        outcome.set_result(self.stream.finish(perf_counter(), is_whole=is_whole))
