"""A suite's schedule, for a reader and for a script."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from orchestrator.cli.output import out, print_diagnostics, print_json
from orchestrator.cli.plan_view import process_documents
from orchestrator.cli.tables import print_table
from orchestrator.spec.plan import Plan
from orchestrator.spec.plan.secrets import mask_plan

if TYPE_CHECKING:
    from orchestrator.campaign.suite.schedule import Schedule, Step


def show_schedule(name: str, planned: Schedule, json: bool) -> None:
    placed = [
        (stage, lane, step)
        for stage, lanes in enumerate(planned.stages, 1)
        for lane, found in enumerate(lanes, 1)
        for step in found.steps
    ]
    plans = {step.entry.path: step.plan for step in planned.steps}.values()
    points = sum(plan.sweep.points // plan.sweep.repeat for plan in plans)
    alone = sum(len(step.plan.workers) for step in planned.steps)
    if json:
        runs = {step.entry.path: _run(step) for step in planned.steps}
        order = [
            {"name": v.entry.name, "stage": s, "lane": n, "repeat": v.passes, "loads": v.loads}
            for s, n, v in placed
        ]
        head = {"name": name, "points": points, "loads": planned.loads}
        rest = {"runs": list(runs.values()), "order": order, "diagnostics": planned.diagnostics}
        print_json(head | {"loads_without_reuse": alone} | rest)
    else:
        has_lanes = any(lane > 1 for _, lane, _ in placed)
        headers = ("entry", "workers", "in/out", "concurrency", "loads")
        rows = [
            (*_row(v), *[f"{s}.{n}", ", ".join(v.plan.hosts)] * has_lanes) for s, n, v in placed
        ]
        print_table((*headers, *["stage.lane", "hosts"] * has_lanes), rows, right=[4])
        size = f"{_count(len(plans), 'entry', 'entries')} and {_count(points, 'point', 'points')}"
        loads = _count(planned.loads, "load", "loads") + f" in place of {alone}" * (
            planned.loads < alone
        )
        hosts = _count(len(planned.hosts), "host", "hosts")
        out.print(f"\n{name}: {size} on {hosts}, with {loads}", style="bold")
        out.print("--entry NAME shows one entry's commands.", style="dim")
    print_diagnostics(planned.diagnostics)


def _count(number: int, one: str, many: str) -> str:
    return f"{number} {one if number == 1 else many}"


def _run(step: Step) -> dict[str, Any]:
    sweep = {key: getattr(step.plan.sweep, key) for key in ("isl", "osl", "concurrency", "repeat")}
    return {"name": step.entry.name, **sweep, "processes": process_documents(mask_plan(step.plan))}


def _row(step: Step) -> tuple[object, ...]:
    sweep, repeat = step.plan.sweep, f" (repeat {step.passes})" if step.passes else ""
    widths = ",".join(map(str, sweep.concurrency))
    lengths = f"{sweep.trace}, {sweep.duration:g} s" if sweep.trace else f"{sweep.isl}/{sweep.osl}"
    lengths = sweep.workload if sweep.dataset else lengths
    return step.entry.name + repeat, _workers(step.plan), lengths, widths, step.loads or ""


def _workers(plan: Plan) -> str:
    groups = (f"{g.workers}x{g.parallel}" + (f" MTP{g.mtp}" if g.mtp else "") for g in plan.groups)
    return " + ".join(groups)
