"""Brings a deployment up, from nothing or from what runs, with its record true at every moment."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.control.deploy.preflight import preflight
from orchestrator.control.deploy.prepare import Prepared
from orchestrator.control.deploy.reconcile import Changes, reconcile, troubles_of
from orchestrator.control.deploy.startup import Startup
from orchestrator.control.deploy.teardown import IDLE_GRACE_SECONDS, save_logs, stop, take_down
from orchestrator.control.deploy.watch import observe_all
from orchestrator.control.display import Display
from orchestrator.control.doctor.examine import Scope
from orchestrator.control.fleet import Fleet
from orchestrator.diagnostics import Diagnostic, RunError
from orchestrator.plan import Plan
from orchestrator.plan.secrets import mask, secrets_of
from orchestrator.store.deployments import Deployment, DeploymentStore
from orchestrator.store.files import write_file


@dataclass(frozen=True)
class Manner:
    check: bool = True  # the nodes, first
    cold: bool = False  # restart everything
    keep: bool = False  # stop nothing after a failure
    forget: bool = False  # what ran on an unreachable host that the plan has left


def bring_up(
    prepared: Prepared, store: DeploymentStore, display: Display, manner: Manner, logs: Path
) -> Deployment:
    """On failure, stops whatever has not served before, and gathers the logs in `logs`."""
    wanted, fleet = prepared.deployment, prepared.fleet
    with store.lock(wanted.key, "up"):
        if former := store.get(wanted.key):
            wanted = _make_way(former, prepared, store, display, manner)
        else:
            preflight(prepared, store, display, check=manner.check)
            display.say(f"Starting {wanted.title}")
        # Recorded before anything starts, so that `down` finds it all whenever this is killed.
        store.save(wanted)
        try:
            with display.phases() as show:
                warnings = Startup(wanted, fleet, show).run()
        except RunError as failure:
            file_failure(wanted.plan, failure.diagnostics, logs)
            with display.uninterrupted():
                notes = _retreat(wanted, fleet, store, logs, manner)
            raise RunError(*failure.diagnostics, *notes) from None
        display.report(warnings)
        served = {
            p.name: replace(wanted.instance(p), has_served=True) for p in wanted.plan.processes
        }
        try:
            store.save(ready := replace(wanted, ready=True, instances=served))
        except RunError as error:
            raise RunError(*error.diagnostics, _left_up("all of it is", None)) from None
        return ready


def remarks_on(plan: Plan) -> list[Diagnostic]:
    """What to tell the user before it starts."""
    message = f"the server's text means nothing, because of {' and '.join(plan.benchmark_only)}"
    remedy = "Its timings are what this mode is for. For real answers, add --set mode=accuracy."
    note = [Diagnostic("note", "benchmark-only", message, remedy)] if plan.benchmark_only else []
    return [*plan.diagnostics, *note]


def file_failure(plan: Plan, diagnostics: Sequence[Diagnostic], logs: Path) -> None:
    text = "".join(f"{found.level}: {found}\n" for found in diagnostics)
    with contextlib.suppress(RunError):  # the user is told as well
        write_file(logs / "diagnosis.txt", mask(text, secrets_of(plan)).encode(errors="replace"))


def _make_way(
    former: Deployment, prepared: Prepared, store: DeploymentStore, display: Display, manner: Manner
) -> Deployment:
    """Stops what the new plan cannot keep, once the new processes have passed preflight."""
    with Fleet(former.cluster, former.plan.hosts) as fleet:
        seen = observe_all(former, fleet)
        lost = {
            p.host: seen[p.name]
            for p in former.plan.processes
            if seen[p.name].state == "unreachable"
        }
        if lost and not (manner.forget and lost.keys().isdisjoint(prepared.deployment.plan.hosts)):
            remedy = "If a host is gone for good, replace it in hosts and add --forget."
            raise RunError(
                *(Diagnostic("error", "unreachable", found.tail) for found in lost.values()),
                Diagnostic("note", "unchanged", f"{former.name} was left as it is", remedy),
            )
        troubles = {} if manner.cold else troubles_of(former, fleet, seen)
        changes = reconcile(former, prepared.deployment, troubles, cold=manner.cold)
        display.say(_account(former, changes))
        if not (changes.stopping or changes.starting):
            return changes.deployment
        with store.load_lock(former.key, "up"):
            running = [p for p in former.plan.processes if seen[p.name].state == "running"]
            scope = Scope(changes.starting, running)
            preflight(prepared, store, display, check=manner.check, scope=scope)
            store.save(replace(former, ready=False))
            stopping = [process for process in changes.stopping if process.host not in lost]
            logs = store.logs(former.key) / "replaced"
            display.report(stop(former, fleet, stopping, logs, IDLE_GRACE_SECONDS))
    return changes.deployment


def _account(former: Deployment, changes: Changes) -> str:
    title = changes.deployment.title
    if changes.stopping or changes.starting:
        return "\n  ".join([f"Changing what is up to {title}:", *changes.account])
    return (
        f"{title} is up, and nothing has changed" if former.ready else f"Carrying on with {title}"
    )


def _retreat(
    deployment: Deployment, fleet: Fleet, store: DeploymentStore, logs: Path, manner: Manner
) -> list[Diagnostic]:
    """A worker that has served may hold an hour of loading, and did nothing wrong."""
    new = [p for p in deployment.plan.processes if not deployment.instance(p).has_served]
    try:
        if not manner.keep and len(new) == len(deployment.plan.processes):
            notes = take_down(deployment, fleet, store, logs, IDLE_GRACE_SECONDS)
            return [
                *notes,
                Diagnostic("note", "taken-down", f"took it all down; logs are in {logs}"),
            ]
        notes = save_logs(deployment, fleet, logs)
        notes += stop(deployment, fleet, [] if manner.keep else new, logs, IDLE_GRACE_SECONDS)
    except RunError as leftover:
        return list(leftover.diagnostics)
    if deployment.alias:  # a run, which goes on or says itself what it leaves
        return notes
    return [*notes, _left_up("the rest is" if manner.keep else "what served before is", logs)]


def _left_up(what: str, logs: Path | None) -> Diagnostic:
    where = f"; logs are in {logs}" if logs else ""
    remedy = "`orch up` restarts only what it must, and `orch down` stops everything."
    return Diagnostic("note", "left-up", f"{what} still up{where}", remedy)
