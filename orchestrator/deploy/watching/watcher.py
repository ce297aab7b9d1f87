"""What the nodes say about a deployment's processes, once or continuously."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

from orchestrator.adapters.failures.log import plain_lines
from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.deploy.fleet.launches import process_id
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.node.agent.inspection import unreached
from orchestrator.progress.tasks import TaskGroup
from orchestrator.spec.diagnostics import RunError
from orchestrator.spec.plan import Process
from orchestrator.spec.plan.secrets import mask, secrets_of

POLL_SECONDS = 0.25
LINK_POLL_SECONDS = 1
STATUS_SECONDS = 10
TAIL_LINES = 15
# Nothing listens on this port, so a live host refuses at once even if its server is too busy to.
CLOSED_PORT = 9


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
        return list(filter(None, plain_lines(self.tail)))[-TAIL_LINES:]


def observe(record: DeploymentRecord, node: Node) -> dict[str, Observation]:
    processes, secrets = record.plan.on_host[node.host], secrets_of(record.plan)
    ids = {process.name: process_id(record, process) for process in processes}
    served = [ids[process.name] for process in processes if record.instance(process).has_served]
    try:
        rows = node.call("status", STATUS_SECONDS, processes=list(ids.values()), started=served)
    except RunError as error:
        return dict.fromkeys(ids, Observation("unreachable", tail=str(error)))
    return {
        # A reboot empties /tmp, and leaves no trace of a process that has served.
        name: Observation("exited")
        if row["state"] == "absent" and ids[name] in served
        else observation_from(row, secrets)
        for name, row in zip(ids, rows, strict=True)
    }


def observation_from(row: dict[str, Any], secrets: Iterable[str]) -> Observation:
    """`row` is the agent's status of a process."""
    ago, tail = row.pop("ended_ago", None), mask(row.pop("tail", ""), secrets)
    return Observation(**row, ended_at=ago and time.monotonic() - ago, tail=tail)


def observe_all(record: DeploymentRecord, fleet: Fleet) -> dict[str, Observation]:
    by_host = fleet.each(lambda node: observe(record, node))
    return {name: seen for found in by_host.values() for name, seen in found.items()}


class Watcher:
    """Polls each host in a thread of its own, so that a slow one hides no death on another.

    It also tries the network that requests take, which may fail apart from the controller's.
    """

    def __init__(self, record: DeploymentRecord, fleet: Fleet) -> None:
        self._record, self._fleet = record, fleet
        self.tasks = TaskGroup()  # whoever watches may add tasks that end with it
        self._outages: dict[tuple[str, str], tuple[float, str]] = {}  # how long so far, and why
        self.latest = {p.name: Observation("absent") for p in record.plan.processes}

    def __enter__(self) -> Self:
        plan = self._record.plan
        entry = plan.entry.host
        for host in plan.hosts:
            self.tasks.start(self._poll, self._fleet[host])
        ends = {
            p.host: [p.address, *list(p.ports.values())[:1], CLOSED_PORT] for p in plan.processes
        }
        first = {entry: ends.pop(entry)}

        def from_here() -> None:
            if not unreached(first):  # many controllers never can
                self._poll_links("this machine", lambda: unreached(first))

        self.tasks.start(from_here)
        if ends:
            node = self._fleet[entry]
            self.tasks.start(self._poll_links, entry, lambda: node.call("unreached", peers=ends))
        return self

    def __exit__(self, *failure: object) -> None:
        self.tasks.__exit__(*failure)

    def in_state(self, state: str) -> list[tuple[Process, Observation]]:
        self.tasks.check()  # a watcher that has failed would see no death
        pairs = ((p, self.latest[p.name]) for p in self._record.plan.processes)
        return [(process, seen) for process, seen in pairs if seen.state == state]

    def cut_off(self, seconds: float) -> list[str]:
        """Gives a sentence for each host that has not answered for this long."""
        on_host = self._record.plan.on_host
        return [
            f"{' and '.join(p.name for p in on_host[host])} on {host} cannot be reached "
            f"from {source} ({why})"
            for (source, host), (lasted, why) in self._outages.copy().items()
            if lasted >= seconds
        ]

    def _poll(self, node: Node) -> None:
        while not self.tasks.stopped.is_set():
            self.latest.update(observe(self._record, node))
            self.tasks.stopped.wait(POLL_SECONDS)

    def _poll_links(self, source: str, try_links: Callable[[], dict[str, str]]) -> None:
        since: dict[str, float] = {}
        while not self.tasks.stopped.is_set():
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
            self.tasks.stopped.wait(LINK_POLL_SECONDS)
