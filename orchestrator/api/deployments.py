"""Starts a deployment, or finds one that is up, and acts on it."""

import os
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Self, Unpack

from orchestrator.api.arguments import (
    AnyPath,
    InputKeywords,
    KeyChanges,
    OnEvent,
    inputs_from,
    overrides,
)
from orchestrator.api.context import controller_for
from orchestrator.deploy.changes.reconcile import Action
from orchestrator.deploy.changes.transition import LaunchOptions, foreseen
from orchestrator.deploy.lifecycle import bring_up, remarks_on
from orchestrator.deploy.live import Controller, LiveDeployment
from orchestrator.deploy.prepare import prepare_deployment
from orchestrator.deploy.records import (
    DeploymentRecord,
    Starter,
)
from orchestrator.deploy.selection import all_deployments, choose_deployment, choose_family
from orchestrator.deploy.store import stored_footprint
from orchestrator.deploy.teardown import take_down
from orchestrator.deploy.telemetry.activity import Activity, watch_activity
from orchestrator.deploy.undoing import undone
from orchestrator.deploy.watching.logs import read_logs, select_processes
from orchestrator.deploy.watching.status import Status, deployment_status
from orchestrator.progress.events import Progress
from orchestrator.progress.reporter import Reporter
from orchestrator.progress.tasks import CancelToken
from orchestrator.spec.diagnostics import Diagnostic, InputError, RunError
from orchestrator.spec.loading.inputs import Inputs
from orchestrator.spec.loading.topology import find_topology_file
from orchestrator.spec.plan import Plan
from orchestrator.spec.plan.secrets import mask_plan

if TYPE_CHECKING:
    from orchestrator.results.runs import Run


class Deployment:
    """A deployment that is up. As a context manager, it takes that down on leaving."""

    def __init__(
        self,
        controller: Controller,
        record: DeploymentRecord,
        inputs: Inputs | None = None,
        *,
        canary: bool = True,
    ) -> None:
        self._canary = canary  # whether `change` checks the text
        self._controller, self._record, self._inputs = controller, record, inputs

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.down()

    def __repr__(self) -> str:
        return f"<Deployment {self.title} at {self.url}>"

    @property
    def name(self) -> str:
        return self._record.name

    @property
    def key(self) -> str:
        """Its name, with that of its SLURM job if it has one."""
        return self._record.key

    @property
    def title(self) -> str:
        return self._record.title

    @property
    def simulated(self) -> bool:
        return self._record.runs_no_model

    @property
    def url(self) -> str:
        return self._record.plan.url

    @property
    def plan(self) -> Plan:
        return mask_plan(self._record.plan)

    def status(self, *, probe: bool = True) -> Status:
        """Without `probe`, a process that runs counts as ready."""
        with self._controller.reach(self._current()) as live:
            return deployment_status(live.record, live.fleet, probe=probe)

    def logs(
        self, process: str | None = None, *, lines: int = 200, follow: bool = False
    ) -> Iterator[tuple[str, str]]:
        """Gives each line with its process's name. `process` is a name or a role."""
        with self._controller.reach(self._current()) as live:
            chosen = select_processes(live.plan, process)
            yield from read_logs(live.record, live.fleet, chosen, lines, follow)

    def change(
        self, set: KeyChanges, *, on_event: OnEvent | None = None, cancel: CancelToken | None = None
    ) -> None:
        """Adds these changes to those that it was started with, and restarts what they affect."""
        if not self._inputs:
            message = f"the files that {self.name} was started from are not known here"
            raise InputError.of("bad-options", message, "Call up() with its topology.")
        inputs = self._inputs.changed_by(Inputs("", [each.node for each in overrides(set)]))
        if inputs.load_suite()[0].name != self._current().name:
            message = "another name would start a second deployment"
            raise InputError.of("bad-override", message, "Call up() for that.")
        controller, simulated = self._controller_with(on_event, cancel), self._record.simulated
        options = LaunchOptions(keeps_serving=True, canary=self._canary)
        self._record = _start(controller, inputs, options, simulated=simulated, strict=False)
        self._inputs = inputs

    def sweep(
        self,
        *,
        out: AnyPath | None = None,
        resume: bool = False,
        resize: bool = False,
        set: KeyChanges = (),
        on_event: OnEvent | None = None,
        cancel: CancelToken | None = None,
        **keys: object,
    ) -> "Run":
        """Benchmarks it. `keys` are those of the topology's sweep, which gives their defaults."""
        from orchestrator.api.measuring import sweep_deployment  # a slow import

        changes, controller = (
            overrides(set, "sweep", **keys),
            self._controller_with(on_event, cancel),
        )
        try:
            return sweep_deployment(controller, self._current(), changes, out, resume, resize)
        finally:
            self._refresh()

    def evaluate(
        self,
        *,
        concurrency: int | None = None,
        out: AnyPath | None = None,
        set: KeyChanges = (),
        on_event: OnEvent | None = None,
        cancel: CancelToken | None = None,
        **keys: object,
    ) -> "Run":
        """Measures its accuracy with lm-eval. `keys` are those of the topology's eval."""
        from orchestrator.api.measuring import evaluate_deployment  # a slow import

        changes, controller = (
            overrides(set, "eval", **keys),
            self._controller_with(on_event, cancel),
        )
        return evaluate_deployment(controller, self._current(), changes, concurrency, out)

    def profile(
        self,
        worker: str | None = None,
        *,
        steps: int = 10,
        out: AnyPath | None = None,
        set: KeyChanges = (),
        on_event: OnEvent | None = None,
        cancel: CancelToken | None = None,
        **keys: object,
    ) -> list[Path]:
        """Gives a trace for each GPU of a worker or a role. `keys` are those of the sweep."""
        from orchestrator.api.measuring import profile_deployment  # a slow import

        changes, controller = (
            overrides(set, "sweep", **keys),
            self._controller_with(on_event, cancel),
        )
        return profile_deployment(controller, self._current(), worker, steps, changes, out)

    def watch(self) -> Generator[list[Activity], None, None]:
        """Gives what each worker and front end is doing, every two seconds."""
        with self._controller.reach(self._current()) as live:
            for activities in watch_activity(live):
                yield activities
                self._current()

    def down(self, *, forget: bool = False) -> None:
        """Stops this deployment. It never stops a later one that has the same name."""
        with self._controller.reporter.uninterrupted():
            _take_down(self._controller, self._record.key, self._record.id, forget)

    def _refresh(self) -> bool:
        """Reads the record again, since any command may change it. Gives whether it is still up."""
        stored = self._controller.store.get(self._record.key)
        if stored and stored.id == self._record.id:
            self._record = stored
        return self._record is stored

    def _current(self) -> DeploymentRecord:
        if not self._refresh():
            raise InputError.of("no-deployment", f"{self.name} is not up", "Start it again.")
        return self._record

    def _controller_with(self, on_event: OnEvent | None, cancel: CancelToken | None) -> Controller:
        reporter = Reporter(on_event or self._controller.reporter.on_event, cancel or CancelToken())
        return replace(self._controller, reporter=reporter)


def up(
    topology: AnyPath,
    *,
    sim: bool = False,
    strict: bool = False,
    preflight: bool = True,
    cold: bool = False,
    keep: bool = False,
    forget: bool = False,
    canary: bool = True,
    on_event: OnEvent | None = None,
    cancel: CancelToken | None = None,
    **keywords: Unpack[InputKeywords],
) -> Deployment:
    """Start a deployment, or change the one of that name, and return once it serves.

    If its answers are nonsense, this raises RunError and leaves the workers loaded.
    """
    inputs = inputs_from(topology, **keywords)
    options = LaunchOptions(preflight, cold, keep, forget, keeps_serving=True, canary=canary)
    record = _start(controller_for(on_event, cancel), inputs, options, simulated=sim, strict=strict)
    return Deployment(controller_for(on_event), record, inputs, canary=canary)


def changes(
    topology: AnyPath,
    *,
    sim: bool = False,
    strict: bool = False,
    cold: bool = False,
    forget: bool = False,
    on_event: OnEvent | None = None,
    **keywords: Unpack[InputKeywords],
) -> list[Action]:
    """Says what `up` would keep, start, restart and stop. It changes nothing."""
    controller, inputs = controller_for(on_event), inputs_from(topology, **keywords)
    with _prepared(controller, inputs, simulated=sim, strict=strict) as live:
        return foreseen(live, LaunchOptions(cold=cold, forget=forget, keeps_serving=True)).actions


@contextmanager
def _prepared(
    controller: Controller, inputs: Inputs, *, simulated: bool, strict: bool
) -> Iterator[LiveDeployment]:
    suite, cluster = inputs.load_suite()
    topology = suite.only()
    with prepare_deployment(
        controller,
        topology,
        cluster,
        simulated=simulated,
        strict=strict,
        alias="" if suite.is_plain else suite.name,  # All its entries are one deployment.
        starter=Starter(named_after=_named_after(inputs)),
    ) as live:
        controller.reporter.report(remarks_on(live.plan))
        if former := controller.store.get(live.record.key):
            controller.reporter.report(undone(former, topology))
        yield live


def _named_after(inputs: Inputs) -> str:
    """Return the topology's path if neither it nor an option states a name, and else ""."""
    path = find_topology_file(inputs.topology, inputs.files)
    given = [inputs.files.read(path, str(path)), *inputs.overrides]
    return "" if any(node.has("name") for node in given) else os.path.realpath(path)


def _start(
    controller: Controller, inputs: Inputs, options: LaunchOptions, *, simulated: bool, strict: bool
) -> DeploymentRecord:
    with _prepared(controller, inputs, simulated=simulated, strict=strict) as live:
        try:
            bring_up(live, options, controller.store.logs(live.record.key))
        except KeyboardInterrupt:
            controller.reporter.say(
                "Interrupted. What was started runs on: `orch up` resumes, `orch down` stops it."
            )
            raise
        return live.record


def attach(name: str | None = None, *, on_event: OnEvent | None = None) -> Deployment:
    """Finds a deployment that is up. The name is needed only if there are several."""
    controller = controller_for(on_event)
    return Deployment(controller, running_record(controller, name))


def running_record(controller: Controller, name: str | None) -> DeploymentRecord:
    chosen = choose_deployment(controller, name)
    if record := chosen and controller.store.get(chosen.key):
        return record
    remedy = "Start a deployment with `orch up TOPOLOGY`."
    if (logs := controller.store.home / "logs").exists():
        remedy += f" The logs of earlier ones are in {logs}."
    raise InputError.of("no-deployment", "nothing is up", remedy)


def attach_all(*, on_event: OnEvent | None = None) -> list[Deployment]:
    """Find all the deployments that are up.

    A record that cannot be read gives a warning, or an error if no record can be read.
    """
    controller = controller_for(on_event)
    deployments: list[Deployment] = []
    problems: list[Diagnostic] = []
    for footprint in all_deployments(controller):
        try:
            record = controller.store.get(footprint.key)
        except RunError as error:
            problems += error.diagnostics
            continue
        if record:
            deployments.append(Deployment(controller, record))
    if problems and not deployments:
        raise RunError(*problems)
    controller.reporter.report(replace(problem, level="warning") for problem in problems)
    return deployments


def several_are_up() -> bool:
    """It reads only footprints, so another deployment's unreadable plan cannot make it fail."""
    return len(all_deployments(controller_for(None))) > 1


class TakenDown(NamedTuple):
    name: str  # the lanes of a suite share one
    title: str
    logs: Path | None  # None if not all of them could be saved


def down(
    name: str | None = None, *, forget: bool = False, on_event: OnEvent | None = None
) -> list[TakenDown]:
    """Stops a deployment, or all the lanes of a suite. The list is empty if nothing was up."""
    controller = controller_for(on_event)
    stopped: list[TakenDown] = []
    problems: list[Diagnostic] = []
    with controller.reporter.uninterrupted():
        for chosen in choose_family(controller, name):
            try:
                stopped += filter(None, [_take_down(controller, chosen.key, chosen.id, forget)])
            except RunError as error:
                problems += error.diagnostics
    if problems:
        raise RunError(
            *problems, *(Diagnostic("note", "down", f"{x.title} is down") for x in stopped)
        )
    return stopped


def _take_down(controller: Controller, key: str, wanted_id: str, forget: bool) -> TakenDown | None:
    store, reporter = controller.store, controller.reporter
    with store.lock(key, "down", is_optional=True):
        footprint = stored_footprint(store.path(key))  # nobody else can change it now
        if not footprint or footprint.id != wanted_id:
            return None
        with reporter.steps() as show:
            show(Progress(f"taking {footprint.name} down"))
            stopped = take_down(controller, footprint, store.logs(key), forget=forget)
    reporter.report([*stopped.deaths, *stopped.unsaved])
    return TakenDown(footprint.family, footprint.title, None if stopped.unsaved else stopped.logs)
