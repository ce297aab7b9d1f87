"""Compares the KV cache size that each started worker reports with the size that was predicted."""

import itertools
from collections.abc import Iterator, Sequence

from orchestrator.deploy.fleet import Fleet
from orchestrator.deploy.fleet.launches import process_id
from orchestrator.deploy.records import DeploymentRecord
from orchestrator.deploy.watching.probes import Probes
from orchestrator.progress.tasks import for_each
from orchestrator.spec.diagnostics import Diagnostic, RunError
from orchestrator.spec.plan import Plan, Process
from orchestrator.spec.plan.fit import Capacity

LARGE_DIFFERENCE = 0.1  # as a fraction of the predicted size
_LOG_BYTES = 4 << 20  # So much of the start of a log is searched for the size.


def read_capacities(record: DeploymentRecord, fleet: Fleet) -> list[Capacity]:
    """Return how many KV tokens each worker has, from its HTTP API or else from its log.

    Workers that do not say are left out, and so are simulated ones.
    """
    if record.runs_no_model:
        return []
    probes = Probes(record.plan, fleet)

    def read_capacity(name: str) -> Capacity | None:
        leader, group = probes.workers[name].leader, probes.workers[name].group
        tokens = probes.engine.kv_tokens_in_report(probes.report(leader))
        if not tokens:
            tokens = probes.engine.kv_tokens_in_log(group, _start_of_log(record, fleet, leader))
        predicted = group.fit.kv_tokens if group.fit else None
        return Capacity(name, group.role, tokens, predicted) if tokens else None

    return [capacity for capacity in for_each(read_capacity, probes.workers).values() if capacity]


def _start_of_log(record: DeploymentRecord, fleet: Fleet, process: Process) -> str:
    try:
        piece = fleet[process.host].read_log(process_id(record, process), 0, _LOG_BYTES)
    except RunError:
        return ""
    return piece.data.decode("latin-1")


def describe_capacities(capacities: Sequence[Capacity]) -> Iterator[str]:
    """Yield one sentence for each role, with its workers' reported and predicted KV tokens."""
    for role, of_role in itertools.groupby(capacities, lambda capacity: capacity.role):
        ordered = sorted(of_role, key=lambda capacity: capacity.reported)
        smallest, largest = ordered[0], ordered[-1]
        tokens = f"{smallest.reported:,}"
        if largest.reported != smallest.reported:
            tokens += f" to {largest.reported:,}"
        predicted = f", and {smallest.predicted:,} were predicted" if smallest.predicted else ""
        yield f"{role} reports {tokens} KV tokens{predicted}"


def capacity_warnings(plan: Plan, capacities: Sequence[Capacity]) -> Iterator[Diagnostic]:
    """Yield a warning for each worker whose KV cache is much smaller or larger than predicted.

    The size must be at least 10% off, and also outside the prediction's range of uncertainty.
    """
    for capacity in capacities:
        leader = plan.by_name[capacity.worker]
        fit = plan.worker_of(leader).group.fit
        if not (fit and fit.kv_tokens and fit.kv_tokens_range) or fit.unmodelled:
            continue
        low, high = fit.kv_tokens_range
        change = capacity.reported / fit.kv_tokens - 1
        if low <= capacity.reported <= high or abs(change) < LARGE_DIFFERENCE:
            continue
        if change < 0:
            direction = "fewer"
            remedy = (
                "Something else may be using the GPUs' memory: another process, or buffers that "
                f"orch does not count. See `orch logs {leader.name}`, and that host's GPUs."
            )
        else:
            direction = "more"
            remedy = (
                "`orch fit` underestimates this worker's KV cache. Check model_config and "
                "engine_version."
            )
        message = (
            f"{leader.name} on {leader.host} has {capacity.reported:,} KV tokens, "
            f"{abs(change):.0%} {direction} than the {fit.kv_tokens:,} that were predicted"
        )
        yield Diagnostic("warning", "capacity-differs", message, remedy)
