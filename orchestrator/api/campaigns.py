"""Searches for the layout that has the most throughput for each GPU, within an SLO."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from orchestrator.api.arguments import (
    AnyPath,
    InputKeywords,
    OnEvent,
    as_path,
    inputs_from,
    overrides,
    seconds_in,
)
from orchestrator.api.context import controller_for, results_folder
from orchestrator.api.results import report
from orchestrator.campaign.job import read_frozen_files
from orchestrator.campaign.lane import LaneRunner
from orchestrator.campaign.request import RunRequest
from orchestrator.campaign.suite.run import SuiteRun
from orchestrator.campaign.tuning.layouts import Layouts, layouts_of
from orchestrator.campaign.tuning.outcome import Tuning
from orchestrator.campaign.tuning.run import TuneRun
from orchestrator.campaign.tuning.wording import intent_of
from orchestrator.deploy.changes.transition import LaunchOptions
from orchestrator.deploy.live import Controller
from orchestrator.deploy.prepare import with_hosts
from orchestrator.deploy.simulation import check_faults, suite_without_pinned_hosts
from orchestrator.deploy.starting.free_hosts import free_hosts_first
from orchestrator.progress.tasks import CancelToken
from orchestrator.results.runs import Results, read_results
from orchestrator.spec.diagnostics import InputError
from orchestrator.spec.loading.cluster import ClusterFile


def tune(
    topology: AnyPath | None = None,
    *,
    gpus: int | None = None,
    slo: str | Mapping[str, object] | None = None,
    vary: Mapping[str, Sequence[object]] | None = None,
    budget: float | str | None = None,
    sim: bool = False,
    strict: bool = False,
    preflight: bool = True,
    out: AnyPath | None = None,
    resume: bool = False,
    dry_run: bool = False,
    frozen_files: AnyPath | None = None,
    on_event: OnEvent | None = None,
    cancel: CancelToken | None = None,
    **keywords: Unpack[InputKeywords],
) -> Tuning | None:
    """`vary` adds axes to the topology's matrix. `budget` is in seconds, or text such as "4h".

    A dry run only says what it would try, and gives None.
    """
    controller, seconds = controller_for(on_event, cancel), seconds_in(budget, "--budget")
    own = {key: value for key, value in {"sweep.slo": slo, "matrix": vary}.items() if value}
    replaced = overrides({"sweep.slo": None} if slo else {})  # Two maps would merge.
    keywords["set"] = [*overrides(keywords.get("set", ())), *replaced, *overrides(own)]
    inputs, reporter = inputs_from(topology, **keywords), controller.reporter
    if frozen_files:
        inputs = replace(inputs, files=read_frozen_files(frozen_files))
    launch = LaunchOptions(preflight)
    request = RunRequest(inputs, sim, gpus=gpus, strict=strict, resume=resume, launch=launch)
    request = replace(request, mode_rule="real-answers").resuming(as_path(out))
    if not topology:
        request = request.continuing(as_path(out), has_own_cluster=bool(keywords.get("cluster")))
    suite, cluster = request.load_suite()
    if request.simulated and not cluster.spec.hosts:
        suite = suite_without_pinned_hosts(suite)
    layouts = layouts_of(suite, cluster, request.gpus, strict=strict, here=not dry_run)
    asked = layouts.space
    free = cluster if dry_run else _free_hosts(controller, suite.name, layouts, cluster, request)
    if free != cluster:
        cluster, layouts = free, layouts_of(suite, free, request.gpus, strict=strict, here=True)
    for plan in layouts.plans.values() if request.simulated else ():
        check_faults(plan)
    reporter.report(layouts.remarks)
    workload = layouts.sweep.description
    reporter.say(intent_of(suite.name, workload, layouts.space, seconds, is_new=bool(topology)))
    if dry_run:
        return None
    needed = layouts.hosts_needed(cluster)
    cluster = with_hosts(controller, cluster, suite.name, needed, simulated=request.simulated)
    with results_folder(out, suite.name, "tune", reporter, resume=resume) as folder:
        if (folder.has_run or folder.read_suite()) and not folder.read_tuning():
            message = f"{folder.path} holds another kind of run"
            raise InputError.of("other-run", message, "Name a new folder.")
        TuneRun(controller, suite, layouts, asked, request, folder).run(cluster, seconds)
    if (tuning := Tuning.read(folder.path)).results.runs:
        report(folder.path)
    return tuning


def _free_hosts(
    controller: Controller, name: str, layouts: Layouts, cluster: ClusterFile, request: RunRequest
) -> ClusterFile:
    plans, topologies = layouts.plans.values(), layouts.topologies.values()
    return free_hosts_first(
        controller,
        cluster,
        name,
        needed=max(len(plan.hosts) for plan in plans),
        pinned=[host for topology in topologies for host in topology.spec.pinned_hosts],
        wanted=len(cluster.spec.hosts),  # A trial prefers idle hosts, so it may take any of them.
        hardware=not request.simulated and any(plan.uses_gpus for plan in plans),
    )


def load_tuning(folder: AnyPath) -> Tuning:
    return Tuning.read(Path(folder))


def run(
    topology: AnyPath | None = None,
    *,
    sim: bool = False,
    eval: bool = False,
    strict: bool = False,
    preflight: bool = True,
    keep: bool = False,
    out: AnyPath | None = None,
    resume: bool = False,
    frozen_files: AnyPath | None = None,
    on_event: OnEvent | None = None,
    cancel: CancelToken | None = None,
    **keywords: Unpack[InputKeywords],
) -> Results:
    """Starts, sweeps, reports and takes down a topology or a suite.

    With `resume` and `out`, the topology may be left out. `frozen_files` is for a job's script.
    """
    controller, inputs = controller_for(on_event, cancel), inputs_from(topology, **keywords)
    if frozen_files:
        inputs = replace(inputs, files=read_frozen_files(frozen_files))
    launch = LaunchOptions(preflight, keep=keep)
    request = RunRequest(inputs, sim, eval, strict=strict, resume=resume, launch=launch)
    if not topology:
        request = request.continuing(as_path(out), has_own_cluster=bool(keywords.get("cluster")))
    request = request.resuming(as_path(out))
    suite, cluster = request.load_suite()
    with results_folder(out, suite.name, "run", controller.reporter, resume=resume) as folder:
        if folder.read_tuning():
            message, remedy = (
                f"{folder.path} holds a search",
                "`orch tune --resume` goes on with it.",
            )
            raise InputError.of("other-run", message, remedy)
        if folder.read_suite() if suite.is_plain else folder.has_run:
            message = f"{folder.path} holds another kind of run"
            raise InputError.of("other-run", message, "Name a new folder.")
        if suite.is_plain:
            runner = LaneRunner(controller, suite.name, cluster.spec, request)
            with runner.owning(folder):
                runner.run(suite.only(), cluster, folder, on_accepted=lambda: request.save(folder))
        else:
            SuiteRun(controller, suite, request, folder).run(cluster)
    if (results := read_results(folder.path)).runs:
        report(folder.path)
    return results
