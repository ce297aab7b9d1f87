"""The first half of changing a running deployment: decide what must go, and stop it gently."""

from orchestrator.deploy.changes.reconcile import reconcile
from orchestrator.deploy.changes.routing import Routing
from orchestrator.deploy.changes.takeover import refuse_replacement
from orchestrator.deploy.controller import Controller
from orchestrator.deploy.doctor.examine import Scope
from orchestrator.deploy.fleet import Fleet
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.store import footprint_of
from orchestrator.deploy.teardown import GRACE_SECONDS, IDLE_GRACE_SECONDS, stop_processes
from orchestrator.deploy.watching.probes import Probes
from orchestrator.deploy.watching.watcher import observe_all
from orchestrator.progress.tasks import for_each
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.plan import Process


class Transition:
    """The change from a running deployment to a wanted one that has the same name.

    The constructor examines the running processes through `fleet` and computes `changes`, or raises
    if the change is refused. Nothing is stopped until `stop_old_processes` is called.

    `cold` restarts everything, `forget` gives up on unreachable hosts that are no longer needed,
    and `keeps_serving` means that clients' requests must not fail meanwhile.
    """

    def __init__(
        self,
        controller: Controller,
        running: DeploymentRecord,
        fleet: Fleet,
        wanted: DeploymentRecord,
        *,
        cold: bool,
        forget: bool,
        keeps_serving: bool,
    ) -> None:
        self._controller = controller
        self._running = running
        self._fleet = fleet
        self._keeps_serving = keeps_serving
        self._probes = Probes(running.plan, fleet)
        self._observations = observe_all(running, fleet)
        # Why each unreachable host cannot be reached.
        self._lost_hosts = {
            process.host: self._observations[process.name].tail
            for process in running.plan.processes
            if self._observations[process.name].state == "unreachable"
        }
        refuse_replacement(running, wanted, has_lost_hosts=bool(self._lost_hosts))
        can_forget_hosts = forget and self._lost_hosts.keys().isdisjoint(wanted.plan.hosts)
        if self._lost_hosts and not can_forget_hosts:
            raise self._lost_hosts_error()
        self._troubles = {} if cold else self._find_troubles()
        self.changes = reconcile(
            running, wanted, self._troubles, cold=cold, keeps_serving=keeps_serving
        )
        if keeps_serving and running.ready and self._interrupts_service():
            message = "the endpoint will not serve until the new processes are ready"
            controller.reporter.report([Diagnostic("note", "interrupts", message)])

    @property
    def summary(self) -> str:
        """The text that tells the user what will be kept, started and stopped."""
        title = self.changes.record.title
        if self.changes.stopping or self.changes.starting:
            lines = [
                f"Changing the running deployment to {title}:",
                *map(str, self.changes.actions),
            ]
            return "\n  ".join(lines)
        if self._running.ready:
            return f"{title} is up, and nothing has changed"
        return f"Continuing to start {title}"

    @property
    def scope(self) -> Scope:
        """What preflight needs to know: the processes that will start, and those that run now."""
        alive = [
            process
            for process in self._running.plan.processes
            if self._observations[process.name].state == "running"
        ]
        return Scope(self.changes.starting, alive)

    def stop_old_processes(self) -> None:
        """Stop the processes that are not kept. Behind a serving router, workers drain first."""
        stopping = self.changes.stopping
        names = {process.name for process in stopping if process.host not in self._lost_hosts}
        leaving_ranks = {process.name for process in stopping if process.kind == "rank"}
        grace = IDLE_GRACE_SECONDS
        if self.changes.serving and leaving_ranks:
            routing = Routing(self._running, self._fleet, self._controller.reporter)
            routing.withdraw(leaving_ranks)
            healthy_workers = [
                worker
                for worker in self._running.plan.workers
                if worker.leader.name in names
                and not any(rank.name in self._troubles for rank in worker.ranks)
            ]
            if healthy_workers:
                routing.drain(healthy_workers)
                # Dynamo's workers are idle by now, and would only wait out a longer grace period.
                if not self._probes.frontend.discovers_workers:
                    grace = GRACE_SECONDS
        logs = self._controller.store.logs(self._running.key) / "replaced"
        stopped = stop_processes(footprint_of(self._running), self._fleet, names, logs, grace)
        self._controller.reporter.report(stopped.unsaved)

    def _lost_hosts_error(self) -> RunError:
        errors = [Diagnostic("error", "unreachable", why) for why in self._lost_hosts.values()]
        remedy = "If a host is gone for good, add --forget. Spare hosts then take its workers."
        note = Diagnostic("note", "unchanged", f"{self._running.name} was left as it is", remedy)
        return RunError(*errors, note)

    def _interrupts_service(self) -> bool:
        """Return whether the endpoint serves now, and the change stops every worker of a role.

        The routers count as one more role.
        """
        plan = self._running.plan
        stopping = {process.name for process in self.changes.stopping}
        units = [worker.ranks for worker in plan.workers] + [(router,) for router in plan.routers]
        working: dict[str, set[str]] = {unit[0].role: set() for unit in units}
        for unit in units:
            if not any(process.name in self._troubles for process in unit):
                working[unit[0].role].add(unit[0].name)
        return all(working.values()) and any(names <= stopping for names in working.values())

    def _find_troubles(self) -> dict[str, str]:
        """Return, by name, what is wrong with each process that is dead or has become unhealthy."""
        plan = self._running.plan
        troubles: dict[str, str] = {}

        def trouble_of(name: str) -> str | None:
            return self._trouble_of(plan.by_name[name], others_have_trouble=bool(troubles))

        # Routers are judged last, since a worker's trouble explains why they do not route to it.
        routers = [router.name for router in plan.routers]
        others = [name for name in plan.by_name if name not in routers]
        for names in (others, routers):
            troubles |= {name: why for name, why in for_each(trouble_of, names).items() if why}
        return troubles

    def _trouble_of(self, process: Process, *, others_have_trouble: bool) -> str | None:
        """Return a phrase that says why the process must be restarted, or None if it need not."""
        running, frontend = self._running, self._probes.frontend
        observation = self._observations[process.name]
        if observation.state == "exited":
            return observation.ending
        if observation.state == "unreachable":
            return "is on a host that cannot be reached"
        if observation.state != "running" or not running.instance(process).has_served:
            return None
        can_change_workers = frontend.can_change_workers(running.plan)
        if process.kind == "frontend" and not (can_change_workers or running.ready):
            return "may not know all its workers"
        # A failed check is repeated, so that one lost request does not cost a model load.
        problem = self._probes.check(process) and self._probes.check(process)
        if not problem:
            return None
        if problem.code != "not-routing":
            return f"fails its health check ({problem.text})"
        can_add_worker = not frontend.starts_last or (can_change_workers and self._keeps_serving)
        if can_add_worker and (others_have_trouble or not running.ready):
            return None  # The router will get the restarted worker while it runs.
        return f"is {problem.text}"
