"""A plan, for a reader and for a script."""

from typing import Any

from rich.text import Text

from orchestrator.cli.output import out
from orchestrator.cli.tables import print_table
from orchestrator.spec.plan import Group, Key, Plan, Process, Setting
from orchestrator.spec.plan.commands import process_text
from orchestrator.spec.schema.values import UNKNOWN_VERSION


def print_plan(plan: Plan) -> None:
    """The summary comes last, where it stays on the screen."""
    for process in plan.listed:
        ranks = f", as {process.mpi_ranks} MPI ranks" if process.spans else ""
        out.print(f"# {process.name} on {_hosts(process)}{ranks}", style="bold")
        print(process_text(process), end="\n\n")

    images = " and ".join(map(str, dict.fromkeys(filter(None, plan.images.values()))))
    place = f"in {plan.container} image {images}" if plan.container != "none" else "no container"
    out.print(f"{plan.name}: {plan.model.name}, {plan.mode} mode", style="bold")
    version = "" if plan.engine_version == UNKNOWN_VERSION else f" {plan.engine_version}"
    behind = f" behind {plan.frontend}" if plan.frontend_spec.type and plan.routers else ""
    out.print(f"{plan.engine}{version}{behind}, {place}\n")
    layouts: dict[str, str] = {
        group.role: group.parallel + (f", MTP {group.mtp}" if group.mtp else "")
        for group in plan.groups
    }
    rows = [(p.name, _hosts(p), layouts.get(p.role, ""), _gpus(p), _port(p)) for p in plan.listed]
    print_table(("process", "host", "layout", "GPUs", "port"), rows)
    limits = [
        (group.role, limit.key, limit.value, limit.formula or Text(limit.origin.place, style="dim"))
        for group in plan.groups
        for limit in _limits(group)
    ]
    if limits:
        out.print()
        print_table(("role", "limit", "value", "from"), limits, right=[2])
        out.print("`orch explain` shows a formula with its numbers.", style="dim")
    sweep = plan.sweep
    if sweep.concurrency:
        points = ", ".join(map(str, sweep.concurrency))
        out.print(f"\nSweep: {sweep.workload}, at concurrency {points}")


def _hosts(process: Process) -> str:
    return ", ".join(process.spans or [process.host])


def _port(process: Process) -> int | str:
    return process.port if process.kind == "service" else process.ports.get("http", "")


def _gpus(process: Process) -> str:
    gpus = process.gpus
    return f"{gpus[0]}-{gpus[-1]}" if len(gpus) > 1 else "".join(map(str, gpus))


def _limits(group: Group) -> list[Setting]:
    """Those that reach the command: a flag or variable that is set directly replaces its limit."""
    return [group.active[Key("limit", s.limit)] for s in group.active.values() if s.limit]


def plan_document(plan: Plan) -> dict[str, Any]:
    """The keys of `orch plan --json`, chosen one by one because scripts rely on them."""
    keys = ("name", "engine", "engine_version", "mode", "container", "image", "url", "sweep")
    groups = [
        {
            "role": group.role,
            "workers": group.workers,
            "parallel": group.parallel,
            "mtp": group.mtp,
            "limits": {limit.key.name: limit.value for limit in _limits(group)},
        }
        for group in plan.groups
    ]
    return {key: getattr(plan, key) for key in keys} | {
        "model": plan.model.name,
        "frontend": plan.frontend if plan.routers else None,
        "sized_for": plan.sized_for,
        "benchmark_only": plan.benchmark_only,
        "groups": groups,
        "processes": process_documents(plan),
        "diagnostics": plan.diagnostics,
    }


def process_documents(plan: Plan) -> list[dict[str, Any]]:
    keys = (
        "name", "role", "worker", "rank", "host", "spans", "address", "gpus", "ports", "env",
        "argv", "files", "setup", "image", "skips_entrypoint",
    )  # fmt: skip
    return [{key: getattr(process, key) for key in keys} for process in plan.listed]
