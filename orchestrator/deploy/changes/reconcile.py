"""Decides which running processes a new plan can keep. Nothing here does I/O."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from orchestrator.adapters.frontends import frontend_of
from orchestrator.deploy.fleet.launches import launch_identity
from orchestrator.deploy.records import DeploymentRecord, Instance
from orchestrator.results.store.migrations import without_added_timeouts
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.plan.identity import launch_differences

NAMED_SETTINGS = 3

Unit = Sequence[Process]  # those that are kept or replaced together: a worker's ranks, or one other


class Action(NamedTuple):
    """What becomes of a worker, a front end or a service."""

    action: Literal["keep", "start", "restart", "stop"]
    process: str
    host: str
    why: str = ""

    def __str__(self) -> str:
        return f"{self.action} {self.process} on {self.host}" + f": {self.why}" * bool(self.why)


@dataclass(frozen=True)
class Changes:
    record: DeploymentRecord  # the wanted one, holding the instances that it keeps
    stopping: list[Process]  # of the former plan
    starting: list[Process]
    actions: list[Action]
    # These front ends go on serving while workers come or go.
    serving: list[Process] = field(default_factory=list)


def from_nothing(wanted: DeploymentRecord) -> Changes:
    actions = [Action("start", unit[0].name, unit[0].host) for unit in _units(wanted.plan)]
    return Changes(wanted, [], list(wanted.plan.processes), actions)


def reconcile(
    former: DeploymentRecord,
    wanted: DeploymentRecord,
    troubles: Mapping[str, str],
    *,
    cold: bool = False,
    keeps_serving: bool = False,
) -> Changes:
    """`troubles` says, by name, what is wrong with any process of the former plan."""
    changes = _reconcile(former, wanted, troubles, cold=cold)
    if cold or not keeps_serving or changes.record.ready:
        return changes
    serving = [
        each for each in wanted.plan.routers if _can_serve_on(each, former, changes, troubles)
    ]
    names, follows = {each.name for each in serving}, frontend_of(wanted.plan).can_change_workers
    kept = {each.name: former.instance(former.plan.by_name[each.name]) for each in serving}
    action: Literal["keep", "restart"] = "keep" if follows(wanted.plan) else "restart"
    why = "" if action == "keep" else "once the new workers are ready, as it cannot add them"
    return Changes(
        replace(changes.record, instances=changes.record.instances | kept),
        [process for process in changes.stopping if process.name not in names],
        [process for process in changes.starting if process.name not in names],
        [x._replace(action=action, why=why) if x.process in names else x for x in changes.actions],
        serving,
    )


def _can_serve_on(
    router: Process, former: DeploymentRecord, changes: Changes, troubles: Mapping[str, str]
) -> bool:
    """It must differ only in its workers, and keep one of each role that has served."""
    wanted, old = changes.record, former.plan.by_name.get(router.name)
    if not old or router.name in troubles or not former.instance(old).has_served:
        return False
    frontend = frontend_of(wanted.plan)
    before, after = (
        launch_identity(record, frontend_of(record.plan).without_workers(record.plan, process))
        for record, process in ((former, old), (wanted, router))
    )
    roles = {rank.role for rank in wanted.plan.ranks if wanted.instance(rank).has_served}
    lost = {process.kind for process in changes.stopping}
    return (
        before == after
        and len(roles) == len(wanted.plan.groups)
        and "service" not in lost
        and ("rank" not in lost or frontend.can_change_workers(wanted.plan))
    )


def _reconcile(
    former: DeploymentRecord, wanted: DeploymentRecord, troubles: Mapping[str, str], *, cold: bool
) -> Changes:
    running = {_identity(former, unit): unit for unit in _units(former.plan)}
    by_place = {(unit[0].host, unit[0].owner, unit[0].gpus): unit for unit in running.values()}
    still_wanted = {_identity(wanted, unit) for unit in _units(wanted.plan)}
    movable = {unit[0].name: unit for key, unit in running.items() if key not in still_wanted}
    kept: dict[str, Instance] = {}
    starting: list[Process] = []
    actions, replaced = [], set()
    for unit in _units(wanted.plan):
        first, same = unit[0], running.get(_identity(wanted, unit))
        old = (
            same
            or by_place.get((first.host, first.owner, first.gpus))
            or movable.get(first.name, ())
        )
        followed = {former.instance(former.plan.by_name[n]) for p in old for n in p.after}
        if cold:
            why = "--cold"
        elif followed != {kept.get(name) for process in unit for name in process.after}:
            waits_for = {wanted.plan.by_name[name].kind for name in first.after}
            why = "its services change"
            if "rank" in waits_for:
                is_worker = first.kind == "rank"
                why = (
                    "the worker that shares its GPUs changes" if is_worker else "its workers change"
                )
        elif same:
            why = next((f"{p.name} {troubles[p.name]}" for p in old if p.name in troubles), "")
        else:
            why = _difference(former, wanted, first.owner)
        replaced |= {process.name for process in old}
        if same and not why:
            kept |= {new.name: former.instance(p) for new, p in zip(unit, same, strict=True)}
            renamed = "" if same[0].name == first.name else f"it was {same[0].name}"
            actions.append(Action("keep", first.name, first.host, renamed))
        else:
            starting += unit
            restart = Action("restart", first.name, first.host, why)
            actions.append(restart if old else Action("start", first.name, first.host))
    gone = (unit[0] for unit in running.values() if unit[0].name not in replaced)
    for process in gone:
        why = troubles.get(process.name, "is not in the plan")
        actions.append(Action("stop", process.name, process.host, f"it {why}"))
    ids = {instance.id for instance in kept.values()}
    stopping = [p for p in former.plan.processes if former.instance(p).id not in ids]
    is_same = not (stopping or starting)
    record = replace(
        wanted,
        id=former.id,
        ready=former.ready and is_same,
        revision=former.revision + (not is_same),
        instances=kept,
    )
    return Changes(record, stopping, starting, actions)


def _units(plan: Plan) -> list[Unit]:
    """Each unit comes after all those that it depends on."""
    ranks = {worker.leader.name: worker.ranks for worker in plan.workers}
    ordered = (process for wave in plan.waves for process in wave)
    return [ranks.get(process.name, [process]) for process in ordered if process.rank == 0]


def _identity(record: DeploymentRecord, unit: Unit) -> Hashable:
    return tuple(launch_identity(record, without_added_timeouts(record.plan, p)) for p in unit)


def _difference(former: DeploymentRecord, wanted: DeploymentRecord, role: str) -> str:
    if former.simulated != wanted.simulated:
        return "it was simulated" if former.simulated else "it was not simulated"
    differences = [
        str(found)
        for found in launch_differences(former.plan, wanted.plan)
        if found.role in (role, "deployment") and found.name != "workers"
    ]
    more = len(differences) - NAMED_SETTINGS
    named = ", ".join(differences[:NAMED_SETTINGS]) + (f" and {more} more" if more > 0 else "")
    return named or "its address, ports, devices, container or a secret changed"
