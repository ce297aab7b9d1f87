"""What the nodes say about a deployment's processes, once or continuously."""

import re
import signal
import threading
from dataclasses import dataclass
from typing import Literal, Self

from orchestrator.control.fleet import Fleet, Node, in_background
from orchestrator.control.launches import process_id
from orchestrator.diagnostics import RunError
from orchestrator.plan import Process
from orchestrator.store.deployments import Deployment

POLL_SECONDS = 0.25
STATUS_SECONDS = 10
TAIL_LINES = 15

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f]")


@dataclass(frozen=True)
class Observation:
    state: Literal["absent", "running", "exited", "unreachable"]
    pid: int | None = None
    exit_status: int | None = None  # negative for a signal
    seconds: float | None = None
    tail: str = ""  # the end of its log, or why its host is unreachable

    @property
    def ending(self) -> str:
        if self.exit_status is None:
            return "is gone, with no exit status"
        if self.exit_status >= 0:
            return f"exited with status {self.exit_status}"
        names = {int(number): number.name for number in signal.Signals}
        number = -self.exit_status
        return f"was killed by signal {number} ({names.get(number, 'real-time')})"

    @property
    def last_lines(self) -> str:
        lines = [_ESCAPES.sub("", line) for line in self.tail.splitlines()]
        return "\n".join([f"| {line}" for line in lines if line.strip()][-TAIL_LINES:])


def observe(deployment: Deployment, node: Node) -> dict[str, Observation]:
    processes = deployment.plan.on_host[node.host]
    try:
        ids = [process_id(deployment, process) for process in processes]
        found = [Observation(**row) for row in node.call("status", STATUS_SECONDS, processes=ids)]
    except RunError as error:
        found = [Observation("unreachable", tail=str(error))] * len(processes)
    return {process.name: seen for process, seen in zip(processes, found, strict=True)}


def observe_all(deployment: Deployment, fleet: Fleet) -> dict[str, Observation]:
    by_host = fleet.each(lambda node: observe(deployment, node))
    return {name: seen for found in by_host.values() for name, seen in found.items()}


class Watcher:
    """Polls each host in a thread of its own, so that a slow one hides no death on another."""

    def __init__(self, deployment: Deployment, fleet: Fleet) -> None:
        self._deployment, self._fleet = deployment, fleet
        self._stopped = threading.Event()
        self.latest = {p.name: Observation("absent") for p in deployment.plan.processes}

    def __enter__(self) -> Self:
        for host in self._deployment.plan.hosts:
            in_background(self._poll, self._fleet[host])
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def in_state(self, state: str) -> list[tuple[Process, Observation]]:
        pairs = ((p, self.latest[p.name]) for p in self._deployment.plan.processes)
        return [(process, seen) for process, seen in pairs if seen.state == state]

    def _poll(self, node: Node) -> None:
        while not self._stopped.is_set():
            self.latest.update(observe(self._deployment, node))
            self._stopped.wait(POLL_SECONDS)
