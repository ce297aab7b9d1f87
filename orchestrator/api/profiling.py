"""Captures a worker's profiler traces under load."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator.api.arguments import AnyPath, as_path
from orchestrator.bench.sweep import run_sweep
from orchestrator.deploy.live import Controller
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.telemetry.profiler import Profiler
from orchestrator.results.store.run_folder import RunFolder
from orchestrator.spec.diagnostics import InputError, RunError
from orchestrator.spec.loading.overrides import Override, override_section
from orchestrator.spec.schema.sweep import Canary

MOST_STEPS = 10_000
LEAST_PROMPTS = 2000  # The load ends with the capture, so these only must not run out.


def profile_deployment(
    controller: Controller,
    record: DeploymentRecord,
    worker: str | None,
    steps: int,
    changes: Sequence[Override],
    out: AnyPath | None,
) -> list[Path]:
    if not 1 <= steps <= MOST_STEPS:
        raise InputError.of(
            "bad-value", f"{steps} steps cannot be profiled", f"Give 1 to {MOST_STEPS}."
        )
    sweep = override_section("sweep", record.plan.sweep, [change.node for change in changes])
    if sweep.trace:
        raise InputError.of(
            "bad-value", "a replay cannot be profiled", "Add --set sweep.trace=null."
        )
    highest = sorted(sweep.concurrency)[-1:]
    count = max(sweep.measured_count(sum(highest)), LEAST_PROMPTS)
    once = {
        "concurrency": highest,
        "repeat": 1,
        "retries": 0,
        "find": None,
        "request_rate": max(sweep.rates, default=0) or sweep.request_rate,
        "canary": Canary(enabled=False),
    }
    sweep = sweep.model_copy(update=once | {"num_prompts": count})
    with (
        controller.reach(record) as live,
        Profiler(live, worker, steps) as profiler,
        RunFolder.create(as_path(out), f"{record.plan.name}-profile").claim("sweep") as folder,
    ):
        run_sweep(live, sweep, folder, controller.reporter, profiler=profiler)
    if not (traces := sorted(folder.traces.glob(f"{profiler.worker.leader.name}/*"))):
        why = "; ".join(reason for point in folder.read_points() for reason in point.reasons)
        raise RunError.of("no-trace", f"the load ended with no trace: {why}", "See `orch status`.")
    return traces
