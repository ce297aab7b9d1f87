"""Starts a deployment's processes in order, and waits until it really serves."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from orchestrator.control.display import Phase, ShowPhases
from orchestrator.control.fleet import Fleet, Node, in_background
from orchestrator.control.launches import agent_launch, process_id
from orchestrator.control.probes import NOT_LISTENING, Probes
from orchestrator.control.watch import Observation, Watcher
from orchestrator.diagnostics import Diagnostic, RunError
from orchestrator.engines import engine_for
from orchestrator.plan import Process
from orchestrator.store.deployments import Deployment

RETRY_SECONDS = 0.1
ROUTER_SECONDS = 180
UNREACHABLE_SECONDS = 120
REQUEST_ATTEMPTS = 3


class Startup:
    def __init__(self, deployment: Deployment, fleet: Fleet, show: ShowPhases) -> None:
        self._deployment, self._plan, self._fleet = deployment, deployment.plan, fleet
        self._show = show
        self._probes = Probes(self._plan, fleet)
        self._watcher = Watcher(deployment, fleet)
        self._markers = engine_for(self._plan.engine, self._plan.engine_version).phases
        self._probed: dict[str, str] = {}  # the phase that HTTP shows, once a port is open
        self._logged: dict[str, str] = {}  # the last phase that the log showed
        self._all_reachable_at = time.monotonic()
        self._over = threading.Event()

    def run(self) -> None:
        """Raises RunError as soon as it cannot succeed, and leaves the teardown to the caller."""
        plan = self._plan
        try:
            with self._watcher:
                self._start(plan.ranks, self._probes.health, plan.startup_timeout)
                # Started sooner, the router would back off and find its workers seconds late.
                if plan.router:
                    self._start([plan.router], lambda _: self._probes.routing(), ROUTER_SECONDS)
                self._pass_a_request(plan.entry)
        finally:
            self._over.set()

    def _start(
        self, processes: Sequence[Process], probe: Callable[[Process], str], timeout: float
    ) -> None:
        names = {process.name for process in processes}

        def start(node: Node) -> None:
            for process in self._plan.on_host[node.host]:
                if process.name in names:
                    launch = agent_launch(self._deployment, process)
                    node.start(process_id(self._deployment, process), launch)

        self._fleet.each(start)
        waits = [in_background(self._until_healthy, process, probe) for process in processes]
        if not self._watch_until(waits, timeout):
            late = [p for p, healthy in zip(processes, waits, strict=True) if not healthy.done()]
            raise RunError(*(self._timed_out(process, timeout) for process in late))

    def _until_healthy(self, process: Process, probe: Callable[[Process], str]) -> None:
        while problem := probe(process):
            if problem != NOT_LISTENING:
                self._probed[process.name] = problem if process.role == "router" else "warming up"
            if self._over.wait(RETRY_SECONDS):
                return
        self._probed[process.name] = "healthy"

    def _pass_a_request(self, entry: Process) -> None:
        self._probed[entry.name] = "passing a request"
        problems = []
        for _ in range(REQUEST_ATTEMPTS):
            attempt = in_background(self._probes.completion)
            self._watch_until([attempt], float("inf"))
            if not attempt.result():
                self._probed = {process.name: "ready" for process in self._plan.processes}
                return self._show(self._phases())
            problems.append(attempt.result())
            # If the request killed a worker, that is the better thing to report.
            self._watch_until([Future()], timeout=0.5)
        # The router's answer seldom has the cause, and after retries it only says "no workers".
        tails = [
            f"{process.name} {line}"
            for process in self._plan.ranks
            for line in self._watcher.latest[process.name].last_lines.splitlines()[-3:]
        ]
        remedy = "Health checks do not use the KV transfer. Check rdma_devices and interface."
        raise RunError.of(
            "request-failed",
            f"every worker is healthy, but a request to {self._plan.url} failed: {problems[0]}",
            "\n".join([*tails, remedy]),
        )

    def _watch_until(self, futures: Sequence[Future[Any]], timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while True:
            pending = wait(futures, RETRY_SECONDS).not_done
            self._show(self._phases())
            self._raise_if_lost()
            if not pending or time.monotonic() > deadline:
                return not pending

    def _raise_if_lost(self) -> None:
        if exited := self._watcher.in_state("exited"):
            raise RunError(*(self._died(process, seen) for process, seen in exited))
        unreachable = self._watcher.in_state("unreachable")
        if not unreachable:
            self._all_reachable_at = time.monotonic()
        elif time.monotonic() - self._all_reachable_at > UNREACHABLE_SECONDS:
            raise RunError.of("unreachable", unreachable[0][1].tail)

    def _phases(self) -> list[Phase]:
        pairs = ((process, self._watcher.latest[process.name]) for process in self._plan.processes)
        return [Phase(process, self._phase(process, seen), seen.seconds) for process, seen in pairs]

    def _phase(self, process: Process, seen: Observation) -> str:
        if seen.state != "running":
            return "waiting" if seen.state == "absent" else seen.state
        for marker, phase in self._markers.items():
            if marker in seen.tail:
                self._logged[process.name] = phase
        default = "starting" if process.role == "router" else "loading"
        return self._probed.get(process.name) or self._logged.get(process.name, default)

    def _died(self, process: Process, seen: Observation) -> Diagnostic:
        message = f"{process.name} on {process.host} {seen.ending} after {seen.seconds:.0f} s"
        return Diagnostic(
            "error", "process-exited", message, seen.last_lines or "Its log is empty."
        )

    def _timed_out(self, process: Process, timeout: float) -> Diagnostic:
        seen = self._watcher.latest[process.name]
        message = (
            f"{process.name} on {process.host} was not healthy at {process.url} "
            f"after {timeout:g} s: it is {self._phase(process, seen)}"
        )
        remedy = "" if process.role == "router" else "If it is only slow, raise startup_timeout."
        return Diagnostic(
            "error", "startup-timeout", message, f"{seen.last_lines}\n{remedy}".strip()
        )
