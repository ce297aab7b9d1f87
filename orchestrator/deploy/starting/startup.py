"""Starts a deployment's processes in order, and waits until it really serves."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from orchestrator.adapters.containers import mpi
from orchestrator.adapters.failures import Failure
from orchestrator.deploy.checks.transfer import pass_a_request, try_pairs, unproven_transfer
from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.deploy.fleet.launches import (
    agent_launch,
    awaits_daemon,
    container_of,
    process_id,
    runtime_of,
)
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.starting.load_progress import Activity, LoadProgress
from orchestrator.deploy.watching.diagnosis import clues, diagnose, read_living
from orchestrator.deploy.watching.probes import NOT_LISTENING, Probes
from orchestrator.deploy.watching.watcher import Watcher
from orchestrator.progress.events import Phase, Starting
from orchestrator.progress.reporter import Show
from orchestrator.progress.tasks import for_each
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.plan import Process

TICK_SECONDS = 0.05
ACTIVITY_SECONDS = 0.5
ANSWERING_SECONDS = 0.15  # a health check that is not refused in this time is being answered
FRONTEND_SECONDS = 180
UNREACHABLE_SECONDS = 120
REQUEST_ATTEMPTS = 3
DISCOVERY_SECONDS = 45  # A front end may list a worker long before it can use it.
CALLS_BYTES = 1 << 20


class _Hang(NamedTuple):
    process: str
    message: str
    timeout: str  # the key of the one that has run out


class Startup:
    def __init__(self, record: DeploymentRecord, fleet: Fleet, show: Show) -> None:
        self._record, self._plan, self._fleet = record, record.plan, fleet
        self._show = show
        self._probes = Probes(self._plan, fleet)
        self._watcher = Watcher(record, fleet)
        self._tasks = self._watcher.tasks
        self._began = self._all_reachable_at = time.monotonic()
        self._progress: dict[str, LoadProgress] = {}  # of each process that has been started
        self._healthy: set[str] = set()
        self._asked_at: dict[str, float] = {}  # for each health check that is under way
        self._probed: dict[str, str] = {}  # the phase that HTTP shows, once a port is open
        self._logged: dict[str, str] = {}  # the last phase that the log showed

    def run(self) -> list[Diagnostic]:
        """Returns warnings. Raises RunError as soon as it cannot succeed, and stops nothing."""
        plan = self._plan
        with self._watcher:
            self._start_all()
            reports = self._tasks.start(self._probes.disagreements)
            for router in plan.routers:
                self._wait_for_frontend(router)
            self._watch_until(reports.done)
            if any(found.level == "error" for found in reports.result()):
                raise RunError(*reports.result())
            self._pass_a_request()
            return [*reports.result(), *unproven_transfer(self._probes)]

    def load_workers(self) -> None:
        """Goes as far as `run` can without a front end that routes to every worker."""
        with self._watcher:
            self._start_all()
            reports = self._tasks.start(self._probes.disagreements)
            pairs = self._tasks.start(try_pairs, self._probes)
            self._watch_until(lambda: reports.done() and pairs.done())
            if any(found.level == "error" for found in reports.result()):
                raise RunError(*reports.result())
            if problem := pairs.result():
                raise self._request_failed(problem.text)

    def _start_all(self) -> None:
        for wave in self._plan.waves:
            # Started sooner, a router would back off and find its workers seconds late.
            # Started later, its own health check would follow ours and not run beside it.
            self._wait_until_nearly_healthy({name for p in wave for name in p.after})
            self._start(wave)
        self._watch_until(self._are_workers_healthy)
        self._refuse_strangers([p for p in self._plan.processes if p.kind != "frontend"])

    def _start(self, processes: Sequence[Process]) -> None:
        followers = {p.name: p for p in processes if awaits_daemon(self._record, p)}
        self._launch({p.name: "" for p in processes if p.name not in followers})
        for process in processes:
            self._progress[process.name] = LoadProgress(now := time.monotonic(), now)
            self._tasks.start(self._follow_progress, process)
            self._tasks.start(self._until_healthy, process)
        if followers:
            self._start_daemons(list(followers.values()))

    def _launch(self, daemons: Mapping[str, str]) -> None:
        """Starts the processes with these names. Each maps to its MPI daemon, if it has one."""

        def start(node: Node) -> None:
            for process in self._plan.on_host[node.host]:
                if process.name in daemons:
                    launch = agent_launch(self._record, process, daemons[process.name])
                    node.start(process_id(self._record, process), launch)

        self._fleet.each(start, {self._plan.by_name[name].host for name in daemons})

    def _start_daemons(self, followers: Sequence[Process]) -> None:
        daemons: dict[str, str] = {}

        def is_settled(follower: Process) -> bool:
            leader, seen = self._plan.worker_of(follower).leader, self._watcher.latest
            if follower.name not in daemons and mpi.CALL in seen[leader.name].tail:
                node, log = self._fleet[leader.host], process_id(self._record, leader)
                calls = node.read_log(log, -CALLS_BYTES, CALLS_BYTES).data.decode(errors="replace")
                if daemon := mpi.daemon_in(calls, follower):
                    daemons[follower.name] = daemon
            return follower.name in daemons or seen[follower.name].state != "absent"

        self._watch_until(lambda: all(map(is_settled, followers)))
        self._launch(daemons)

    def _until_healthy(self, process: Process) -> None:
        is_rank = process.kind == "rank"
        if process.kind == "frontend" and self._probes.frontend.discovers_workers:
            self._probed[process.name] = "waiting for the workers"  # It would log every probe.
            while not (self._are_workers_healthy() or self._tasks.stopped.wait(TICK_SECONDS)):
                pass
        while not self._tasks.stopped.is_set():
            self._asked_at[process.name] = time.monotonic()
            if not (problem := self._probes.check(process)):
                self._probed[process.name] = "healthy"
                self._healthy.add(process.name)
                return
            del self._asked_at[process.name]
            if problem != NOT_LISTENING:
                self._probed[process.name] = "warming up" if is_rank else problem.text
            self._tasks.stopped.wait(2 * TICK_SECONDS if is_rank else TICK_SECONDS)

    def _are_workers_healthy(self) -> bool:
        return all(rank.name in self._healthy for rank in self._plan.ranks)

    def _wait_until_nearly_healthy(self, names: set[str]) -> None:
        if names:
            self._watch_until(lambda: all(map(self._is_nearly_healthy, names)))

    def _is_nearly_healthy(self, name: str) -> bool:
        process = self._plan.by_name[name]
        now, activity = time.monotonic(), self._progress[process.name].latest
        is_open = process.name in self._probed or bool(
            activity and process.ports.get("http") in activity.own_ports
        )
        is_answering = now - self._asked_at.get(process.name, now) > ANSWERING_SECONDS
        is_slow_to_answer = process.kind == "rank" and self._probes.reach_engine
        return name in self._healthy or (is_slow_to_answer and is_open and is_answering)

    def _follow_progress(self, process: Process) -> None:
        is_healthy = False
        while not is_healthy:
            is_healthy = process.name in self._healthy  # one more look shows who answered
            activity, lines = self._activity(process), self._watcher.latest[process.name].last_lines
            phase = self._phase(process)
            self._progress[process.name].note(time.monotonic(), activity, phase, lines)
            if self._tasks.stopped.wait(ACTIVITY_SECONDS):
                return

    def _activity(self, process: Process) -> Activity | None:
        with contextlib.suppress(RunError):
            if runtime_of(self._record, process).shows_processes and (
                found := self._fleet[process.host].call(
                    "activity",
                    process=process_id(self._record, process),
                    container=container_of(self._record, process),
                    address=process.address,
                    ports=list(process.ports.values()),
                )
            ):
                return Activity(**found)
        return None

    def _refuse_strangers(self, processes: Sequence[Process]) -> None:
        """Somebody else's server would pass every health check, while ours is still loading."""
        by_name = {process.name: process for process in processes}
        activities = for_each(lambda name: self._activity(by_name[name]), by_name)
        for process in processes:
            if (activity := activities[process.name]) and activity.foreign_ports:
                raise RunError.of(
                    "foreign-server",
                    f"{process.host}: port {activity.foreign_ports[0]}, which {process.name} "
                    "needs, is in use by a server that orch did not start for it",
                    "It was left alone. See `ss -ltnp` there, or change ports in the cluster file.",
                )

    def _wait_for_frontend(self, process: Process) -> None:
        if not self._watch_until(lambda: process.name in self._healthy, FRONTEND_SECONDS):
            state = f"is {self._phase(process)} after {FRONTEND_SECONDS} s"
            lines = str(self._read_logs()[process.name])
            raise RunError.of("startup-timeout", f"{process.name} on {process.host} {state}", lines)
        self._refuse_strangers([process])
        if self._record.revision and self._probes.lists_too_many(process):
            self._probed[process.name] = "forgetting a lost worker"
            self._watch_until(lambda: not self._probes.lists_too_many(process), DISCOVERY_SECONDS)

    def _pass_a_request(self) -> None:
        self._probed |= {entry.name: "passing a request" for entry in self._plan.entries}
        grace = DISCOVERY_SECONDS if self._probes.frontend.discovers_workers else 0
        counted_from = time.monotonic() + min(grace, self._plan.hang_timeout)
        problems: list[str] = []
        while len(problems) < REQUEST_ATTEMPTS:
            attempt = self._tasks.start(pass_a_request, self._probes)
            self._watch_until(attempt.done)
            if not (problem := attempt.result()):
                phase = "healthy" if self._plan.benchmark_only else "ready"
                self._probed = {process.name: phase for process in self._plan.processes}
                return self._show(self._phases())
            problems += [problem.text] if time.monotonic() >= counted_from else []
            # If the request killed a worker, that is the better thing to report.
            self._watch_until(lambda: False, timeout=0.5)
        # After retries, the router's answer only says "no workers".
        raise self._request_failed(problems[0])

    def _request_failed(self, problem: str) -> RunError:
        remedy = "Health checks run no request. The servers' logs may say why it failed."
        if len(self._plan.groups) > 1:
            remedy = "Health checks do not use the KV transfer. Check rdma_devices and interface."
        if "HTTP 404" in problem:
            remedy = f"It knows no model {self._plan.served_as}. The front end's log may say why."
        if any(sign in problem for sign in ("HTTP 401", "HTTP 403", "Unauthorized")):
            remedy = (
                "It was refused for its key. Give flags.api-key once, at the top of the topology, "
                "so that the workers, the router and orch all use the same one."
            )
        message = f"every worker is healthy, but {problem}"
        failure = Diagnostic("error", "request-failed", message, remedy)
        return RunError(failure, *clues(self._plan, self._read_logs()))

    def _watch_until(self, condition: Callable[[], bool], timeout: float = float("inf")) -> bool:
        deadline = time.monotonic() + timeout
        while True:
            is_met = condition()
            self._show(self._phases())
            self._raise_if_lost()
            if is_met or time.monotonic() > deadline:
                return is_met
            time.sleep(TICK_SECONDS)

    def _raise_if_lost(self) -> None:
        if self._watcher.in_state("exited"):
            raise RunError(*diagnose(self._record, self._fleet, self._watcher.latest))
        patience = min(UNREACHABLE_SECONDS, self._plan.hang_timeout)
        if not (unreachable := self._watcher.in_state("unreachable")):
            self._all_reachable_at = time.monotonic()
        elif time.monotonic() - self._all_reachable_at > patience:
            raise RunError.of("unreachable", unreachable[0][1].tail)
        for sentence in self._watcher.cut_off(patience):
            raise RunError.of("cut-off", sentence, "Check that node, and the network between them.")
        latest = {name: progress.latest for name, progress in self._progress.items()}
        suspects = [
            p for p in self._plan.processes if (a := latest.get(p.name)) and a.foreign_ports
        ]
        self._refuse_strangers(suspects)
        services = ([process] for process in self._plan.processes if process.kind == "service")
        units = (*services, *(worker.ranks for worker in self._plan.workers))
        if hung := list(filter(None, map(self._hang_of, units))):
            logs = self._read_logs()
            errors = [_hang_error(hang, logs.pop(hang.process)) for hang in hung]
            raise RunError(*errors, *clues(self._plan, logs))

    def _read_logs(self) -> dict[str, Failure]:
        return read_living(self._record, self._fleet, self._watcher.latest)

    def _hang_of(self, ranks: Sequence[Process]) -> _Hang | None:
        """A worker's ranks wait for one another, so the progress of any one counts for all."""
        late = [rank for rank in ranks if rank.name not in self._healthy]
        if not late or late[0].name not in self._progress:
            return None
        plan, process = self._plan, late[0]
        progress = [self._progress[rank.name] for rank in late]
        now = min(each.noted_at for each in progress)  # not later, as a slow poll proves nothing
        quiet = now - max(each.alive_at for each in progress)
        stalled = now - max(each.advanced_at for each in progress)
        is_overdue = now - self._began > plan.startup_timeout
        if quiet > plan.hang_timeout:
            why, key = f"for {quiet:.0f} s it has used no CPU, I/O or memory, and", "hang_timeout"
            why += " logged nothing new"
        elif is_overdue and stalled > min(plan.hang_timeout, plan.startup_timeout):
            why = f"it is past {plan.startup_timeout:g} s, and made no progress for {stalled:.0f} s"
            key = "startup_timeout"
        else:
            return None
        message = f"{process.name} on {process.host} hung while {self._phase(process)}: {why}"
        return _Hang(process.name, message, key)

    def _phases(self) -> Starting:
        phases = (Phase(p.name, p.role, p.host, self._phase(p)) for p in self._plan.processes)
        return Starting(tuple(phases))

    def _phase(self, process: Process) -> str:
        seen = self._watcher.latest[process.name]
        if seen.state != "running":
            is_unseen = seen.state == "absent"  # a probe may be answered before the next poll
            return self._probed.get(process.name, "waiting") if is_unseen else seen.state
        for marker, phase in self._probes.engine.phases.items():
            if marker in seen.tail:
                self._logged[process.name] = phase
        default = "loading" if process.kind == "rank" else "starting"
        if self._record.instance(process).has_served:
            return self._probed.get(process.name, "kept")
        return self._probed.get(process.name) or self._logged.get(process.name, default)


def _hang_error(hang: _Hang, log: Failure) -> Diagnostic:
    is_explained = log.cause and not log.was_survived
    advice = f"Look at it alive with --keep. If it is only slow, raise {hang.timeout}."
    remedy = str(log) if is_explained else f"{log}\n{advice}".strip()
    return Diagnostic("error", "startup-timeout", hang.message, remedy)
