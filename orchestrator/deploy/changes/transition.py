"""Turns a deployment that is up into another, as far as stopping what must go."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from orchestrator.deploy.changes.reconcile import Changes, from_nothing, reconcile
from orchestrator.deploy.changes.routing import drain, withdraw
from orchestrator.deploy.changes.takeover import refuse_replacement
from orchestrator.deploy.doctor.examine import Scope
from orchestrator.deploy.live import LiveDeployment
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.starting.preflight import preflight
from orchestrator.deploy.store import footprint_of, save
from orchestrator.deploy.teardown import GRACE_SECONDS, IDLE_GRACE_SECONDS, stop
from orchestrator.deploy.watching.watcher import Observation, observe_all
from orchestrator.progress.tasks import for_each
from orchestrator.spec.diagnostics import Diagnostic, RunError


@dataclass(frozen=True)
class LaunchOptions:
    preflight: bool = True  # check the nodes first
    cold: bool = False  # restart everything
    keep: bool = False  # stop nothing after a failure
    forget: bool = False  # give up on an unreachable host that the new plan does not use
    keeps_serving: bool = False  # Others may be sending requests, and those must not fail.
    canary: bool = False  # Check the text before calling it ready. A sweep does that itself.


def foreseen(wanted: LiveDeployment, options: LaunchOptions) -> Changes:
    """Says what `up` would do, and does none of it."""
    if not (former := wanted.store.get(wanted.record.key)):
        return from_nothing(wanted.record)
    with wanted.controller.reach(former) as running:
        return _Change(running, wanted, options).changes


def stop_what_changes(
    former: DeploymentRecord, wanted: LiveDeployment, options: LaunchOptions
) -> Changes:
    """Stops what the new plan cannot keep, once the new processes have passed preflight."""
    with wanted.controller.reach(former) as running:
        change = _Change(running, wanted, options)
        wanted.reporter.say(_in_words(former, changes := change.changes))
        if changes.stopping or changes.starting:
            with wanted.store.load_lock(former.key, "up"):
                preflight(wanted, check=options.preflight, scope=change.scope)
                save(wanted.store, replace(former, ready=False))
                change.stop()
    return changes


class _Change:
    def __init__(
        self, running: LiveDeployment, wanted: LiveDeployment, options: LaunchOptions
    ) -> None:
        self._running, former = running, running.record
        self._seen = seen = observe_all(former, running.fleet)
        self._lost = {
            p.host: seen[p.name]
            for p in former.plan.processes
            if seen[p.name].state == "unreachable"
        }
        refuse_replacement(former, wanted.record, has_lost_hosts=bool(self._lost))
        if self._lost and not (options.forget and self._lost.keys().isdisjoint(wanted.plan.hosts)):
            remedy = "If a host is gone for good, add --forget. Spare hosts then take its workers."
            raise RunError(
                *(Diagnostic("error", "unreachable", found.tail) for found in self._lost.values()),
                Diagnostic("note", "unchanged", f"{former.name} was left as it is", remedy),
            )
        self._troubles = {} if options.cold else _troubles(running, seen, options)
        self.changes = reconcile(
            former,
            wanted.record,
            self._troubles,
            cold=options.cold,
            keeps_serving=options.keeps_serving,
        )
        if options.keeps_serving and former.ready and self._interrupts():
            message = "the endpoint will not serve until the new processes are ready"
            wanted.reporter.report([Diagnostic("note", "interrupts", message)])

    def _interrupts(self) -> bool:
        """Whether the endpoint can serve now, and this change stops all that works of a role."""
        plan, stopping = self._running.plan, {process.name for process in self.changes.stopping}
        units = [*(worker.ranks for worker in plan.workers), *([each] for each in plan.routers)]
        working: dict[str, set[str]] = {unit[0].role: set() for unit in units}
        for unit in units:
            if not any(process.name in self._troubles for process in unit):
                working[unit[0].role].add(unit[0].name)
        return all(working.values()) and any(names <= stopping for names in working.values())

    @property
    def scope(self) -> Scope:
        alive = [p for p in self._running.plan.processes if self._seen[p.name].state == "running"]
        return Scope(self.changes.starting, alive)

    def stop(self) -> None:
        running, plan = self._running, self._running.plan
        names = {
            process.name for process in self.changes.stopping if process.host not in self._lost
        }
        leaving = {process.name for process in self.changes.stopping if process.kind == "rank"}
        grace = IDLE_GRACE_SECONDS
        if self.changes.serving and leaving:
            withdraw(running, leaving)
            healthy = [
                worker
                for worker in plan.workers
                if worker.leader.name in names
                and not any(rank.name in self._troubles for rank in worker.ranks)
            ]
            if healthy:
                drain(running, healthy)
                # Dynamo's workers are idle by now, and would only wait out their grace period.
                grace = grace if running.probes.frontend.discovers_workers else GRACE_SECONDS
        logs = running.store.logs(running.record.key) / "replaced"
        stopped = stop(footprint_of(running.record), running.fleet, names, logs, grace)
        running.reporter.report(stopped.unsaved)


def _troubles(
    live: LiveDeployment, seen: Mapping[str, Observation], options: LaunchOptions
) -> dict[str, str]:
    """Say what is wrong with each process that is lost, or served once and does not answer now."""
    probes, troubles = live.probes, dict[str, str]()

    def trouble(name: str) -> str | None:
        process = live.plan.by_name[name]
        if seen[name].state == "exited":
            return seen[name].ending
        if seen[name].state == "unreachable":
            return "is on a host that cannot be reached"
        if seen[name].state != "running" or not live.record.instance(process).has_served:
            return None
        is_router, follows = (
            process.kind == "frontend",
            probes.frontend.can_change_workers(live.plan),
        )
        if is_router and not (follows or live.record.ready):
            return "may not know all its workers"
        # One lost probe must not cost a load.
        if not (problem := probes.check(process) and probes.check(process)):
            return None
        is_unrouted = problem.code == "not-routing"
        can_follow = not probes.frontend.starts_last or (follows and options.keeps_serving)
        if is_unrouted and can_follow and (troubles or not live.record.ready):
            return None  # It will get the new worker as it runs.
        return f"is {problem.text}" if is_unrouted else f"fails its health check ({problem.text})"

    # Front ends are judged last, since a worker's trouble explains why they do not route to it.
    routers = [router.name for router in live.plan.routers]
    for names in ([name for name in live.plan.by_name if name not in routers], routers):
        troubles |= {name: why for name, why in for_each(trouble, names).items() if why}
    return troubles


def _in_words(former: DeploymentRecord, changes: Changes) -> str:
    title = changes.record.title
    if changes.stopping or changes.starting:
        return "\n  ".join([f"Changing what is up to {title}:", *map(str, changes.actions)])
    return (
        f"{title} is up, and nothing has changed" if former.ready else f"Carrying on with {title}"
    )
