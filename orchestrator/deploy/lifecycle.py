"""Brings a deployment up, from nothing or from what runs, with its record true at every moment."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from orchestrator.deploy.changes.routing import enlist, withdraw
from orchestrator.deploy.changes.transition import LaunchOptions, stop_what_changes
from orchestrator.deploy.checks.answers import check_endpoint, check_workers
from orchestrator.deploy.checks.capacity import in_words, large_differences, read_capacities
from orchestrator.deploy.live import LiveDeployment
from orchestrator.deploy.starting.preflight import preflight
from orchestrator.deploy.starting.startup import Startup
from orchestrator.deploy.store import footprint_of, save
from orchestrator.deploy.teardown import (
    GRACE_SECONDS,
    IDLE_GRACE_SECONDS,
    save_logs,
    stop,
    take_down,
)
from orchestrator.deploy.watching.watcher import observe_all
from orchestrator.progress.events import Progress
from orchestrator.progress.reporter import Reporter
from orchestrator.results.store.files import write_file
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.plan.secrets import mask, secrets_of
from orchestrator.spec.secrets.recognition import distinctive_secrets


class _NonsenseError(RunError):
    """New workers have loaded, but have failed the canary."""


def bring_up(live: LiveDeployment, options: LaunchOptions, logs: Path) -> None:
    """Start the deployment, or change the running one, and return once it serves.

    After a failure this stops whatever has not served before, and gathers the logs in `logs`.
    If only the canary fails, the workers stay loaded, since the canary may be mistaken.
    """
    store, reporter = live.store, live.reporter
    with store.lock(live.record.key, "up"):
        serving: Sequence[Process] = ()
        if former := store.get(live.record.key):
            changes = stop_what_changes(former, live, options)
            live.record = replace(changes.record, canary_failure=former.canary_failure)
            serving = changes.serving
        else:
            preflight(live, check=options.preflight)
            reporter.say(f"Starting {live.record.title}")
        reporter.cancel.raise_if_cancelled()  # the caller may have left during a slow check
        # Recorded before anything starts, so that `down` finds it all whenever this is killed.
        save(store, live.record)
        try:
            if serving:
                _hand_over(live, serving, asks_canary=options.canary)
            with reporter.steps() as show:
                warnings = Startup(record := live.record, live.fleet, show).run()
        except _NonsenseError as failure:
            _keep_loaded(live, failure.diagnostics, logs, "the new workers get no requests")
        except RunError as failure:
            file_failure(live.plan, failure.diagnostics, logs)
            with reporter.uninterrupted():
                notes = _stop_after_failure(live, options, logs)
            raise RunError(*failure.diagnostics, *notes) from None
        capacities = read_capacities(live)
        for sentence in in_words(capacities):
            reporter.say(sentence)
        reporter.report([*warnings, *large_differences(live.plan, capacities)])
        remarks: list[Diagnostic] = []
        if options.canary:
            remarks = check_workers(live, live.plan.workers) or check_endpoint(live)
        served = {p.name: replace(record.instance(p), has_served=True) for p in live.plan.processes}
        live.record = replace(
            record, ready=True, instances=served, capacities=capacities, canary_failure=""
        )
        if any(remark.level == "error" for remark in remarks):
            _keep_loaded(live, remarks, logs, f"{live.plan.url} still takes requests")
        reporter.report(remarks)
        try:
            save(store, live.record)
        except RunError as error:
            raise RunError(*error.diagnostics, _left_up("all of it is still up")) from None


def repair(live: LiveDeployment, logs: Path) -> None:
    """Restarts what has been lost, once its hosts answer. A node may be rebooting."""
    deadline = time.monotonic() + live.plan.hang_timeout
    with live.reporter.steps() as show:
        while time.monotonic() < deadline and any(
            seen.state == "unreachable" for seen in observe_all(live.record, live.fleet).values()
        ):
            show(Progress("waiting for the hosts to answer"))
            time.sleep(1)
    with live.store.lock(live.record.key, "sweep --retries"):
        if not (current := live.store.get(live.record.key)) or current.id != live.record.id:
            message = f"{live.record.name} was taken down, so it is not restarted"
            raise RunError.of("taken-down", message, "Start it, and go on with --resume.")
        live.record = current
        bring_up(live, LaunchOptions(preflight=False), logs)


def remarks_on(plan: Plan) -> list[Diagnostic]:
    """What to tell the user before it starts."""
    message = f"the server's text means nothing, because of {' and '.join(plan.benchmark_only)}"
    remedy = "It is for benchmarks only. For real answers, add --set mode=accuracy."
    note = [Diagnostic("note", "benchmark-only", message, remedy)] if plan.benchmark_only else []
    return [*plan.diagnostics, *note]


def file_failure(plan: Plan, diagnostics: Sequence[Diagnostic], logs: Path) -> None:
    text = "".join(f"{found.level}: {found}\n" for found in diagnostics)
    shown = mask(text, distinctive_secrets(secrets_of(plan)))
    with contextlib.suppress(RunError):  # the caller also prints it, so nothing is lost
        write_file(logs / "diagnosis.txt", shown.encode(errors="replace"))


def _keep_loaded(
    live: LiveDeployment, failures: Sequence[Diagnostic], logs: Path, traffic: str
) -> NoReturn:
    """Record that the canary failed, and raise with the user's choices. Nothing is stopped."""
    live.record = replace(live.record, canary_failure=failures[0].message)
    save(live.store, live.record)
    file_failure(live.plan, failures, logs)
    message = f"{live.record.name} is not ready. Its workers stay loaded, and {traffic}"
    remedy = (
        "Fix the cause and run `orch up` again, which restarts only what changed. If such answers "
        "are expected of this model, add --no-canary. `orch down` stops everything."
    )
    raise RunError(*failures, Diagnostic("note", "left-up", message, remedy)) from None


def _hand_over(live: LiveDeployment, serving: Sequence[Process], *, asks_canary: bool) -> None:
    """Front ends get new workers once those are proven. One that cannot take them is replaced."""
    with live.reporter.steps() as show:
        Startup(live.record, live.fleet, show).load_workers()
    new = [w for w in live.plan.workers if not live.record.instance(w.leader).has_served]
    if asks_canary and (failures := check_workers(live, new)):
        raise _NonsenseError(*failures)
    if names := {router.name for router in serving if not enlist(live, router)}:
        record, logs = live.record, live.store.logs(live.record.key) / "replaced"
        live.reporter.say(f"Restarting {', '.join(sorted(names))} with the new workers")
        live.reporter.report(
            stop(footprint_of(record), live.fleet, names, logs, GRACE_SECONDS).unsaved
        )
        rest = {p.name: record.instance(p) for p in live.plan.processes if p.name not in names}
        live.record = replace(record, instances=rest, revision=record.revision + 1)
        save(live.store, live.record)


def _stop_after_failure(
    live: LiveDeployment, options: LaunchOptions, logs: Path
) -> list[Diagnostic]:
    """Stops the new processes after a failed start. Those that served before stay loaded."""
    record, footprint = live.record, footprint_of(live.record)
    new = {p.name for p in live.plan.processes if not record.instance(p).has_served}
    try:
        if not options.keep and len(new) == len(live.plan.processes):
            stopped = take_down(live.controller, footprint, logs, IDLE_GRACE_SECONDS)
            note = Diagnostic("note", "taken-down", f"took it all down; {stopped.about_logs}")
            return [*stopped.unsaved, note]
        unsaved = save_logs(live, logs)
        if options.keeps_serving and not options.keep:
            withdraw(replace(live, controller=replace(live.controller, reporter=Reporter())), new)
        stopped = stop(footprint, live.fleet, () if options.keep else new, logs, IDLE_GRACE_SECONDS)
    except RunError as leftover:
        return list(leftover.diagnostics)
    stopped.unsaved = list(dict.fromkeys([*unsaved, *stopped.unsaved]))
    if record.belongs_to_a_run:  # The run reports what is left up when it ends.
        return stopped.unsaved
    what = "the rest" if options.keep else "what served before"
    return [*stopped.unsaved, _left_up(f"{what} is still up; {stopped.about_logs}")]


def _left_up(message: str) -> Diagnostic:
    remedy = "`orch up` restarts only what it must, and `orch down` stops everything."
    return Diagnostic("note", "left-up", message, remedy)
