"""Runs a suite's schedule: each lane is one deployment, which is changed from entry to entry."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace

from orchestrator.compiler.schedule import Lane, Schedule, in_entries, schedule
from orchestrator.config.cluster import ClusterFile
from orchestrator.config.suite import Suite
from orchestrator.control.deploy.prepare import NO_CLUSTER
from orchestrator.control.deploy.simulation import check_faults, on_loopback
from orchestrator.control.display import Display, Phase, ShowPhases, ShowProgress
from orchestrator.control.fleet import in_background
from orchestrator.control.measure.sweep import refuse_unfit
from orchestrator.control.run import Runner, Running
from orchestrator.diagnostics import Diagnostic, InputError, OrchError
from orchestrator.plan.secrets import secrets_of
from orchestrator.store.deployments import DeploymentStore
from orchestrator.store.runs import RunFolder, SuiteRecord

UNWIND_SECONDS = 30
TELL_SECONDS = 30


def refuse_unfit_entries(planned: Schedule, *, simulated: bool, here: bool = True) -> None:
    for visit in planned.visits:
        try:
            refuse_unfit(visit.plan.sweep, visit.plan, here=here)
            if simulated:
                check_faults(visit.plan)
        except InputError as error:
            names = [visit.entry.name]
            named = (in_entries(d, names) if visit.entry.path else d for d in error.diagnostics)
            raise InputError(*named) from None


class Campaign:
    def __init__(
        self,
        suite: Suite,
        store: DeploymentStore,
        how: Running,
        folder: RunFolder,
        display: Display,
    ) -> None:
        self._suite, self._store, self._how, self._folder = suite, store, how, folder
        self._display = display
        self._record = SuiteRecord(suite.name, [list(entry.path) for entry in suite.entries])
        self._recording = threading.Lock()
        self._cancelled = threading.Event()

    def run(self, cluster: ClusterFile) -> None:
        """An entry that fails is recorded in the folder, and the others run all the same."""
        planned = schedule(self._suite, cluster, strict=self._how.strict)
        refuse_unfit_entries(planned, simulated=self._how.simulated)
        if not cluster.spec.hosts:
            if not self._how.simulated or cluster.spec.transport == "slurm":
                raise NO_CLUSTER
            cluster = on_loopback(cluster, self._suite.name, len(planned.hosts), self._store.home)
            planned = schedule(self._suite, cluster)
        self._folder.secrets.update(s for visit in planned.visits for s in secrets_of(visit.plan))
        self._display.say(
            f"{self._suite.name}: {len(self._suite.entries)} entries, with {planned.loads} loads"
        )
        is_shared = any(len(stage) > 1 for stage in planned.stages)
        first, display = self._runner(cluster, 1 if is_shared else 0)
        with first.owning(self._display):
            self._folder.write_suite(self._record)
            for own, *others in planned.stages:
                if others:
                    self._run_side_by_side((own, first, display), others)
                else:
                    self._run_lane(own, first, display)

    def _runner(self, cluster: ClusterFile, lane: int) -> tuple[Runner, Display]:
        display = _LaneDisplay(lane, self._display, self._cancelled) if lane else self._display
        name = self._suite.name + (f"-{lane}" if lane > 1 else "")
        return Runner(name, cluster, self._store, self._how, display), display

    def _run_side_by_side(
        self, first: tuple[Lane, Runner, Display], others: Sequence[Lane]
    ) -> None:
        lanes = [first, *((x, *self._runner(x.cluster, n)) for n, x in enumerate(others, 2))]
        with ExitStack() as owned:
            for _, runner, _ in lanes[1:]:
                owned.enter_context(runner.owning(self._display))
            running = [in_background(self._run_lane, *lane) for lane in lanes]
            try:
                for each in running:
                    each.result()
            except BaseException:
                self._cancelled.set()
                with self._display.uninterrupted():
                    wait(running, UNWIND_SECONDS)
                raise

    def _run_lane(self, lane: Lane, runner: Runner, display: Display) -> None:
        for number, visit in enumerate(lane.visits, 1):
            name = visit.entry.name
            if name in self._record.failures or (runner.has_failed and self._how.manner.keep):
                continue
            repeat = f", repeat {visit.passes}" if visit.passes else ""
            display.say(f"Entry {number} of {len(lane.visits)}: {name}{repeat}")
            try:
                runner.run(visit.entry.topology, self._folder.entry(visit.entry.path), visit.passes)
            except OrchError as error:
                display.report(error.diagnostics)
                with self._recording:
                    self._record.failures[name] = str(error.diagnostics[0])
                    self._folder.write_suite(self._record)


class _LaneDisplay:
    """Lines with the lane's number. It is called often, so it is also where Ctrl-C arrives."""

    def __init__(self, lane: int, shared: Display, cancelled: threading.Event) -> None:
        self._prefix, self._shared, self._cancelled = f"lane {lane}: ", shared, cancelled

    def say(self, message: str) -> None:
        self._check()
        self._shared.say(self._prefix + message)

    def report(self, diagnostics: Iterable[Diagnostic]) -> None:
        self._shared.report(
            [replace(d, message=f"{d.message} ({self._prefix[:-2]})") for d in diagnostics]
        )

    @contextmanager
    def phases(self) -> Iterator[ShowPhases]:
        told: dict[str, str] = {}

        def show(phases: Sequence[Phase]) -> None:
            self._check()
            for phase in phases:
                if phase.name not in ("waiting", told.get(phase.process.name)):
                    told[phase.process.name] = phase.name
                    self.say(f"{phase.process.name} on {phase.process.host}: {phase.name}")

        yield show

    @contextmanager
    def progress(self) -> Iterator[ShowProgress]:
        told_at = time.monotonic()

        def show(label: str, finished: int, total: int) -> None:
            nonlocal told_at
            self._check()
            if time.monotonic() - told_at > TELL_SECONDS:
                told_at = time.monotonic()
                self.say(f"{label}: {finished} of {total}")

        yield show

    def uninterrupted(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _check(self) -> None:
        if self._cancelled.is_set():
            raise KeyboardInterrupt
