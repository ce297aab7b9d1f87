"""Compiles every entry of a suite, and decides where and in which order they run.

An entry is compiled as if it were alone on its lane's hosts. So reuse is only a matter of order: a
worker stays when the next entry has the very same command on the same host.
"""

import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.campaign.suite.load_order import best_order
from orchestrator.compiler.compile import compile_plan
from orchestrator.compiler.normal_form import NormalForm
from orchestrator.spec.diagnostics import Diagnostic, InputError
from orchestrator.spec.loading.cluster import ClusterFile
from orchestrator.spec.loading.suite import Entry, Suite
from orchestrator.spec.loading.topology import LayeredTopology
from orchestrator.spec.plan import Plan

POINTS_TO_A_LOAD = 3  # roughly, in time; it only balances the lanes

Needs = frozenset[Hashable]


@dataclass(frozen=True)
class Step:
    """One entry's turn on a lane."""

    entry: Entry
    plan: Plan
    loads: int  # how many of its workers are not left from the step before
    passes: int | None = None  # if interleaved, how many repeats are done after this step


@dataclass(frozen=True)
class Lane:
    """Hosts on which entries run one after another."""

    cluster: ClusterFile
    steps: list[Step]


@dataclass(frozen=True)
class Schedule:
    # The lanes of a stage run side by side. The first keeps its workers for the next stage.
    stages: list[list[Lane]]
    diagnostics: list[Diagnostic]

    @property
    def steps(self) -> list[Step]:
        return [step for stage in self.stages for lane in stage for step in lane.steps]

    @property
    def loads(self) -> int:
        return sum(step.loads for step in self.steps)

    def loads_with(self, launches: Callable[[Lane, Step], Iterable[Plan]]) -> int:
        """Count the model loads if each step launches these plans in turn, and not just its own."""
        loads = 0
        kept: Needs = frozenset()  # what the first lane has loaded as a stage begins
        for stage in self.stages:
            for lane in stage:
                loaded = kept if lane is stage[0] else frozenset()
                for step in lane.steps:
                    for needs in map(_needs, launches(lane, step)):
                        loads += len(needs - loaded)
                        loaded = needs
                if lane is stage[0]:
                    kept = loaded
        return loads

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(host for step in self.steps for host in step.plan.hosts))


def schedule(
    suite: Suite, cluster: ClusterFile, *, strict: bool = False, simulated: bool = False
) -> Schedule:
    """Raises InputError with the faults of every entry."""
    compiled = functools.partial(compile_plan, strict=strict, simulated=simulated)
    steps, diagnostics = _compiled(suite, lambda topology: compiled(topology, cluster))
    if suite.interleave:
        return Schedule([[Lane(cluster, _counted(_interleaved(steps)))]], diagnostics)

    def lanes_for(step: Step) -> int:
        if step.entry.topology.spec.pinned_hosts:
            return 1
        return max(len(cluster.spec.hosts) // len(step.plan.hosts), 1)

    stages: list[list[Lane]] = []
    for count, found in itertools.groupby(sorted(steps, key=lanes_for, reverse=True), lanes_for):
        alike = _ordered(list(found))
        width, lanes = max(len(step.plan.hosts) for step in alike), []
        for number, share in enumerate(_shares(alike, count)):
            if number:
                own = cluster.on(cluster.spec.hosts[number * width : (number + 1) * width])
                moved = [replace(v, plan=compiled(v.entry.topology, own)) for v in share]
                lanes.append(Lane(own, _counted(moved)))
            else:
                loaded = _needs(stages[-1][0].steps[-1].plan) if stages else frozenset()
                lanes.append(Lane(cluster, _counted(share, loaded)))
        stages.append(lanes)
    return Schedule(stages, diagnostics)


def _compiled(
    suite: Suite, compiled: Callable[[LayeredTopology], Plan]
) -> tuple[list[Step], list[Diagnostic]]:
    steps: list[Step] = []
    findings: dict[str, Sequence[Diagnostic]] = {}
    for entry in suite.entries:
        try:
            steps.append(Step(entry, compiled(entry.topology), 0))
            findings[entry.name] = steps[-1].plan.diagnostics
        except InputError as error:
            findings[entry.name] = error.diagnostics
    diagnostics = merged_findings(suite, findings)
    if len(steps) < len(suite.entries):
        raise InputError(*sorted(diagnostics, key=lambda found: found.level != "error"))
    return steps, diagnostics


def merged_findings(suite: Suite, by_entry: Mapping[str, Sequence[Diagnostic]]) -> list[Diagnostic]:
    alike: dict[object, tuple[Diagnostic, list[str]]] = {}
    for name, found in by_entry.items():
        for diagnostic in found:
            # A rule warns once, though its numbers differ from entry to entry.
            kind = (diagnostic.level, diagnostic.code, re.sub(r"[\d,]+", "", diagnostic.message))
            is_own = diagnostic.level == "error" or suite.is_plain
            alike.setdefault(diagnostic if is_own else kind, (diagnostic, []))[1].append(name)
    return [
        found if suite.is_plain else in_entries(found, list(dict.fromkeys(names)))
        for found, names in alike.values()
    ]


def in_entries(diagnostic: Diagnostic, names: Sequence[str]) -> Diagnostic:
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return replace(diagnostic, message=f"{diagnostic.message} (in {names[0]}{more})")


def _needs(plan: Plan) -> Needs:
    return NormalForm(plan).worker_keys()


def _ordered(steps: Sequence[Step]) -> list[Step]:
    return [steps[index] for index in best_order([_needs(step.plan) for step in steps])]


def _interleaved(steps: Sequence[Step]) -> Iterator[Step]:
    """A B, B A, A B: a steady drift favours neither, with half the loads of A B, A B, A B."""
    order = _ordered(steps)
    for passes in range(1, max(step.plan.sweep.repeat for step in steps) + 1):
        yield from (replace(v, passes=passes) for v in order if v.plan.sweep.repeat >= passes)
        order.reverse()


def _counted(steps: Iterable[Step], loaded: Needs = frozenset()) -> list[Step]:
    counted = []
    for step in steps:
        counted.append(replace(step, loads=len((needs := _needs(step.plan)) - loaded)))
        loaded = needs
    return counted


def _shares(steps: Sequence[Step], lanes: int) -> list[list[Step]]:
    """Stretches of the order that take about equally long. Equal launches are never parted."""
    runs = [list(run) for _, run in itertools.groupby(steps, lambda step: _needs(step.plan))]
    costs = [POINTS_TO_A_LOAD + sum(v.plan.sweep.points for v in run) for run in runs]
    shares: dict[int, list[Step]] = {}
    for run, cost, end in zip(runs, costs, itertools.accumulate(costs), strict=True):
        by_time = int((end - cost / 2) * lanes / sum(costs))
        shares.setdefault(len(shares) if lanes >= len(runs) else by_time, []).extend(run)
    return list(shares.values())
