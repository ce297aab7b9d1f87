"""Sends a batch of requests over a fixed number of concurrent streams."""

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
# If the server's listen queue overflows, each retry of a connection costs a second.
CONNECTING_AT_ONCE = 100
MIN_HANGS_TO_GIVE_UP = 3

_PROMPT_PLACEHOLDER = "\ue000"


class Client:
    """Sends one batch of requests, and collects an outcome for each request.

    `connections` maps each stream's number to its HTTP connection. The caller keeps that map
    between batches, so that the measured requests reuse the connections of the warm-up.
    """

    def __init__(self, batch: Batch, connections: dict[int, Connection]) -> None:
        self.outcomes = [NOT_SENT] * len(batch.requests)
        self.examples: dict[str, str] = {}
        self.finished = 0
        self.simulated = False
        self.gaps = array("f")
        self._hung = 0
        self._batch = batch
        self._connections = connections
        self._conversations = batch.conversations
        self._streams = range(min(batch.concurrency, len(self._conversations)))
        self._urls = [urlsplit(url) for url in batch.target.urls]
        self._tls = ssl.create_default_context() if self._urls[0].scheme == "https" else None
        self._headers = [_headers_before_length(batch.target, url) for url in self._urls]
        self._before_prompt, self._after_prompt = _body_around_prompt(batch)
        self._turn_to_connect = asyncio.Lock()

    async def connect(self) -> None:
        """Open every stream's connection before timing starts, unless keep-alive is off.

        A connection that fails here is tried again by the first request that needs it.
        """
        if not self._batch.target.keeps_alive:
            return
        for first in self._streams[::CONNECTING_AT_ONCE]:
            group = self._streams[first : first + CONNECTING_AT_ONCE]
            results = await asyncio.gather(*map(self._connection, group), return_exceptions=True)
            if all(isinstance(result, OSError) for result in results):
                return

    async def run(self) -> None:
        """Send all the requests, and return when each has an outcome."""
        pending = iter(self._conversations)
        start = perf_counter()
        await asyncio.gather(*(self._run_stream(n, pending, start) for n in self._streams))

    def abort_failed(self) -> None:
        """Close the connection of each request that has failed or hung, to free its stream."""
        now = perf_counter()
        for connection in self._connections.values():
            connection.abort_if_failed(now, self._batch.target.stall_timeout)

    @property
    def should_give_up(self) -> bool:
        """Whether every finished request has hung, and they number at least the concurrency.

        They must also number at least MIN_HANGS_TO_GIVE_UP.
        """
        enough = max(len(self._streams), MIN_HANGS_TO_GIVE_UP)
        return self._hung == self.finished and self._hung >= enough

    async def _run_stream(self, stream: int, pending: Iterator[range], start: float) -> None:
        """Act as simulated user number `stream`, who sends one request at a time.

        `pending` is shared by all the users, and yields the request indexes of each conversation.
        """
        for index in itertools.chain.from_iterable(pending):
            request = self._batch.requests[index]
            seconds_late = await _wait_until_due(request, start)
            began = perf_counter()
            try:
                outcome = await self._send(stream, request)
            except OSError as error:
                outcome = Outcome(began, ended=perf_counter(), failure="no connection")
                self.examples.setdefault("no connection", str(error) or "timed out")
            except asyncio.CancelledError:
                self.outcomes[index] = Outcome(began, ended=perf_counter(), failure="stopped")
                if stream in self._connections:
                    self._connections[stream].abort("stopped", "")
                raise
            outcome.waited = seconds_late
            self.outcomes[index] = outcome
            self.finished += 1
            if outcome.failure in HANG_CAUSES:
                self._hung += 1

    async def _send(self, stream: int, request: Request) -> Outcome:
        parts = self._request_parts(stream, request)
        if self._batch.target.keeps_alive:
            outcome = await self._send_on_kept_connection(stream, parts, request.output_tokens)
        else:
            outcome = await self._send_on_new_connection(stream, parts, request.output_tokens)
        connection = self._connections[stream]
        self.simulated |= connection.is_simulated
        if outcome.failure:
            self.examples.setdefault(outcome.failure, connection.stream.detail)
        else:
            self.gaps.extend(connection.stream.gaps)
        return outcome

    async def _send_on_kept_connection(
        self, stream: int, parts: list[bytes | memoryview], tokens: int
    ) -> Outcome:
        """Send a request, and send it again if the server had just closed the idle connection."""
        kept = self._connections.get(stream)
        connection = await self._connection(stream)
        outcome = await connection.request(parts, tokens)
        if connection is kept and connection.was_closed_idle:
            connection = await self._connection(stream)
            outcome = await connection.request(parts, tokens)
            outcome.was_resent = True
        return outcome

    async def _send_on_new_connection(
        self, stream: int, parts: list[bytes | memoryview], tokens: int
    ) -> Outcome:
        """Connect, send a request and disconnect. The request's TTFT includes connecting.

        Only one stream starts to connect in each turn of the event loop. If thousands started in
        one turn, the first could not send until the last had started, and its TTFT would include
        that time. No stream waits for another's handshake, so a slow network delays nothing.
        """
        async with self._turn_to_connect:
            await asyncio.sleep(0)
        began = perf_counter()
        connection = await self._connection(stream)
        outcome = await connection.request(parts, tokens)
        outcome.sent = began
        connection.close()
        return outcome

    def _request_parts(self, stream: int, request: Request) -> list[bytes | memoryview]:
        """Return the bytes of an HTTP request in pieces, so that the prompt is never copied."""
        corpus = memoryview(self._batch.corpus)
        spans = (*request.earlier, (request.start, request.end))
        prompt = [corpus[start:end] for start, end in spans]
        ending = b'%b, "max_tokens": %d}' % (self._after_prompt, request.output_tokens)
        length = len(self._before_prompt) + sum(map(len, prompt)) + len(ending)
        headers = self._headers[stream % len(self._headers)]
        return [b"%b%d\r\n\r\n%b" % (headers, length, self._before_prompt), *prompt, ending]

    async def _connection(self, stream: int) -> Connection:
        """Return the connection of simulated user number `stream`, opening one if needed."""
        if stream not in self._connections or not self._connections[stream].is_open:
            url = self._urls[stream % len(self._urls)]
            port = url.port or (443 if self._tls else 80)
            loop = asyncio.get_running_loop()
            async with asyncio.timeout(CONNECT_SECONDS):
                _, self._connections[stream] = await loop.create_connection(
                    Connection, url.hostname or "", port, ssl=self._tls
                )
        return self._connections[stream]


async def _wait_until_due(request: Request, batch_start: float) -> float:
    """Wait until a request should be sent. Return the seconds by which it was already late."""
    if request.pause:
        await asyncio.sleep(request.pause)
    if not request.due:
        return 0.0
    seconds_late = perf_counter() - batch_start - request.due
    if seconds_late > 0:
        return seconds_late
    await asyncio.sleep(-seconds_late)
    return 0.0


def _headers_before_length(target: Target, url: SplitResult) -> bytes:
    """Return an HTTP request's first line and headers, up to the value of Content-Length."""
    endpoint = "chat/completions" if target.is_chat else "completions"
    lines = [f"POST {url.path}/v1/{endpoint} HTTP/1.1", f"Host: {url.netloc}"]
    if target.api_key:
        lines.append(f"Authorization: Bearer {target.api_key}")
    lines += ["Content-Type: application/json", "Accept: text/event-stream", "Content-Length: "]
    return "\r\n".join(lines).encode()


def _body_around_prompt(batch: Batch) -> tuple[bytes, bytes]:
    """Return the JSON text of a request's body before its prompt, and after its prompt.

    The second part lacks the closing brace, because each request adds its own max_tokens.
    """
    target = batch.target
    body: dict[str, object] = {
        "model": target.model,
        "temperature": 0.0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if not target.is_chat:
        body["prompt"] = batch.before + _PROMPT_PLACEHOLDER + batch.after
    else:
        user_message = {"role": "user", "content": _PROMPT_PLACEHOLDER}
        body |= target.chat_fields
        body["messages"] = [_PROMPT_PLACEHOLDER if batch.has_messages else user_message]
    placeholder = f'"{_PROMPT_PLACEHOLDER}"' if batch.has_messages else _PROMPT_PLACEHOLDER
    text = json.dumps(body, ensure_ascii=False).removesuffix("}")
    before, _, after = text.rpartition(placeholder)
    return before.encode(), after.encode()
