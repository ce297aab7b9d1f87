"""Starts a deployment's processes in order, and waits until the deployment really serves."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from orchestrator.adapters.containers import mpi
from orchestrator.adapters.failures import Failure
from orchestrator.deploy.checks.transfer import try_pairs, try_requests, unproven_transfer_warnings
from orchestrator.deploy.fleet import Fleet, Node
from orchestrator.deploy.fleet.launches import (
    agent_launch,
    awaits_daemon,
    container_of,
    process_id,
    runtime_of,
)
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.starting.load_progress import LoadProgress, ResourceUse
from orchestrator.deploy.watching.diagnosis import clues, diagnose, read_failures
from orchestrator.deploy.watching.probes import NOT_LISTENING, Probes
from orchestrator.deploy.watching.watcher import Watcher
from orchestrator.progress.events import Phase, Starting
from orchestrator.progress.reporter import Show
from orchestrator.progress.tasks import for_each
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.plan import Process

TICK_SECONDS = 0.05
RESOURCE_POLL_SECONDS = 0.5
ANSWERING_SECONDS = 0.15  # A health check that is not refused in this time is being answered.
FRONTEND_SECONDS = 180
UNREACHABLE_SECONDS = 120
REQUEST_ATTEMPTS = 3
DISCOVERY_SECONDS = 45  # A front end may list a worker this long before it can use the worker.
MPI_LOG_BYTES = 1 << 20  # So much of the end of mpirun's log is searched for daemons' commands.


class _Hang(NamedTuple):
    process: str
    message: str
    timeout_key: str  # the topology's key for the timeout that has run out


class Startup:
    """One attempt to start a plan's processes. Those that already run are only checked.

    While it waits, it reports each process's phase to `show`, and it raises RunError as soon as a
    process dies or hangs. It never stops a process.
    """

    def __init__(self, record: DeploymentRecord, fleet: Fleet, show: Show) -> None:
        self._record = record
        self._plan = record.plan
        self._fleet = fleet
        self._show = show
        self._probes = Probes(record.plan, fleet)
        self._watcher = Watcher(record, fleet)
        self._tasks = self._watcher.tasks
        self._began = self._all_reachable_at = time.monotonic()
        # All of these go by process name.
        self._progress: dict[str, LoadProgress] = {}  # for each process that has been started
        self._healthy: set[str] = set()
        self._check_sent_at: dict[str, float] = {}  # for each health check that is under way
        self._probed_phase: dict[str, str] = {}  # the phase that HTTP shows, once a port is open
        self._logged_phase: dict[str, str] = {}  # the last phase that the log showed

    def run(self) -> list[Diagnostic]:
        """Start every process, wait until a real request succeeds, and return any warnings."""
        with self._watcher:
            self._start_all()
            disagreements = self._tasks.start(self._probes.disagreements)
            for router in self._plan.routers:
                self._wait_for_router(router)
            self._watch_until(disagreements.done)
            _raise_if_any_error(disagreements.result())
            self._pass_a_request()
            return [*disagreements.result(), *unproven_transfer_warnings(self._probes)]

    def load_workers(self) -> None:
        """Start every process and test the workers directly, without waiting for the routers.

        This is for new workers that the running routers do not know yet.
        """
        with self._watcher:
            self._start_all()
            disagreements = self._tasks.start(self._probes.disagreements)
            pairs = self._tasks.start(try_pairs, self._probes)
            self._watch_until(lambda: disagreements.done() and pairs.done())
            _raise_if_any_error(disagreements.result())
            if problem := pairs.result():
                raise self._request_error(problem.text)

    # Starting the processes

    def _start_all(self) -> None:
        """Start each process once those that it depends on are up, and wait for healthy workers."""
        for wave in self._plan.waves:
            # A router that started sooner would back off, and find its workers seconds late. If it
            # started later, its own health checks would run after ours and not alongside them.
            self._wait_until_nearly_healthy({name for process in wave for name in process.after})
            self._start_wave(wave)
        self._watch_until(self._are_workers_healthy)
        self._refuse_foreign_servers(
            [process for process in self._plan.processes if process.kind != "frontend"]
        )

    def _start_wave(self, processes: Sequence[Process]) -> None:
        mpi_followers = [process for process in processes if awaits_daemon(self._record, process)]
        self._launch({process.name: "" for process in processes if process not in mpi_followers})
        for process in processes:
            now = time.monotonic()
            self._progress[process.name] = LoadProgress(advanced_at=now, alive_at=now)
            self._tasks.start(self._poll_progress, process)
            self._tasks.start(self._poll_health, process)
        if mpi_followers:
            self._start_mpi_daemons(mpi_followers)

    def _launch(self, daemons: Mapping[str, str]) -> None:
        """Start the processes with these names. Each maps to its MPI daemon's command, or to ""."""

        def start(node: Node) -> None:
            for process in self._plan.on_host[node.host]:
                if process.name in daemons:
                    launch = agent_launch(self._record, process, daemons[process.name])
                    node.start(process_id(self._record, process), launch)

        self._fleet.each(start, {self._plan.by_name[name].host for name in daemons})

    def _start_mpi_daemons(self, followers: Sequence[Process]) -> None:
        """Wait until mpirun has logged the daemons that it wants on other hosts, and start them."""
        daemons: dict[str, str] = {}

        def is_known_or_running(follower: Process) -> bool:
            if follower.name not in daemons:
                daemon = self._requested_daemon(follower)
                if daemon:
                    daemons[follower.name] = daemon
            return follower.name in daemons or self._watcher.latest[follower.name].state != "absent"

        self._watch_until(lambda: all(map(is_known_or_running, followers)))
        self._launch(daemons)

    def _requested_daemon(self, follower: Process) -> str | None:
        """Return the command that mpirun has logged for this process's host, or None so far."""
        leader = self._plan.worker_of(follower).leader
        if mpi.CALL not in self._watcher.latest[leader.name].tail:
            return None
        leader_id = process_id(self._record, leader)
        log = self._fleet[leader.host].read_log(leader_id, -MPI_LOG_BYTES, MPI_LOG_BYTES)
        return mpi.daemon_in(log.data.decode(errors="replace"), follower)

    # Polling, with two threads for each process

    def _poll_health(self, process: Process) -> None:
        """Repeat the process's health check until it passes."""
        name = process.name
        is_rank = process.kind == "rank"
        if process.kind == "frontend" and self._probes.frontend.discovers_workers:
            # Such a front end would log every check that comes before its workers are up.
            self._probed_phase[name] = "waiting for the workers"
            while not (self._are_workers_healthy() or self._tasks.stopped.wait(TICK_SECONDS)):
                pass
        while not self._tasks.stopped.is_set():
            self._check_sent_at[name] = time.monotonic()
            problem = self._probes.check(process)
            if not problem:
                self._probed_phase[name] = "healthy"
                self._healthy.add(name)
                return
            del self._check_sent_at[name]
            if problem != NOT_LISTENING:
                self._probed_phase[name] = "warming up" if is_rank else problem.text
            self._tasks.stopped.wait(2 * TICK_SECONDS if is_rank else TICK_SECONDS)

    def _poll_progress(self, process: Process) -> None:
        """Keep recording the process's resource use and log, until the process is healthy."""
        is_healthy = False
        while not is_healthy:
            # One more poll follows the health check, to show whose server has answered it.
            is_healthy = process.name in self._healthy
            use = self._resource_use(process)
            lines = self._watcher.latest[process.name].last_lines
            self._progress[process.name].note(time.monotonic(), use, self._phase(process), lines)
            if self._tasks.stopped.wait(RESOURCE_POLL_SECONDS):
                return

    def _resource_use(self, process: Process) -> ResourceUse | None:
        """Return the process's CPU, memory, I/O and ports, or None if the agent cannot see them."""
        if not runtime_of(self._record, process).shows_processes:
            return None
        try:
            reply = self._fleet[process.host].call(
                "activity",
                process=process_id(self._record, process),
                container=container_of(self._record, process),
                address=process.address,
                ports=list(process.ports.values()),
            )
        except RunError:
            return None
        return ResourceUse(**reply) if reply else None

    # Waiting

    def _watch_until(self, condition: Callable[[], bool], timeout: float = float("inf")) -> bool:
        """Wait for the condition, and return False on a timeout. Raise if the start fails first."""
        deadline = time.monotonic() + timeout
        while True:
            is_met = condition()
            self._show_phases()
            self._raise_if_failed()
            if is_met or time.monotonic() > deadline:
                return is_met
            time.sleep(TICK_SECONDS)

    def _are_workers_healthy(self) -> bool:
        return all(rank.name in self._healthy for rank in self._plan.ranks)

    def _wait_until_nearly_healthy(self, names: set[str]) -> None:
        if names:
            self._watch_until(lambda: all(map(self._is_nearly_healthy, names)))

    def _is_nearly_healthy(self, name: str) -> bool:
        """Return whether the process is healthy, or is an engine that is answering a health check.

        An engine's health check generates a token, and so takes a while.
        """
        if name in self._healthy:
            return True
        process = self._plan.by_name[name]
        if process.kind != "rank" or not self._probes.can_reach_engines:
            return False
        use = self._progress[name].latest
        has_open_port = use is not None and process.ports.get("http") in use.own_ports
        now = time.monotonic()
        is_answering = now - self._check_sent_at.get(name, now) > ANSWERING_SECONDS
        return is_answering and (has_open_port or name in self._probed_phase)

    def _wait_for_router(self, router: Process) -> None:
        if not self._watch_until(lambda: router.name in self._healthy, FRONTEND_SECONDS):
            state = f"is {self._phase(router)} after {FRONTEND_SECONDS} s"
            log = str(self._read_failures()[router.name])
            raise RunError.of("startup-timeout", f"{router.name} on {router.host} {state}", log)
        self._refuse_foreign_servers([router])
        if self._record.revision and self._probes.lists_dead_workers(router):
            self._probed_phase[router.name] = "forgetting a lost worker"
            self._watch_until(
                lambda: not self._probes.lists_dead_workers(router), DISCOVERY_SECONDS
            )

    def _pass_a_request(self) -> None:
        """Send real requests through the deployment, and raise if several attempts all fail."""
        self._probed_phase |= {entry.name: "passing a request" for entry in self._plan.entries}
        grace = DISCOVERY_SECONDS if self._probes.frontend.discovers_workers else 0
        failures_count_from = time.monotonic() + min(grace, self._plan.hang_timeout)
        problems: list[str] = []
        while len(problems) < REQUEST_ATTEMPTS:
            attempt = self._tasks.start(try_requests, self._probes)
            self._watch_until(attempt.done)
            problem = attempt.result()
            if not problem:
                phase = "healthy" if self._plan.benchmark_only else "ready"
                self._probed_phase = dict.fromkeys(self._plan.by_name, phase)
                self._show_phases()
                return
            if time.monotonic() >= failures_count_from:
                problems.append(problem.text)
            # If the request has killed a worker, that death is the better thing to report.
            self._watch_until(lambda: False, timeout=0.5)
        # The first problem says the most. Later, the router only answers that it has no workers.
        raise self._request_error(problems[0])

    # Failures

    def _raise_if_failed(self) -> None:
        if self._watcher.in_state("exited"):
            raise RunError(*diagnose(self._record, self._fleet, self._watcher.latest))
        self._raise_if_unreachable()
        suspects = []
        for name, progress in self._progress.items():
            use = progress.latest
            if use and use.foreign_ports:
                suspects.append(self._plan.by_name[name])
        self._refuse_foreign_servers(suspects)
        self._raise_if_hung()

    def _raise_if_unreachable(self) -> None:
        """Raise if orch, or the requests, have been unable to reach a host for too long."""
        patience = min(UNREACHABLE_SECONDS, self._plan.hang_timeout)
        unreachable = self._watcher.in_state("unreachable")
        if not unreachable:
            self._all_reachable_at = time.monotonic()
        elif time.monotonic() - self._all_reachable_at > patience:
            _, observation = unreachable[0]
            raise RunError.of("unreachable", observation.tail)
        if sentences := self._watcher.cut_off(patience):
            remedy = "Check that node, and the network between them."
            raise RunError.of("cut-off", sentences[0], remedy)

    def _refuse_foreign_servers(self, processes: Sequence[Process]) -> None:
        """Raise if another program listens on a port of one of these processes.

        Somebody else's server would pass every health check while ours is still loading.
        """
        by_name = {process.name: process for process in processes}
        uses = for_each(lambda name: self._resource_use(by_name[name]), by_name)
        for name, use in uses.items():
            if use and use.foreign_ports:
                raise RunError.of(
                    "foreign-server",
                    f"{by_name[name].host}: port {use.foreign_ports[0]}, which {name} "
                    "needs, is in use by a server that orch did not start for it",
                    "orch left that server alone. See `ss -ltnp` there, or change ports in the "
                    "cluster file.",
                )

    def _raise_if_hung(self) -> None:
        services = [[process] for process in self._plan.processes if process.kind == "service"]
        units = [*services, *(worker.ranks for worker in self._plan.workers)]
        hangs = [hang for hang in map(self._hang_of, units) if hang]
        if hangs:
            failures = self._read_failures()
            errors = [_hang_error(hang, failures.pop(hang.process)) for hang in hangs]
            raise RunError(*errors, *clues(self._plan, failures))

    def _hang_of(self, processes: Sequence[Process]) -> _Hang | None:
        """Describe how these processes of one worker or service have hung, or return None.

        A worker's ranks wait for one another, so the progress of any one counts for all of them.
        """
        plan = self._plan
        loading = [process for process in processes if process.name not in self._healthy]
        if not loading or loading[0].name not in self._progress:
            return None
        progresses = [self._progress[process.name] for process in loading]
        # Time counts only up to the oldest poll, since a slow poll says nothing about the process.
        now = min(progress.noted_at for progress in progresses)
        quiet = now - max(progress.alive_at for progress in progresses)
        stalled = now - max(progress.advanced_at for progress in progresses)
        is_overdue = now - self._began > plan.startup_timeout
        if quiet > plan.hang_timeout:
            why = f"for {quiet:.0f} s it has used no CPU, I/O or memory, and logged nothing new"
            key = "hang_timeout"
        elif is_overdue and stalled > min(plan.hang_timeout, plan.startup_timeout):
            why = (
                f"it has been starting for over {plan.startup_timeout:g} s, and has made no "
                f"progress for {stalled:.0f} s"
            )
            key = "startup_timeout"
        else:
            return None
        process = loading[0]
        message = f"{process.name} on {process.host} hung while {self._phase(process)}: {why}"
        return _Hang(process.name, message, key)

    def _request_error(self, problem: str) -> RunError:
        """Return the error for a request that failed although every worker is healthy."""
        if any(sign in problem for sign in ("HTTP 401", "HTTP 403", "Unauthorized")):
            remedy = (
                "The request's API key was refused. Set flags.api-key once, at the top of the "
                "topology, so that the workers, the router and orch all use the same one."
            )
        elif "HTTP 404" in problem:
            remedy = (
                f"The server has no model named {self._plan.served_as}. The front end's log may "
                "say why."
            )
        elif len(self._plan.groups) > 1:
            remedy = "Health checks do not use the KV transfer. Check rdma_devices and interface."
        else:
            remedy = (
                "Health checks do not send a real request. The servers' logs may say why this "
                "one failed."
            )
        error = Diagnostic(
            "error", "request-failed", f"every worker is healthy, but {problem}", remedy
        )
        return RunError(error, *clues(self._plan, self._read_failures()))

    def _read_failures(self) -> dict[str, Failure]:
        return read_failures(self._record, self._fleet, self._watcher.latest)

    # Progress

    def _show_phases(self) -> None:
        phases = [
            Phase(process.name, process.role, process.host, self._phase(process))
            for process in self._plan.processes
        ]
        self._show(Starting(tuple(phases)))

    def _phase(self, process: Process) -> str:
        """Return a few words on how far the process has started, such as "loading" or "healthy"."""
        name = process.name
        observation = self._watcher.latest[name]
        if observation.state == "absent":
            # A health check may be answered before the next poll has seen the process.
            return self._probed_phase.get(name, "waiting")
        if observation.state != "running":
            return observation.state
        for marker, phase in self._probes.engine.phases.items():
            if marker in observation.tail:
                self._logged_phase[name] = phase
        if self._record.instance(process).has_served:
            return self._probed_phase.get(name, "kept")
        default = "loading" if process.kind == "rank" else "starting"
        return self._probed_phase.get(name) or self._logged_phase.get(name, default)


def _raise_if_any_error(diagnostics: Sequence[Diagnostic]) -> None:
    if any(diagnostic.level == "error" for diagnostic in diagnostics):
        raise RunError(*diagnostics)


def _hang_error(hang: _Hang, failure: Failure) -> Diagnostic:
    is_explained = failure.cause and not failure.was_survived
    advice = (
        "To inspect the hung process, run again with --keep. If it is only slow, raise "
        f"{hang.timeout_key}."
    )
    remedy = str(failure) if is_explained else f"{failure}\n{advice}".strip()
    return Diagnostic("error", "startup-timeout", hang.message, remedy)
