"""A deployment that lasts as long as one `orch run`, and carries one plan after another."""

import os
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from orchestrator.bench.accuracy import evaluate, lm_eval_command
from orchestrator.bench.checks import check_sweep
from orchestrator.bench.record import update_recorded_sweep
from orchestrator.bench.sweep import PointChooser, missing_points, run_sweep
from orchestrator.campaign.request import RunRequest
from orchestrator.compiler.differences import plan_differences
from orchestrator.deploy.changes.takeover import refuse_adoption
from orchestrator.deploy.lifecycle import bring_up, remarks_on
from orchestrator.deploy.live import Controller, LiveDeployment
from orchestrator.deploy.prepare import prepare_deployment
from orchestrator.deploy.records import Starter, key_of
from orchestrator.deploy.store import stored_footprint
from orchestrator.deploy.teardown import save_logs, take_down
from orchestrator.progress.events import Progress
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import Diagnostic, OrchError, RunError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.overrides import option_override
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Plan
from orchestrator.spec.schema.cluster import Cluster
from orchestrator.spec.schema.sweep import Sweep

FOR_ACCURACY = option_override("--eval", "mode", "accuracy")


class LaneRunner:
    """Owns the deployment of this name, from entering `owning` until leaving it."""

    def __init__(
        self,
        controller: Controller,
        name: str,
        site: Cluster,
        request: RunRequest,
        *,
        is_of_a_suite: bool = False,
    ) -> None:
        self._is_of_a_suite = is_of_a_suite  # whose schedule has placed every entry
        self.name, self.reporter = name, controller.reporter
        self._controller, self._store, self._request = controller, controller.store, request
        self._key = key_of(name, site)
        self._folder: RunFolder | None = None  # of the latest run that was not refused
        self._remarked: set[tuple[str, str]] = set()  # Entries often share a warning.
        self._starter = Starter()
        self._has_failed = False
        self.loads = 0  # the workers that `explore` has started

    @contextmanager
    def owning(self, run_folder: RunFolder) -> Iterator[None]:
        """Hold this lane's name for the run in that folder, and stop its deployment at the end."""
        with self._store.lock(self._key, "run"), self._store.load_lock(self._key, "run"):
            # A run that was killed has left its workers loaded, for the one that resumes it.
            if running := self._store.get(self._key):
                refuse_adoption(running, run_folder, resume=self._request.resume)
            self._starter = Starter(run_folder=os.path.realpath(run_folder.path))
            was_refused = False
            try:
                yield
            except OrchError:
                was_refused = not self._folder
                raise
            finally:
                self.finish(keep=was_refused)

    @property
    def is_kept(self) -> bool:
        """Whether --keep leaves it up after a failure, for the user to look at."""
        return self._has_failed and self._request.launch.keep

    @property
    def plan(self) -> Plan | None:
        """The plan of this lane's running deployment, or None if nothing is running."""
        return record.plan if (record := self._store.get(self._key)) else None

    def is_on(self, hosts: Collection[str]) -> bool:
        return bool((plan := self.plan) and set(plan.hosts).intersection(hosts))

    def has_work(self, sweep: Sweep, folder: RunFolder) -> bool:
        return self.needs_eval(folder) or bool(missing_points(sweep, folder))

    def run(
        self,
        topology: LayeredTopology,
        cluster: ClusterFile,
        folder: RunFolder,
        passes: int | None = None,
        on_accepted: Callable[[], None] = lambda: None,
    ) -> None:
        """Measures the missing points of the first `passes` repeats, and stops no server."""
        try:
            with self._prepared(topology, cluster) as live:
                sweep = live.plan.sweep
                sweep = sweep.model_copy(update={"repeat": passes or sweep.repeat})
                check_sweep(live, sweep, folder)
                if self._request.with_eval:
                    lm_eval_command(live.plan.eval)
                self._folder = folder
                on_accepted()
                if self.needs_eval(folder):
                    self._evaluate(live, topology, cluster, folder)
                if not self.needs_eval(folder) and missing_points(sweep, folder):
                    folder.begin_new_logs()
                    self._remark(remarks_on(live.plan))
                    bring_up(live, self._request.launch, folder.logs)
                    run_sweep(live, sweep, folder, self.reporter)
        except RunError:
            self._has_failed = True
            raise
        self._has_failed = folder.has_failed

    def explore(
        self,
        topology: LayeredTopology,
        cluster: ClusterFile,
        folder: RunFolder,
        guide: PointChooser,
    ) -> None:
        """Measures what the guide asks for, until it asks no more or a worker is lost."""
        with self._prepared(topology, cluster) as live:
            check_sweep(live, live.plan.sweep, folder)
            self._folder, loaded = folder, self._workers_up()
            folder.begin_new_logs()
            self._remark(remarks_on(live.plan))
            bring_up(live, self._request.launch, folder.logs)
            self.loads += len(self._workers_up() - loaded)
            try:
                run_sweep(live, live.plan.sweep, folder, self.reporter, chooser=guide)
            finally:
                if measured := sorted({point.max_concurrency for point in folder.read_points()}):
                    update_recorded_sweep(
                        live, live.plan.sweep.model_copy(update={"concurrency": measured}), folder
                    )

    def _workers_up(self) -> set[str]:
        record = self._store.get(self._key)
        return {record.instance(w.leader).id for w in record.plan.workers} if record else set()

    def finish(self, *, keep: bool = False) -> None:
        """Takes it down, unless it is to be kept."""
        with self.reporter.uninterrupted() as reporter:
            if not (footprint := stored_footprint(self._store.path(self._key))):
                return
            logs = self._folder.logs if self._folder else self._store.logs(self._key)
            if keep or self.is_kept:
                message = f"{self._key} is still up" + (
                    f"; logs are in {logs}" if self._folder else ""
                )
                remedy = (
                    f"--resume --out {shlex.quote(self._starter.run_folder)} carries on with its "
                    "workers, and `orch down` stops them."
                )
                reporter.report([Diagnostic("note", "left-up", message, remedy)])
                return
            with reporter.steps() as show:
                show(Progress(f"taking {self.name} down"))
                stopped = take_down(self._controller, footprint, logs)
            reporter.report([*stopped.deaths, *stopped.unsaved])

    def needs_eval(self, folder: RunFolder) -> bool:
        accuracy = folder.read_accuracy()
        return self._request.with_eval and not (accuracy and accuracy.passed)

    def _evaluate(
        self,
        planned: LiveDeployment,
        topology: LayeredTopology,
        cluster: ClusterFile,
        folder: RunFolder,
    ) -> None:
        """Launches the topology in accuracy mode, and files the score under the planned launch."""
        plan = planned.plan
        folder.begin_new_logs("logs-accuracy")
        with self._prepared(topology.with_override(FOR_ACCURACY), cluster) as live:
            self._remark(live.plan.diagnostics)
            bring_up(live, self._request.launch, folder.logs)
            try:
                peak = max(plan.sweep.concurrency)
                accuracy = evaluate(live, plan.eval, peak, folder, recorded_as=planned)
            finally:
                self.reporter.report(save_logs(live, folder.logs))
        folder.write_accuracy(replace(accuracy, differences=plan_differences(live.plan, plan)))

    def _remark(self, diagnostics: Sequence[Diagnostic]) -> None:
        """Report those that this lane has not yet reported with the same code and message."""
        for remark in diagnostics:
            if (remark.code, remark.message) not in self._remarked:
                self._remarked.add((remark.code, remark.message))
                self.reporter.report([remark])

    def _prepared(
        self, topology: LayeredTopology, cluster: ClusterFile
    ) -> AbstractContextManager[LiveDeployment]:
        simulated, strict = self._request.simulated, self._request.strict
        return prepare_deployment(
            self._controller,
            topology,
            cluster,
            simulated=simulated,
            strict=strict,
            alias=self.name,
            starter=self._starter,
            as_if_alone=self._is_of_a_suite,
        )
