"""The wire protocol to an agent: JSON lines, with many requests in flight on one connection."""

import contextlib
import itertools
import json
import threading
import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any

from orchestrator.deploy.allocations import Channel
from orchestrator.node.agent import REPLY_PREFIX
from orchestrator.node.agent.bundle import bundle
from orchestrator.progress.tasks import TaskGroup

SEND_SECONDS = 90
_KEPT_OUTPUT_BYTES = 500
_AGENT_SOURCE = json.dumps(bundle()).encode() + b"\n"


class NoReplyError(Exception):
    """The agent did not answer. `is_final` is True if a new connection would do no better."""

    def __init__(self, reason: str, *, is_final: bool = False) -> None:
        super().__init__(reason)
        self.is_final = is_final


class Link:
    """One connection to the agent, the program that carries out orch's requests on a host.

    The agent's source is sent along with the first request, so the host needs no copy of it.
    """

    def __init__(self, channel: Channel) -> None:
        self.is_open = True
        self._channel = channel
        self._sending = threading.Lock()
        self._unsent = _AGENT_SOURCE
        self._request_ids = itertools.count()
        self._pending: dict[int, Future[dict[str, Any]]] = {}
        self._last_reply_at = 0.0
        # The end of the output that was no reply, such as the traceback of an agent that failed.
        self._other_output = b""
        self._ended: Future[str] = TaskGroup().start(self._listen)

    def ask(self, method: str, arguments: object, timeout: float) -> dict[str, Any]:
        """Send one request and return the agent's reply, or raise NoReplyError."""
        request_id = next(self._request_ids)
        began = time.monotonic()
        reply = self._pending[request_id] = Future()
        request = json.dumps({"id": request_id, "method": method, "arguments": arguments})
        # If the agent could not start, its output says more than the broken pipe does.
        with self._sending, contextlib.suppress(OSError):
            data = self._unsent + request.encode() + b"\n"
            self._unsent = b""
            self._channel.send(data, SEND_SECONDS)
        outcomes: list[Future[Any]] = [reply, self._ended]
        wait(outcomes, timeout, FIRST_COMPLETED)
        del self._pending[request_id]
        if reply.done():
            return reply.result()
        has_ended = self._ended.done()
        reason = self._ended.result() if has_ended else f"no answer in {timeout:g} s"
        if not has_ended and self._last_reply_at > began:
            # The connection works, and only this request hangs.
            raise NoReplyError(reason, is_final=True)
        has_never_answered = not has_ended and not self._last_reply_at
        self.close()
        if output := self._other_output.decode(errors="replace").strip():
            reason += f": {output}"
        raise NoReplyError(reason, is_final=has_never_answered)

    def close(self) -> None:
        self.is_open = False
        self._channel.close()

    def _listen(self) -> str:
        """Hand each reply to its caller until the connection ends, and return why it ended."""
        partial_line = bytearray()
        try:
            while self.is_open:
                try:
                    data = self._channel.receive(SEND_SECONDS)
                except TimeoutError:
                    continue
                if not data:
                    break
                partial_line += data
                if b"\n" in data:
                    *lines, partial_line = partial_line.split(b"\n")
                    for line in lines:
                        self._deliver(line)
        except (OSError, ValueError) as error:
            return f"the connection failed ({error})"
        self._other_output += partial_line[-_KEPT_OUTPUT_BYTES:]
        return "its agent ended"

    def _deliver(self, line: bytearray) -> None:
        _, is_reply, text = line.partition(REPLY_PREFIX.encode())
        if not is_reply:
            self._other_output = (self._other_output + line + b"\n")[-_KEPT_OUTPUT_BYTES:]
            return
        reply = json.loads(text)
        self._last_reply_at = time.monotonic()
        if caller := self._pending.get(reply["id"]):
            caller.set_result(reply)
