"""What the nodes say about a deployment's processes, once or continuously."""

import contextlib
import re
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self

from orchestrator.agent.inspection import unreached
from orchestrator.control.deploy.launches import process_id
from orchestrator.control.fleet import Fleet, Node, in_background
from orchestrator.diagnostics import RunError
from orchestrator.plan import Process
from orchestrator.plan.secrets import mask, secrets_of
from orchestrator.store.deployments import Deployment

POLL_SECONDS = 0.25
LINK_POLL_SECONDS = 1
STATUS_SECONDS = 10
TAIL_LINES = 15
# A refusal there shows that a host is reachable, when a busy server's port drops the attempt.
CLOSED_PORT = 9

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")


@dataclass(frozen=True)
class Observation:
    state: Literal["absent", "running", "exited", "unreachable"]
    pid: int | None = None
    exit_status: int | None = None  # negative for a signal
    seconds: float | None = None
    ended_at: float | None = None  # by this machine's monotonic clock, since nodes' clocks differ
    has_rebooted: bool = False
    tail: str = ""  # the end of its log, or why its host is unreachable

    @property
    def ending(self) -> str:
        if self.has_rebooted and self.exit_status is None:
            return "is gone, because its node has rebooted"
        if self.exit_status is None:
            return "is gone, with no exit status"
        if self.exit_status >= 0:
            return f"exited with status {self.exit_status}"
        names = {int(number): number.name for number in signal.Signals}
        number = -self.exit_status
        return f"was killed by signal {number} ({names.get(number, 'real-time')})"

    @property
    def last_lines(self) -> list[str]:
        return log_lines(self.tail)[-TAIL_LINES:]


def log_lines(text: str) -> list[str]:
    return [line for line in _ESCAPES.sub("", text).splitlines() if line.strip()]


def observe(deployment: Deployment, node: Node) -> dict[str, Observation]:
    processes, secrets = deployment.plan.on_host[node.host], secrets_of(deployment.plan)

    def observation(process: Process, row: dict[str, Any]) -> Observation:
        if row["state"] == "absent":  # a reboot empties /tmp
            return Observation("exited" if deployment.instance(process).has_served else "absent")
        ago, tail = row.pop("ended_ago"), mask(row.pop("tail"), secrets)
        return Observation(**row, ended_at=ago and time.monotonic() - ago, tail=tail)

    try:
        ids = [process_id(deployment, process) for process in processes]
        rows = node.call("status", STATUS_SECONDS, processes=ids)
    except RunError as error:
        return {process.name: Observation("unreachable", tail=str(error)) for process in processes}
    return {p.name: observation(p, row) for p, row in zip(processes, rows, strict=True)}


def observe_all(deployment: Deployment, fleet: Fleet) -> dict[str, Observation]:
    by_host = fleet.each(lambda node: observe(deployment, node))
    return {name: seen for found in by_host.values() for name, seen in found.items()}


class Watcher:
    """Polls each host in a thread of its own, so that a slow one hides no death on another.

    It also tries the network that requests take, which may fail apart from the controller's.
    """

    def __init__(self, deployment: Deployment, fleet: Fleet) -> None:
        self._deployment, self._fleet = deployment, fleet
        self._stopped = threading.Event()
        self._outages: dict[tuple[str, str], tuple[float, str]] = {}  # how long so far, and why
        self.latest = {p.name: Observation("absent") for p in deployment.plan.processes}

    def __enter__(self) -> Self:
        plan = self._deployment.plan
        entry = plan.entry.host
        for host in plan.hosts:
            in_background(self._poll, self._fleet[host])
        ends = {
            p.host: [p.address, *list(p.ports.values())[:1], CLOSED_PORT] for p in plan.processes
        }
        first = {entry: ends.pop(entry)}

        def from_here() -> None:
            if not unreached(first):  # many controllers never can
                self._poll_links("this machine", lambda: unreached(first))

        in_background(from_here)
        if ends:
            node = self._fleet[entry]
            in_background(self._poll_links, entry, lambda: node.wait_for("unreached", peers=ends))
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()

    def in_state(self, state: str) -> list[tuple[Process, Observation]]:
        pairs = ((p, self.latest[p.name]) for p in self._deployment.plan.processes)
        return [(process, seen) for process, seen in pairs if seen.state == state]

    def cut_off(self, seconds: float) -> list[str]:
        """A sentence for each host that has not answered for this long."""
        on_host = self._deployment.plan.on_host
        return [
            f"{' and '.join(p.name for p in on_host[host])} on {host} cannot be reached "
            f"from {source} ({why})"
            for (source, host), (lasted, why) in self._outages.copy().items()
            if lasted >= seconds
        ]

    def _poll(self, node: Node) -> None:
        while not self._stopped.is_set():
            self.latest.update(observe(self._deployment, node))
            self._stopped.wait(POLL_SECONDS)

    def _poll_links(self, source: str, try_links: Callable[[], dict[str, str]]) -> None:
        since: dict[str, float] = {}
        while not self._stopped.is_set():
            began, failed = time.monotonic(), {}
            with contextlib.suppress(RunError):
                failed = try_links()
            for host in since.keys() - failed.keys():
                del since[host], self._outages[source, host]
            for host, why in failed.items():
                self._outages[source, host] = (
                    time.monotonic() - since.setdefault(host, began),
                    why,
                )
            self._stopped.wait(LINK_POLL_SECONDS)
