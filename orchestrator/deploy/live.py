"""The live deployment: the one object through which a deployment is started, used and stopped."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn, Self

from orchestrator.adapters.failures import Failure
from orchestrator.deploy.changes.reconcile import Changes, from_nothing
from orchestrator.deploy.changes.routing import Routing
from orchestrator.deploy.changes.transition import Transition
from orchestrator.deploy.checks.answers import AnswerCheck
from orchestrator.deploy.checks.capacity import (
    capacity_warnings,
    describe_capacities,
    read_capacities,
)
from orchestrator.deploy.controller import Controller
from orchestrator.deploy.doctor.findings import Findings, Surveys
from orchestrator.deploy.fleet import Fleet
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.starting.preflight import Preflight
from orchestrator.deploy.starting.startup import Startup
from orchestrator.deploy.store import footprint_of
from orchestrator.deploy.teardown import (
    GRACE_SECONDS,
    IDLE_GRACE_SECONDS,
    Stopped,
    copy_logs,
    stop_deployments,
    stop_processes,
    take_down,
)
from orchestrator.deploy.telemetry.activity import Activity, watch_activity
from orchestrator.deploy.telemetry.profiler import Profiler
from orchestrator.deploy.telemetry.sources import Source, sources_of
from orchestrator.deploy.watching.diagnosis import diagnose, read_failures
from orchestrator.deploy.watching.logs import read_logs
from orchestrator.deploy.watching.probes import Probes
from orchestrator.deploy.watching.status import Status, deployment_status
from orchestrator.deploy.watching.watcher import Observation, Watcher, observe_all
from orchestrator.progress.events import Progress
from orchestrator.results.store.files import write_file
from orchestrator.results.store.run_folder import DIAGNOSIS
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.plan.secrets import mask, secrets_of
from orchestrator.spec.secrets.recognition import distinctive_secrets


@dataclass(frozen=True)
class LaunchOptions:
    """How a deployment is started or changed."""

    preflight: bool = True  # whether to check the nodes first
    cold: bool = False  # whether to restart even the processes that could be kept
    keep: bool = False  # whether to leave everything running after a failure
    forget: bool = False  # whether to give up on unreachable hosts that the new plan does not use
    keeps_serving: bool = False  # whether clients may be sending requests, which must not fail
    canary: bool = False  # whether to check the model's answers. A sweep does that by itself.


class _NonsenseError(RunError):
    """New workers have loaded, but their answers to the canary's test questions are nonsense."""


class LiveDeployment:
    """A deployment's record together with connections to its hosts.

    For a stored record, make one with `with LiveDeployment(controller, record) as live`. For a new
    plan, `prepare_deployment` makes one, whose processes do not run until `start` is called.
    Leaving the block closes the connections and stops nothing.
    """

    def __init__(
        self,
        controller: Controller,
        record: DeploymentRecord,
        fleet: Fleet | None = None,
        surveys: Surveys | None = None,
    ) -> None:
        self.controller = controller
        self.store = controller.store
        self.reporter = controller.reporter
        self.record = record  # It is replaced as processes start and stop.
        self.fleet = fleet or controller.connect(record.cluster, record.plan.hosts)
        # What each host reported of itself, if the plan has just been compiled from that.
        self._surveys = surveys or {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.fleet.close()

    @property
    def plan(self) -> Plan:
        return self.record.plan

    # Starting, changing and stopping

    def start(self, options: LaunchOptions, logs: Path) -> None:
        """Start the plan, or change the running deployment to the plan, and wait until it serves.

        After a failure, this stops the processes that have not served before, saves the logs in
        `logs`, and raises RunError. If the only failure is that the model's answers look like
        nonsense, the workers stay loaded, since that check may be mistaken.
        """
        with self.store.lock(self.record.key, "up"):
            serving_routers = self._clear_the_way(options)
            self.reporter.cancel.raise_if_cancelled()  # The user may have left during preflight.
            # The record is saved first, so that `down` finds every process if orch is killed.
            self.store.save(self.record)
            try:
                if serving_routers:
                    self._hand_over(serving_routers, check_answers=options.canary)
                with self.reporter.steps() as show:
                    warnings = Startup(self.record, self.fleet, show).run()
            except _NonsenseError as failure:
                self._fail_canary(failure.diagnostics, logs, "the new workers get no requests")
            except RunError as failure:
                self.save_diagnosis(failure.diagnostics, logs)
                with self.reporter.uninterrupted():
                    notes = self._clean_up_after_failure(options, logs)
                raise RunError(*failure.diagnostics, *notes) from None
            self._mark_ready(warnings, logs, check_answers=options.canary)

    def preview(self, options: LaunchOptions) -> Changes:
        """Return what `start` would keep, start, restart and stop, without doing any of that."""
        running = self.store.get(self.record.key)
        if not running:
            return from_nothing(self.record)
        with self._transition_from(running, options) as transition:
            return transition.changes

    def repair(self, logs: Path, *, keeps_serving: bool = False) -> None:
        """Restart the processes that have died, after waiting for unreachable hosts to return.

        `keeps_serving` is for `orch up`, whose routers go on taking requests meanwhile.
        """
        deadline = time.monotonic() + self.plan.hang_timeout
        with self.reporter.steps() as show:
            while time.monotonic() < deadline and self._has_process_in_state("unreachable"):
                show(Progress("waiting for the hosts to answer"))
                time.sleep(1)
        with self.store.lock(self.record.key, "up" if keeps_serving else "sweep --retries"):
            current = self.store.reload(self.record)
            if not current:
                message = f"{self.record.name} was taken down, so it is not restarted"
                raise RunError.of(
                    "taken-down", message, "Start it again, and continue with --resume."
                )
            self.record = current
            self.start(LaunchOptions(preflight=False, keeps_serving=keeps_serving), logs)

    def stop(self, *, forget: bool = False) -> None:
        """Take this deployment down. A later deployment that has the same name is left alone.

        With `forget`, the record is removed even if some hosts cannot be reached.
        """
        stop_deployments(self.controller, [footprint_of(self.record)], forget=forget)

    # Asking and watching

    @property
    def probes(self) -> Probes:
        """The HTTP requests that orch can make to the servers, such as health checks."""
        return Probes(self.plan, self.fleet)

    def examine(self) -> Findings:
        """Run every check of the nodes that a launch would run, and return the results by host."""
        running = self.store.get(self.record.key)
        return self._preflight().examine(running.plan.processes if running else ())

    def status(self, *, probe: bool = True) -> Status:
        """Return the state of every process. Without `probe`, a running process counts as ready."""
        return deployment_status(self.record, self.fleet, probe=probe)

    def observe(self) -> dict[str, Observation]:
        """Ask the hosts once which processes are running, and return the answers by name."""
        return observe_all(self.record, self.fleet)

    def watcher(self) -> Watcher:
        """Return a context manager that polls the processes in the background while it is open."""
        return Watcher(self.record, self.fleet)

    def require_serving(self) -> None:
        """Raise RunError unless the deployment became ready and none of its processes has died."""
        if not self.record.ready:
            remedy = "Let `orch up` finish, or run it again."
            raise RunError.of("not-ready", f"{self.record.name} is not ready yet", remedy)
        observations = self.observe()
        if any(observation.state == "exited" for observation in observations.values()):
            advice = (
                "`orch up` or --retries restarts the dead process, and the other workers stay "
                "loaded"
            )
            raise RunError(*self.diagnose(observations), Diagnostic("note", "restart", advice))

    def diagnose(self, observations: Mapping[str, Observation]) -> list[Diagnostic]:
        """Explain which process died first and why. `observations` must include a dead process."""
        return diagnose(self.record, self.fleet, observations)

    def read_failures(self, observations: Mapping[str, Observation]) -> dict[str, Failure]:
        """Return the errors in each process's log, by name, for a failure in which nothing died."""
        return read_failures(self.record, self.fleet, observations)

    def sources(self) -> list[Source]:
        """Return all that can be sampled: the servers' metrics, and the nodes' GPUs and NICs."""
        return sources_of(self.record, self.fleet)

    def activity(self) -> Iterator[list[Activity]]:
        """Yield what each worker and router is doing, every two seconds.

        Raise InputError once the deployment has been taken down.
        """
        for activities in watch_activity(self.plan, self.sources()):
            yield activities
            self.store.require(self.record)

    def profiler(self, worker: str | None, steps: int) -> Profiler:
        """Return a profiler for `steps` engine steps of a worker, given by its name or its role."""
        return Profiler(self.record, self.fleet, self.reporter, worker, steps)

    # Logs

    def read_logs(self, name: str | None, lines: int, *, follow: bool) -> Iterator[tuple[str, str]]:
        """Yield (process name, line) for the last lines of each log, and with `follow` new ones.

        `name` is that of a process or a role, or None for all processes.
        """
        return read_logs(self.record, self.fleet, name, lines, follow=follow)

    def save_logs(self, logs: Path) -> list[Diagnostic]:
        """Copy every process's log into the folder, and return a warning for each that failed."""
        return copy_logs(self.controller, footprint_of(self.record), self.fleet, logs)

    @contextlib.contextmanager
    def saving_logs(self, logs: Path) -> Iterator[None]:
        """Copy every process's log into the folder when the block ends, however it ends.

        A scheduler that cancels a job may kill orch itself. If the logs are on a shared disk, the
        next command that finds the job ended copies them.
        """
        with contextlib.ExitStack() as stack:
            if self.fleet.allocation.keeps_logs_on_shared_disk:
                stack.enter_context(self.store.expecting_logs(self.record.key, logs))
            try:
                yield
            finally:
                self.reporter.report(self.save_logs(logs))

    def save_diagnosis(self, diagnostics: Sequence[Diagnostic], logs: Path) -> None:
        """Write a failure's explanation to diagnosis.txt in the folder, with secrets masked."""
        text = "".join(f"{diagnostic.level}: {diagnostic}\n" for diagnostic in diagnostics)
        masked_text = mask(text, distinctive_secrets(secrets_of(self.plan)))
        with contextlib.suppress(RunError):  # The caller also prints the text, so nothing is lost.
            write_file(logs / DIAGNOSIS, masked_text.encode(errors="replace"))

    # The steps of `start`

    def _clear_the_way(self, options: LaunchOptions) -> Sequence[Process]:
        """Check the nodes, and stop the running processes that the new plan cannot keep.

        Return the routers that go on serving while their workers change.
        """
        running = self.store.get(self.record.key)
        if not running:
            self._preflight().run(check=options.preflight)
            self.reporter.say(f"Starting {self.record.title}")
            return ()
        with self._transition_from(running, options) as transition:
            changes = transition.changes
            self.reporter.say(transition.summary)
            if changes.stopping or changes.starting:
                with self.store.traffic_lock(running.key, "up"):
                    self._preflight().run(check=options.preflight, scope=transition.scope)
                    self.store.save(replace(running, ready=False))
                    transition.stop_old_processes()
        self.record = replace(changes.record, canary_failure=running.canary_failure)
        return changes.serving

    def _hand_over(self, routers: Sequence[Process], *, check_answers: bool) -> None:
        """Load and check the new workers, and then add them to the routers that are serving.

        A router that cannot add workers is stopped, so that it is started again with all of them.
        """
        record, plan = self.record, self.plan
        with self.reporter.steps() as show:
            Startup(record, self.fleet, show).load_workers()
        if check_answers:
            new = [
                worker for worker in plan.workers if not record.instance(worker.leader).has_served
            ]
            if failures := AnswerCheck(record, self.fleet, self.reporter).check_workers(new):
                raise _NonsenseError(*failures)
        routing = Routing(record, self.fleet, self.reporter)
        restarting = {router.name for router in routers if not routing.add_workers_to(router)}
        if not restarting:
            return
        self.reporter.say(f"Restarting {', '.join(sorted(restarting))} with the new workers")
        logs = self.store.logs(record.key) / "replaced"
        self.reporter.report(self._stop_processes(restarting, logs, GRACE_SECONDS).unsaved)
        kept = {
            process.name: record.instance(process)
            for process in plan.processes
            if process.name not in restarting
        }
        self.record = replace(record, instances=kept, revision=record.revision + 1)
        self.store.save(self.record)

    def _mark_ready(self, warnings: list[Diagnostic], logs: Path, *, check_answers: bool) -> None:
        """Report the KV capacities, check the model's answers, and record that all is serving."""
        record = self.record
        capacities = read_capacities(record, self.fleet)
        for sentence in describe_capacities(capacities):
            self.reporter.say(sentence)
        self.reporter.report([*warnings, *capacity_warnings(self.plan, capacities)])
        diagnostics: list[Diagnostic] = []
        if check_answers:
            check = AnswerCheck(record, self.fleet, self.reporter)
            diagnostics = check.check_workers(self.plan.workers) or check.check_endpoint()
        instances = {
            process.name: replace(record.instance(process), has_served=True)
            for process in self.plan.processes
        }
        self.record = replace(
            record, ready=True, instances=instances, capacities=capacities, canary_failure=""
        )
        if any(diagnostic.level == "error" for diagnostic in diagnostics):
            self._fail_canary(diagnostics, logs, f"{self.plan.url} still takes requests")
        self.reporter.report(diagnostics)
        try:
            self.store.save(self.record)
        except RunError as error:
            raise RunError(
                *error.diagnostics, _left_up_note("the whole deployment is still up")
            ) from None

    def _fail_canary(self, failures: Sequence[Diagnostic], logs: Path, traffic: str) -> NoReturn:
        """Record that the model's answers are nonsense and raise RunError, but stop nothing.

        `traffic` is a phrase that tells the user whether requests reach those workers.
        """
        self.record = replace(self.record, canary_failure=failures[0].message)
        self.store.save(self.record)
        self.save_diagnosis(failures, logs)
        message = f"{self.record.name} is not ready. Its workers stay loaded, and {traffic}"
        remedy = (
            "Fix the cause and run `orch up` again, which restarts only what changed. If such "
            "answers are expected of this model, add --no-canary. `orch down` stops everything."
        )
        raise RunError(*failures, Diagnostic("note", "left-up", message, remedy)) from None

    def _clean_up_after_failure(self, options: LaunchOptions, logs: Path) -> list[Diagnostic]:
        """Stop the processes that have never served, and return notes on what is left running."""
        record, processes = self.record, self.plan.processes
        new = {process.name for process in processes if not record.instance(process).has_served}
        try:
            if not options.keep and len(new) == len(processes):
                stopped = take_down(self.controller, footprint_of(record), logs, IDLE_GRACE_SECONDS)
                note = Diagnostic(
                    "note",
                    "taken-down",
                    f"the whole deployment was taken down; {stopped.about_logs}",
                )
                return [*stopped.unsaved, note]
            unsaved = self.save_logs(logs)
            if options.keeps_serving and not options.keep:
                Routing(record, self.fleet, self.reporter).withdraw(new)
            stopped = self._stop_processes(set() if options.keep else new, logs, IDLE_GRACE_SECONDS)
        except RunError as error:
            return list(error.diagnostics)
        stopped.unsaved = list(dict.fromkeys([*unsaved, *stopped.unsaved]))
        if record.belongs_to_a_run:  # The run reports what is left up when it ends.
            return stopped.unsaved
        what = "the rest of the deployment" if options.keep else "every process that was serving"
        return [*stopped.unsaved, _left_up_note(f"{what} is still up; {stopped.about_logs}")]

    def _preflight(self) -> Preflight:
        return Preflight(self.controller, self.record, self.fleet, self._surveys)

    @contextlib.contextmanager
    def _transition_from(
        self, running: DeploymentRecord, options: LaunchOptions
    ) -> Iterator[Transition]:
        """Connect to the running deployment's hosts, and work out how to change it to this plan."""
        with self.controller.connect(running.cluster, running.plan.hosts) as fleet:
            yield Transition(
                self.controller,
                running,
                fleet,
                self.record,
                cold=options.cold,
                forget=options.forget,
                keeps_serving=options.keeps_serving,
            )

    def _stop_processes(self, names: set[str], logs: Path, grace: float) -> Stopped:
        return stop_processes(footprint_of(self.record), self.fleet, names, logs, grace)

    def _has_process_in_state(self, state: str) -> bool:
        return any(observation.state == state for observation in self.observe().values())


def _left_up_note(message: str) -> Diagnostic:
    remedy = "`orch up` restarts only what it must, and `orch down` stops everything."
    return Diagnostic("note", "left-up", message, remedy)
