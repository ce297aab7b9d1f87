"""Sends a batch of requests in a closed loop, with one connection for each stream."""

import asyncio
import json
import ssl
from array import array
from collections.abc import Iterator
from time import perf_counter
from urllib.parse import urlsplit

from orchestrator.bench.connection import Connection
from orchestrator.bench.messages import Batch, Outcome, Report, Request

CONNECT_SECONDS = 30
NOT_SENT = "not sent"


class Client:
    """`connections` outlives a batch, so the measured one reuses those of the warm-up."""

    def __init__(self, batch: Batch, connections: dict[int, Connection]) -> None:
        self.finished = 0
        self._batch, self._connections = batch, connections
        self._url = urlsplit(batch.target.url)
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._head = (
            f"POST {self._url.path}/v1/completions HTTP/1.1\r\nHost: {self._url.netloc}\r\n"
            "Content-Type: application/json\r\nAccept: text/event-stream\r\nContent-Length: "
        ).encode()
        options = {
            "model": batch.target.model,
            "temperature": 0.0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        self._opening = json.dumps(options | {"prompt": batch.before})[:-2].encode()
        self._closing = json.dumps(batch.after)[1:].encode() + b', "max_tokens": '
        self._outcomes = [Outcome(failure=NOT_SENT)] * len(batch.requests)
        self._gaps = array("f")
        self._examples: dict[str, str] = {}
        self._simulated = self._aborted = False

    async def run(self) -> Report:
        slots = range(min(self._batch.concurrency, len(self._batch.requests)))
        # Connecting comes first, so that it is in no request's time.
        await asyncio.gather(*map(self._connected, slots), return_exceptions=True)
        pending = enumerate(self._batch.requests)
        await asyncio.gather(*(self._send_in_turn(slot, pending) for slot in slots))
        return Report(self._outcomes, self._gaps.tobytes(), self._examples, self._simulated)

    def abort(self) -> None:
        self._aborted = True
        for connection in self._connections.values():
            connection.abort("aborted", "the point was stopped")

    def fail_stalled(self) -> None:
        now, limit = perf_counter(), self._batch.target.stall_timeout
        for connection in self._connections.values():
            if connection.quiet_for(now) > limit:
                connection.abort("stall", f"no chunk for {limit:g} s")

    async def _send_in_turn(self, slot: int, pending: Iterator[tuple[int, Request]]) -> None:
        for index, request in pending:
            if self._aborted:
                return
            try:
                self._outcomes[index] = await self._send(slot, request)
            except OSError as error:
                now = perf_counter()
                self._outcomes[index] = Outcome(sent=now, ended=now, failure="no connection")
                self._examples.setdefault("no connection", str(error) or "timed out")
            self.finished += 1

    async def _send(self, slot: int, request: Request) -> Outcome:
        connection = await self._connected(slot)
        if self._aborted:
            return Outcome(failure=NOT_SENT)
        was_idle = connection.answered
        outcome = await connection.request(self._parts(request), request.output_tokens)
        if was_idle and not connection.answered and outcome.failure == "cut stream":
            # The server closed an idle connection just as it was reused, which is no fault.
            return await self._send(slot, request)
        self._simulated |= connection.is_simulated
        if outcome.failure:
            self._examples.setdefault(outcome.failure, connection.stream.detail)
        else:
            self._gaps.extend(connection.stream.gaps)
        return outcome

    def _parts(self, request: Request) -> list[bytes | memoryview]:
        prompt = memoryview(self._batch.corpus)[request.start : request.end]
        closing = b"%b%d}" % (self._closing, request.output_tokens)
        length = len(self._opening) + len(prompt) + len(closing)
        return [b"%b%d\r\n\r\n%b" % (self._head, length, self._opening), prompt, closing]

    async def _connected(self, slot: int) -> Connection:
        if slot not in self._connections or not self._connections[slot].is_open:
            host, port = self._url.hostname or "", self._url.port or (443 if self._tls else 80)
            async with asyncio.timeout(CONNECT_SECONDS):
                _, self._connections[slot] = await asyncio.get_running_loop().create_connection(
                    Connection, host, port, ssl=self._tls
                )
        return self._connections[slot]
