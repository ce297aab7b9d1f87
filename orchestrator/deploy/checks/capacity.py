"""Sets the KV capacity that each worker reports beside the one that was predicted."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from orchestrator.deploy.fleet.launches import process_id
from orchestrator.deploy.live import LiveDeployment
from orchestrator.progress.tasks import for_each
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.plan import Plan, Worker
from orchestrator.spec.plan.fit import Capacity

LARGE_DIFFERENCE = 0.1
_LOG_BYTES = 4 << 20


def read_capacities(live: LiveDeployment) -> list[Capacity]:
    """A worker that does not tell is left out. A stand-in's figure would mean nothing."""
    probes = live.probes
    workers = {} if live.record.runs_no_model else probes.workers

    def reported(name: str) -> int | None:
        worker = workers[name]
        return probes.engine.kv_tokens_in_report(probes.report(worker.leader)) or (
            probes.engine.kv_tokens_in_log(worker.group, _start_of_log(live, worker))
        )

    return [
        Capacity(name, group.role, tokens, group.fit.kv_tokens if group.fit else None)
        for name, tokens in for_each(reported, workers).items()
        if tokens and (group := workers[name].group)
    ]


def _start_of_log(live: LiveDeployment, worker: Worker) -> str:
    with contextlib.suppress(RunError):
        log = process_id(live.record, worker.leader)
        return live.fleet[worker.leader.host].read_log(log, 0, _LOG_BYTES).data.decode("latin-1")
    return ""


def in_words(capacities: Sequence[Capacity]) -> Iterator[str]:
    """Gives a sentence for each role."""
    for role, found in itertools.groupby(capacities, lambda capacity: capacity.role):
        least, *others = sorted(found, key=lambda capacity: capacity.reported)
        most = max((each.reported for each in others), default=least.reported)
        tokens = f"{least.reported:,}" + (f" to {most:,}" if most != least.reported else "")
        predicted = f", and {least.predicted:,} were predicted" if least.predicted else ""
        yield f"{role} reports {tokens} KV tokens{predicted}"


def large_differences(plan: Plan, capacities: Sequence[Capacity]) -> Iterator[Diagnostic]:
    """A difference counts only if it also lies outside the prediction's range."""
    for capacity in capacities:
        leader = plan.by_name[capacity.worker]
        fit, reported = plan.worker_of(leader).group.fit, capacity.reported
        if not (fit and fit.kv_tokens and fit.kv_tokens_range) or fit.unmodelled:
            continue
        (low, high), change = fit.kv_tokens_range, reported / fit.kv_tokens - 1
        if low <= reported <= high or abs(change) < LARGE_DIFFERENCE:
            continue
        remedy = "So `orch fit` understates this layout. Check model_config and engine_version."
        if change < 0:
            remedy = (
                "Something else may be using the GPUs' memory: another process, or buffers that "
                f"orch does not count. See `orch logs {leader.name}`, and that host's GPUs."
            )
        message = (
            f"{leader.name} on {leader.host} has {reported:,} KV tokens, {abs(change):.0%} "
            f"{'fewer' if change < 0 else 'more'} than the {fit.kv_tokens:,} that were predicted"
        )
        yield Diagnostic("warning", "capacity-differs", message, remedy)
