"""One connection to an agent, which carries many requests at a time."""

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
_SOURCE = json.dumps(bundle()).encode() + b"\n"


class NoReplyError(Exception):
    """Its argument says why. `is_final` is set if another connection would do no better."""

    def __init__(self, reason: str, *, is_final: bool = False) -> None:
        super().__init__(reason)
        self.is_final = is_final


class Link:
    def __init__(self, channel: Channel) -> None:
        self.is_open = True
        self._channel = channel
        self._sending = threading.Lock()
        self._unsent = _SOURCE  # it goes along with the first request
        self._ids = itertools.count()
        self._waiting: dict[int, Future[dict[str, Any]]] = {}
        self._heard_at = 0.0
        self._printed = b""  # whatever was no reply, such as the error of an agent that failed
        self._ended: Future[str] = TaskGroup().start(self._listen)

    def ask(self, method: str, arguments: object, timeout: float) -> dict[str, Any]:
        number, began = next(self._ids), time.monotonic()
        reply = self._waiting[number] = Future()
        request = json.dumps({"id": number, "method": method, "arguments": arguments}).encode()
        # If the agent could not start, what it printed says more than the broken pipe.
        with self._sending, contextlib.suppress(OSError):
            data, self._unsent = self._unsent + request + b"\n", b""
            self._channel.send(data, SEND_SECONDS)
        either: list[Future[Any]] = [reply, self._ended]
        wait(either, timeout, FIRST_COMPLETED)
        del self._waiting[number]
        if reply.done():
            return reply.result()
        reason = self._ended.result() if self._ended.done() else f"no answer in {timeout:g} s"
        if self._heard_at > began and not self._ended.done():  # only this request hangs
            raise NoReplyError(reason, is_final=True)
        is_final = not (self._ended.done() or self._heard_at)
        self.close()
        printed = self._printed.decode(errors="replace").strip()
        raise NoReplyError(f"{reason}: {printed}" if printed else reason, is_final=is_final)

    def close(self) -> None:
        self.is_open = False
        self._channel.close()

    def _listen(self) -> str:
        """Hands each reply to its caller, until the connection ends. Gives the reason for that."""
        unfinished = bytearray()
        try:
            while self.is_open:
                with contextlib.suppress(TimeoutError):
                    if not (data := self._channel.receive(SEND_SECONDS)):
                        break
                    unfinished += data
                    if b"\n" in data:
                        *lines, unfinished = unfinished.split(b"\n")
                        for line in lines:
                            self._deliver(line)
        except (OSError, ValueError) as error:
            return f"the connection failed ({error})"
        self._printed += unfinished[-500:]
        return "its agent ended"

    def _deliver(self, line: bytearray) -> None:
        noise, is_reply, text = line.partition(REPLY_PREFIX.encode())
        if not is_reply:
            self._printed = (self._printed + noise + b"\n")[-500:]
            return
        reply, self._heard_at = json.loads(text), time.monotonic()
        if caller := self._waiting.get(reply["id"]):
            caller.set_result(reply)
