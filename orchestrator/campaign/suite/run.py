"""Runs a suite's schedule: each lane is one deployment, which is changed from entry to entry."""

import functools
import itertools
import threading
from collections.abc import Iterator, Sequence

from orchestrator.bench.checks import check_settings
from orchestrator.bench.record import require_same_sweep, require_same_topology
from orchestrator.bench.sweep import missing_points
from orchestrator.campaign.lane import FOR_ACCURACY, LaneRunner
from orchestrator.campaign.lanes import Lanes
from orchestrator.campaign.request import RunRequest
from orchestrator.campaign.suite.schedule import Lane, Schedule, Step, in_entries, schedule
from orchestrator.compiler import compile_plan
from orchestrator.deploy.live import Controller
from orchestrator.deploy.prepare import with_hosts
from orchestrator.deploy.simulation import check_faults, suite_without_pinned_hosts
from orchestrator.deploy.starting.free_hosts import free_hosts_first
from orchestrator.results import SuiteRecord
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError, OrchError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.suite import Suite
from orchestrator.spec.plan import Plan


def refuse_unfit_entries(planned: Schedule, *, simulated: bool, here: bool = True) -> None:
    for step in planned.steps:
        try:
            check_settings(step.plan.sweep, step.plan, here=here)
            if simulated:
                check_faults(step.plan)
        except InputError as error:
            names = [step.entry.name]
            named = (in_entries(d, names) if step.entry.path else d for d in error.diagnostics)
            raise InputError(*named) from None


def refuse_other_entries(planned: Schedule, folder: RunFolder) -> None:
    """Raises if an entry's earlier results were made in another way. It asks no node."""
    for lane in itertools.chain.from_iterable(planned.stages):
        for step in lane.steps:
            entry = folder.entry(step.entry.path)
            entry.check_writable("run", resume=True)
            require_same_topology(entry, step.entry.topology, lane.cluster)
            require_same_sweep(entry, step.plan.sweep)


class SuiteRun:
    def __init__(
        self, controller: Controller, suite: Suite, request: RunRequest, folder: RunFolder
    ) -> None:
        self._controller, self._suite, self._request = controller, suite, request
        self._folder = folder
        self._record = _resumed_record(suite, folder)
        self._recording = threading.Lock()

    def run(self, cluster: ClusterFile) -> None:
        """An entry that fails is recorded in the folder, and the others run all the same."""
        suite, simulated = self._suite, self._request.simulated
        if simulated and not cluster.spec.hosts:
            suite = suite_without_pinned_hosts(suite)
        planned = schedule(suite, cluster, strict=self._request.strict, simulated=simulated)
        refuse_unfit_entries(planned, simulated=simulated)
        refuse_other_entries(planned, self._folder)
        if not cluster.spec.hosts:
            count = len(planned.hosts)
            cluster = with_hosts(self._controller, cluster, suite.name, count, simulated=simulated)
            planned = schedule(suite, cluster, simulated=simulated)
        elif (free := self._free_hosts(planned, cluster)) != cluster:
            cluster, planned = free, schedule(suite, free, simulated=simulated)
        count = max(map(len, planned.stages))
        lanes = Lanes(
            self._controller, suite.name, count, cluster.spec, self._request, is_of_a_suite=True
        )
        loads = self._loads(planned, lanes.runners[0])
        self._controller.reporter.say(
            f"{suite.name}: {len(suite.entries)} to run, with {loads} loads"
        )
        with lanes.owning(self._folder):
            self._folder.write_suite(self._record)
            self._request.save(self._folder)
            for stage in planned.stages:
                self._run_stage(stage, lanes)

    def _loads(self, planned: Schedule, runner: LaneRunner) -> int:
        """Count the model loads to come, with accuracy launches and without finished entries."""
        evaluated: set[str] = set()

        def launches(lane: Lane, step: Step) -> Iterator[Plan]:
            entry, folder = step.entry, self._folder.entry(step.entry.path)
            if runner.needs_eval(folder) and entry.name not in evaluated:
                evaluated.add(entry.name)
                topology = entry.topology.with_override(FOR_ACCURACY)
                yield compile_plan(topology, lane.cluster, simulated=self._request.simulated)
            missing = missing_points(step.plan.sweep, folder)
            if any(step.passes in (None, slot.repeat) for slot in missing):
                yield step.plan

        return planned.loads_with(launches)

    def _free_hosts(self, planned: Schedule, cluster: ClusterFile) -> ClusterFile:
        plans = [step.plan for step in planned.steps]
        return free_hosts_first(
            self._controller,
            cluster,
            self._suite.name,
            needed=max(len(plan.hosts) for plan in plans),
            pinned=[
                host for each in self._suite.entries for host in each.topology.spec.pinned_hosts
            ],
            wanted=len(planned.hosts),
            hardware=not self._request.simulated and any(plan.uses_gpus for plan in plans),
        )

    def _run_stage(self, stage: Sequence[Lane], lanes: Lanes) -> None:
        if kept := next((runner for runner in lanes.runners if runner.is_kept), None):
            for lane in stage:
                self._skip(lane.steps, kept)
            return
        pairs = list(zip(stage, lanes.runners, strict=False))
        needs = {runner: self._hosts_with_work(lane, runner) for lane, runner in pairs}
        lanes.make_room(needs)  # A killed run may have left a later stage on these hosts.
        lanes.side_by_side([functools.partial(self._run_lane, *pair) for pair in pairs])
        for runner in lanes.runners[1:]:
            if needs.get(runner) and not runner.is_kept:
                runner.finish()

    def _hosts_with_work(self, lane: Lane, runner: LaneRunner) -> set[str]:
        return {
            host
            for step in lane.steps
            if runner.has_work(step.plan.sweep, self._folder.entry(step.entry.path))
            for host in step.plan.hosts
        }

    def _run_lane(self, lane: Lane, runner: LaneRunner) -> None:
        for index, step in enumerate(lane.steps):
            if runner.is_kept:
                self._skip(lane.steps[index:], runner)
                return
            runner.reporter.cancel.raise_if_cancelled()
            if (name := step.entry.name) in self._record.failures:
                continue
            repeat = f", repeat {step.passes}" if step.passes else ""
            runner.reporter.say(f"Entry {index + 1} of {len(lane.steps)}: {name}{repeat}")
            folder = self._folder.entry(step.entry.path)
            try:
                with folder.claim("run", resume=True):
                    runner.run(step.entry.topology, lane.cluster, folder, step.passes)
            except OrchError as error:
                runner.reporter.report(error.diagnostics)
                self._fail(name, str(error.diagnostics[0]))

    def _skip(self, steps: Sequence[Step], kept: LaneRunner) -> None:
        for step in steps:
            if kept.has_work(step.plan.sweep, self._folder.entry(step.entry.path)):
                self._fail(step.entry.name, f"it did not run, since --keep left {kept.name} up")

    def _fail(self, entry: str, why: str) -> None:
        with self._recording:
            self._record.failures.setdefault(entry, why)
            self._folder.write_suite(self._record)


def _resumed_record(suite: Suite, folder: RunFolder) -> SuiteRecord:
    """Builds the suite's record, keeping the earlier failures of entries that --entry omits."""
    earlier = folder.read_suite() or SuiteRecord(suite.name, [])
    chosen, known = {entry.path for entry in suite.entries}, set(map(tuple, earlier.entries))
    left_out = {"/".join(path) for path in suite.paths if path not in chosen}
    return SuiteRecord(
        suite.name,
        [list(path) for path in suite.paths if path in chosen or path in known],
        {entry: why for entry, why in earlier.failures.items() if entry in left_out},
    )
