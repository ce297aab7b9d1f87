"""Talks to the agent on each host, all hosts at once."""

import base64
import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Container, Iterable
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from orchestrator.agent import REPLY_PREFIX
from orchestrator.agent.bundle import bundle
from orchestrator.bench.plain_http import HttpError, Reply
from orchestrator.config.cluster import Cluster
from orchestrator.diagnostics import RunError
from orchestrator.transport import TRANSPORTS, Channel, Transport, UnreachableError

T = TypeVar("T")
Item = TypeVar("Item")

CALL_SECONDS = 90
RECONNECTIONS = 3
POLL_SECONDS = 0.03

# One line with no quotes of the shell's own, so that any login shell passes it through.
_BOOTSTRAP = (
    'import json, sys; text = json.loads(sys.stdin.readline()); scope = {"__name__": "agent"}; '
    'exec(text, scope); scope["serve"](sys.argv[1], text)'
)
_SOURCE = json.dumps(bundle()).encode() + b"\n"


class Node:
    """Connects on first use, and again after the connection drops."""

    def __init__(self, host: str, transport: Transport, python: str, work_dir: str) -> None:
        self.host = host
        self._transport = transport
        self._argv = [python, "-I", "-S", "-c", _BOOTSTRAP, work_dir]
        self._channel: Channel | None = None
        self._is_retired = False
        self._turn = threading.Lock()

    def call(self, method: str, timeout: float = CALL_SECONDS, **arguments: object) -> Any:
        """Call a method of the agent. Every one of them is safe to repeat."""
        request = json.dumps({"method": method, "arguments": arguments}).encode() + b"\n"
        with self._turn:
            reply = self._ask(request, timeout, RECONNECTIONS)
        if "error" in reply:
            raise RunError.of("node", f"{self.host}: {reply['error']}", reply["remedy"])
        return reply["result"]

    @property
    def network_name(self) -> str:
        return self._transport.network_name(self.host)

    def start(self, process: str, launch: dict[str, Any]) -> None:
        """Does nothing for a process that was started before."""
        supervisor = self.call("prepare", process=process)
        if supervisor and self._transport.kills_leftovers:
            self._transport.hold(
                self.host, [*supervisor, "--foreground"], json.dumps(launch).encode()
            )
        elif supervisor:
            self.call("start", process=process, supervisor=supervisor, launch=launch)
        deadline = time.monotonic() + CALL_SECONDS
        while self.call("status", processes=[process])[0]["state"] == "absent":
            if time.monotonic() > deadline:
                message = f"{self.host}: {process} did not start in {CALL_SECONDS} s"
                raise RunError.of("node", message, "Check that the job may start more steps.")
            time.sleep(POLL_SECONDS)

    def wait_for(self, task: str, **request: object) -> dict[str, Any]:
        """The result of a slow task, during which the agent answers other calls."""
        key = os.urandom(8).hex()
        while not (results := self.call("later", key=key, task=task, request=request)):
            time.sleep(POLL_SECONDS)
        return dict(results[0])

    def http(self, url: str, timeout: float, api_key: str | None, body: Any) -> Reply:
        """A request that is made from this node."""
        headers = {"Content-Type": "application/json"}
        headers |= {"Authorization": f"Bearer {api_key}"} if api_key else {}
        text = None if body is None else json.dumps(body)
        try:
            reply = self.wait_for("fetch", url=url, timeout=timeout, headers=headers, body=text)
        except RunError as error:
            raise HttpError(error) from None
        if "failure" in reply:
            raise HttpError(reply["failure"])
        return Reply(**reply)

    def read(self, method: str, offset: int, limit: int, **which: str) -> tuple[bytes, int]:
        """Part of a file or a log, and the offset at which that part ends."""
        part = self.call(method, CALL_SECONDS, offset=offset, limit=limit, **which)
        return base64.b64decode(part["data"]), part["end"]

    def retire(self) -> None:
        """For good, so that a probe that is still running does not connect again."""
        self._is_retired = True
        self.close()

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel:
            channel.close()

    def _ask(self, request: bytes, timeout: float, reconnections: int) -> dict[str, Any]:
        if self._is_retired:
            raise UnreachableError.of("unreachable", f"{self.host}: the connection is closed")
        began, channel, source = time.monotonic(), self._channel, b""
        if not channel:
            channel = self._channel = self._transport.open(self.host, self._argv)
            source = _SOURCE
        try:
            return self._exchange(channel, source + request, timeout)
        except UnreachableError:
            # A new connection that gave no answer in all that time will not do better next time.
            if not reconnections or (source and time.monotonic() - began > timeout):
                raise
        return self._ask(request, timeout, reconnections - 1)

    def _exchange(self, channel: Channel, request: bytes, timeout: float) -> dict[str, Any]:
        received, prefix, reason = bytearray(), REPLY_PREFIX.encode(), "its agent ended"
        try:
            # If the agent could not start, what it printed says more than the broken pipe.
            with contextlib.suppress(OSError):
                channel.send(request, timeout)
            while data := channel.receive(timeout):
                received += data
                if b"\n" in data and b"\n" in (reply := received.partition(prefix)[2]):
                    return dict(json.loads(reply.partition(b"\n")[0]))
        except TimeoutError:
            reason = f"no answer in {timeout:g} s"
        except (OSError, ValueError) as error:
            reason = f"the connection failed ({error})"
        self.close()
        printed = received.decode(errors="replace").strip()[-500:]
        raise UnreachableError.of(
            "unreachable",
            f"{self.host}: {reason}" + (f": {printed}" if printed else ""),
            f"Check that the host is up, and that {self._argv[0]} there is Python 3.8 or later "
            "(agent_python in the cluster file names another).",
        )


class Fleet:
    def __init__(self, cluster: Cluster, hosts: Iterable[str]) -> None:
        self.transport = transport = TRANSPORTS[cluster.transport](cluster)
        is_local = cluster.transport == "local"
        python = cluster.agent_python or (sys.executable if is_local else "python3")
        self._nodes = {host: Node(host, transport, python, cluster.work_dir) for host in hosts}

    def __getitem__(self, host: str) -> Node:
        return self._nodes[host]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.each(Node.retire)

    def attempt(
        self, action: Callable[[Node], T], only: Container[str] | None = None
    ) -> dict[str, T | RunError]:
        """Each host's result or failure. It waits for them all."""
        hosts = [host for host in self._nodes if only is None or host in only]
        return in_parallel(lambda host: action(self[host]), hosts)

    def each(self, action: Callable[[Node], T], only: Container[str] | None = None) -> dict[str, T]:
        """Each host's result. If any failed, one error reports them all."""
        results = self.attempt(action, only)
        if failures := [found for found in results.values() if isinstance(found, RunError)]:
            raise RunError(*(diagnostic for found in failures for diagnostic in found.diagnostics))
        return {host: found for host, found in results.items() if not isinstance(found, RunError)}


def in_background(action: Callable[..., T], *arguments: object) -> Future[T]:
    """Unlike a pool's threads, these do not hold up an exit while a dead host times out."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(action(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_parallel(action: Callable[[Item], T], items: Iterable[Item]) -> dict[Item, T | RunError]:
    results: dict[Item, T | RunError] = {}
    for item, future in {item: in_background(action, item) for item in items}.items():
        try:
            results[item] = future.result()
        except RunError as error:
            results[item] = error
    return results
