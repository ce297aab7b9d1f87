"""Sends a batch of requests, with one kept-alive connection for each stream."""

import asyncio
import itertools
import json
import ssl
from array import array
from collections.abc import Iterator
from time import perf_counter
from urllib.parse import SplitResult, urlsplit

from orchestrator.bench.load.connection import Connection
from orchestrator.bench.load.messages import HANG_CAUSES, NOT_SENT, Batch, Outcome, Request
from orchestrator.spec.target import Target

CONNECT_SECONDS = 30
CONNECTING_AT_ONCE = 100  # a listen queue that overflows costs a second for each retry
LEAST_HANGS = 3  # before a batch is given up

_PROMPT = "\ue000"


class Client:
    """`connections` outlives a batch, so the measured one reuses those of the warm-up."""

    def __init__(self, batch: Batch, connections: dict[int, Connection]) -> None:
        self.outcomes = [NOT_SENT] * len(batch.requests)
        self.examples: dict[str, str] = {}
        self.finished = self._hung = 0
        self.simulated = False
        self.gaps = array("f")
        self._batch, self._connections = batch, connections
        self._conversations = batch.conversations
        self._slots = range(min(batch.concurrency, len(self._conversations)))
        self._urls = list(map(urlsplit, batch.target.urls))  # The streams take them in turn.
        self._tls = ssl.create_default_context() if self._urls[0].scheme == "https" else None
        self._heads = [_head(batch.target, url) for url in self._urls]
        self._opening, self._closing = _body_around_prompt(batch)

    async def connect(self) -> None:
        """Opens the connections before timing starts. A request retries one that failed."""
        if not self._batch.target.keeps_alive:
            return
        for first in self._slots[::CONNECTING_AT_ONCE]:
            attempts = map(self._connected, self._slots[first : first + CONNECTING_AT_ONCE])
            results = await asyncio.gather(*attempts, return_exceptions=True)
            if all(isinstance(result, OSError) for result in results):
                return

    async def run(self) -> None:
        pending, start = iter(self._conversations), perf_counter()
        await asyncio.gather(*(self._send_in_turn(slot, pending, start) for slot in self._slots))

    def abort_failed(self) -> None:
        now = perf_counter()
        for connection in self._connections.values():
            connection.abort_if_failed(now, self._batch.target.stall_timeout)

    @property
    def is_hopeless(self) -> bool:
        """Whether every request so far has hung, and there was at least one for each stream."""
        return self._hung == self.finished >= max(len(self._slots), LEAST_HANGS)

    async def _send_in_turn(self, slot: int, pending: Iterator[range], start: float) -> None:
        for index in itertools.chain.from_iterable(pending):
            if (request := self._batch.requests[index]).pause:
                await asyncio.sleep(request.pause)
            waited = max(perf_counter() - start - request.due, 0.0) if request.due else 0.0
            if request.due and not waited:
                await asyncio.sleep(start + request.due - perf_counter())
            began = perf_counter()
            try:
                self.outcomes[index] = await self._send(slot, request)
            except OSError as error:
                self.outcomes[index] = Outcome(began, ended=perf_counter(), failure="no connection")
                self.examples.setdefault("no connection", str(error) or "timed out")
            except asyncio.CancelledError:
                self.outcomes[index] = Outcome(began, ended=perf_counter(), failure="stopped")
                if slot in self._connections:
                    self._connections[slot].abort("stopped", "")
                raise
            self.outcomes[index].waited = waited
            self.finished += 1
            self._hung += self.outcomes[index].failure in HANG_CAUSES

    async def _send(self, slot: int, request: Request) -> Outcome:
        began = perf_counter()
        kept, connection = self._connections.get(slot), await self._connected(slot)
        outcome = await connection.request(self._parts(slot, request), request.output_tokens)
        if connection is kept and connection.was_closed_idle:
            connection = await self._connected(slot)
            outcome = await connection.request(self._parts(slot, request), request.output_tokens)
            outcome.was_resent = True
        if not self._batch.target.keeps_alive:
            outcome.sent = began
            connection.close()
        self.simulated |= connection.is_simulated
        if outcome.failure:
            self.examples.setdefault(outcome.failure, connection.stream.detail)
        else:
            self.gaps.extend(connection.stream.gaps)
        return outcome

    def _parts(self, slot: int, request: Request) -> list[bytes | memoryview]:
        corpus = memoryview(self._batch.corpus)
        prompt = [corpus[a:b] for a, b in (*request.earlier, (request.start, request.end))]
        closing = b'%b, "max_tokens": %d}' % (self._closing, request.output_tokens)
        length = len(self._opening) + sum(map(len, prompt)) + len(closing)
        head = self._heads[slot % len(self._heads)]
        return [b"%b%d\r\n\r\n%b" % (head, length, self._opening), *prompt, closing]

    async def _connected(self, slot: int) -> Connection:
        if slot not in self._connections or not self._connections[slot].is_open:
            url = self._urls[slot % len(self._urls)]
            host, port = url.hostname or "", url.port or (443 if self._tls else 80)
            async with asyncio.timeout(CONNECT_SECONDS):
                _, self._connections[slot] = await asyncio.get_running_loop().create_connection(
                    Connection, host, port, ssl=self._tls
                )
        return self._connections[slot]


def _head(target: Target, url: SplitResult) -> bytes:
    """Returns the headers, up to the length."""
    headers = [
        f"POST {url.path}/v1/{'chat/' if target.is_chat else ''}completions HTTP/1.1",
        f"Host: {url.netloc}",
        *([f"Authorization: Bearer {target.api_key}"] if target.api_key else []),
        "Content-Type: application/json",
        "Accept: text/event-stream",
        "Content-Length: ",
    ]
    return "\r\n".join(headers).encode()


def _body_around_prompt(batch: Batch) -> tuple[bytes, bytes]:
    """Returns the JSON on each side of a prompt, less its last brace."""
    target = batch.target
    message = _PROMPT if batch.has_messages else {"role": "user", "content": _PROMPT}
    chat = {**target.chat_fields, "messages": [message]}
    body = {
        "model": target.model,
        "temperature": 0.0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
        **(chat if target.is_chat else {"prompt": batch.before + _PROMPT + batch.after}),
    }
    marker = f'"{_PROMPT}"' if batch.has_messages else _PROMPT
    opening, _, closing = json.dumps(body, ensure_ascii=False)[:-1].rpartition(marker)
    return opening.encode(), closing.encode()
