"""Turns a suite into the space of a search, and a layout of that space into a topology."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from operator import attrgetter

from orchestrator.bench.checks import check_settings
from orchestrator.campaign.suite.schedule import in_entries, merged_findings
from orchestrator.campaign.tuning.space import MOST_WORKERS, Candidate, Family, Shape, Space
from orchestrator.compiler import compile_plan, draft_plan
from orchestrator.spec.diagnostics import Diagnostic, InputError, Origin
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.overrides import Override
from orchestrator.spec.loading.suite import Entry, Suite
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Group, Plan
from orchestrator.spec.schema.sweep import Sweep, Tag
from orchestrator.spec.schema.topology import Topology
from orchestrator.spec.schema.values import MAX_CONCURRENCY, ROLES

USUAL_START = 8
LEAST_ROUNDS = 4  # of requests for each stream, where their number is fixed
MOST_GPUS = 4096


@dataclass(frozen=True)
class Layouts:
    space: Space
    topologies: dict[Family, LayeredTopology]
    plans: dict[Family, Plan]  # with one worker in each role
    dropped: dict[str, str]  # why, by the name of an entry
    remarks: list[Diagnostic]

    @property
    def sweep(self) -> Sweep:
        return next(iter(self.plans.values())).sweep

    def topology_of(self, candidate: Candidate, concurrency: int) -> LayeredTopology:
        changes = {f"{shape.role}.workers": count for shape, count in candidate.roles}
        own = {"name": candidate.name[-100:], "sweep.concurrency": [concurrency]}
        return changed(self.topologies[candidate.family], {**changes, **own})

    def hosts_needed(self, cluster: ClusterFile) -> int:
        """Counts those of the widest layout."""

        def of_family(family: Family) -> int:
            widest = max(self.space.candidates(family), key=attrgetter("footprint"))
            return len(draft_plan(self.topology_of(widest, family.start), cluster.on([])).hosts)

        return max(map(of_family, self.space.families))


def layouts_of(
    suite: Suite, cluster: ClusterFile, gpus: int | None, *, strict: bool, here: bool
) -> Layouts:
    """An entry that cannot work is dropped, and it is an error only if none is left."""
    if gpus is not None and not 1 <= gpus <= MOST_GPUS:
        remedy = f"Give a number from 1 to {MOST_GPUS}."
        raise InputError.of("bad-value", f"{gpus} is out of range", remedy, Origin("--gpus"))
    sweep = _shared_sweep(suite)
    room = len(cluster.spec.hosts) * cluster.spec.gpus_per_node or math.inf
    topologies: dict[Family, LayeredTopology] = {}
    plans: dict[Family, Plan] = {}
    faults: dict[str, tuple[Diagnostic, ...]] = {}
    for entry in suite.entries:
        try:
            plan = compile_plan(topology := _smallest(entry), cluster, strict=strict)
            _refuse_too_large(plan, gpus)
            _refuse_shared_gpus(plan, topology)
        except InputError as error:
            faults[entry.name] = tuple(x for x in error.diagnostics if x.level == "error")
            continue
        check_settings(plan.sweep, plan, here=here)
        family = _family(entry, plan, cluster)
        if all(family.shapes != other.shapes for other in plans):
            topologies[family], plans[family] = topology, plan
    if not plans:
        raise InputError(*merged_findings(suite, faults))
    twice_the_least = 2 * max(sum(shape.gpus for shape in family.shapes) for family in plans)
    space = Space(
        families=list(plans),
        gpus=gpus or (int(room) if cluster.spec.hosts else twice_the_least),
        room=room,
        slo=sweep.slo,
        repeats=max(sweep.repeat, 2),
        per_stream=sweep.prompts_per_stream,
        is_count_fixed=bool(sweep.num_prompts),
        pause=sweep.think_time * (sweep.turns - 1) / sweep.turns,
    )
    dropped = {name: found[0].message for name, found in faults.items()}
    remarks = [in_entries(replace(x[0], level="warning"), [name]) for name, x in faults.items()]
    if len(plans) + len(faults) < len(suite.entries):
        message = "entries that differ only in their worker counts or their load are tried as one"
        remarks.append(Diagnostic("note", "same-shapes", message, "The search chooses those."))
    if settings := dict.fromkeys(name for plan in plans.values() for name in plan.benchmark_only):
        message = f"this search is for benchmarks only, because of {' and '.join(settings)}"
        remedy = "Its winner will not give real answers. For those, add --set mode=accuracy."
        remarks.append(Diagnostic("warning", "benchmark-only", message, remedy))
    return Layouts(space, topologies, plans, dropped, remarks)


def _shared_sweep(suite: Suite) -> Sweep:
    first, *others = (entry.topology.spec for entry in suite.entries)
    for key, remedy in (("request_rate", "Remove it."), ("find", "Give those limits as --slo.")):
        if getattr(first.sweep, key):
            message = "does not go with tuning, which chooses the load itself"
            raise InputError.of("bad-value", message, remedy, Origin(f"sweep.{key}"))
    asked = [
        {"model": spec.model.rstrip("/").rpartition("/")[2], "slo": spec.sweep.slo}
        | spec.sweep.values_tagged(Tag.WORKLOAD)
        for spec in (first, *others)
    ]
    if differing := [key for each in asked for key in each if each[key] != asked[0].get(key)]:
        message = f"the entries of {suite.name} differ in {differing[0]}, so none is the best"
        raise InputError.of("is-a-suite", message, "Choose those that share one, with --entry.")
    return first.sweep


def _smallest(entry: Entry) -> LayeredTopology:
    """Its limits stay sized as they are, so that a worker can serve in every trial."""
    spec = entry.topology.spec
    changes: dict[str, object] = {f"{role}.workers": 1 for role in ROLES if getattr(spec, role)}
    changes |= {"sweep.repeat": 1, "sweep.retries": 0, "sweep.timestamps": not spec.sweep.dataset}
    changes["sweep.concurrency"] = [min(spec.sweep.concurrency, default=USUAL_START)]
    changes["sized_for.concurrency"] = spec.sizing.concurrency
    return changed(entry.topology, changes)


def changed(topology: LayeredTopology, changes: Mapping[str, object]) -> LayeredTopology:
    first, *rest = (Override.of(key, value).node for key, value in changes.items())
    for node in rest:
        first = first.overlay(node)
    return topology.with_override(first)


def _refuse_too_large(plan: Plan, gpus: int | None) -> None:
    if gpus and (needed := sum(group.gpus for group in plan.groups)) > gpus:
        message = f"one worker in each role takes {needed} GPUs, and {gpus} are allowed"
        raise InputError.of("too-few-gpus", message, "Raise --gpus, or give smaller shapes.")


def _refuse_shared_gpus(plan: Plan, topology: LayeredTopology) -> None:
    if plan.shared_gpus:
        message = "a search cannot predict workers that compete for the same GPUs"
        remedy = "Use packing: true, or compare such layouts in a suite."
        raise InputError.of("bad-value", message, remedy, topology.node.origin("packing"))


def _family(entry: Entry, plan: Plan, cluster: ClusterFile) -> Family:
    topology, sweep = entry.topology, entry.topology.spec.sweep
    is_bounded = any(layer.node.has("sweep", "concurrency") for layer in topology.overrides)
    ceilings = (
        plan.sized_for,
        is_bounded and max(sweep.concurrency, default=0),
        sweep.num_prompts and max(sweep.num_prompts // LEAST_ROUNDS, 1),
        MAX_CONCURRENCY,
    )
    per_node, start = cluster.spec.gpus_per_node, plan.sweep.concurrency[0]
    shapes = tuple(_shape(plan, group, topology.spec, per_node) for group in plan.groups)
    dedicated = len(plan.hosts) - len({rank.host for rank in plan.ranks})
    return Family(entry.path, shapes, start, min(filter(None, ceilings)), dedicated * per_node)


def _shape(plan: Plan, group: Group, spec: Topology, per_node: int) -> Shape:
    """A formula counts as it is written, since it may only follow the other role's shape."""
    others = [x for role, own in plan.settings.items() if role not in ROLES for x in own]
    settings = frozenset(
        (each.key, each.formula or each.value)
        for each in (*group.settings, *others)
        if not each.limit
    )
    leader = next(rank for rank in plan.ranks if rank.role == group.role)
    around = (
        plan.engine,
        plan.engine_version,
        plan.frontend,
        plan.frontend_spec,
        len(plan.routers),
    )
    program = (leader.image, leader.setup, leader.argv[: leader.wrapped], plan.mode, spec.sizing)
    method = (spec.packing, plan.observe, repr(spec.sweep.values_tagged(Tag.METHOD)))
    ranks, footprint = group.sizes[0], group.gpus if spec.packing else group.nodes * per_node
    pinned = len(getattr(spec, group.role).hosts) * per_node // footprint
    return Shape(
        role=group.role,
        identity=(group.role, group.parallel, group.mtp, settings, around, program, method),
        gpus=group.gpus,
        footprint=footprint,
        most=min(pinned or MOST_WORKERS, MOST_WORKERS),
        ranks=ranks,
        request_limit=(group.requests_per_rank or math.inf) * ranks,
    )
