"""Finds what else deserves a look in a point's samples, such as uneven ranks or throttled GPUs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.results.bottleneck.roles import Busiest, RoleActivity
from orchestrator.results.bottleneck.summary import SourceSummary
from orchestrator.results.schema.telemetry import Finding

_UNEVEN = 1.5  # A rank is overloaded if it has this many times the mean number of requests.
_MIN_EXTRA_REQUESTS_HELD = 4
# Requests that are routed at random stay within this many standard deviations of the mean.
_CHANCE_DEVIATIONS = 4
_OFTEN_THROTTLED = 0.1  # The share of the time.
_SLOW_CLOCK = 0.9  # The share of the median clock of the role's GPUs.
_MIN_RETRANSMISSIONS = 10
_MAX_NAMES = 4


def find_anomalies(
    roles: Iterable[RoleActivity], gpus: Sequence[SourceSummary], nics: Sequence[SourceSummary]
) -> list[Finding]:
    """Return all that is worth reporting about the workers, the GPUs and the RDMA devices."""
    role_findings = [finding for role in roles for finding in _check_role(role)]
    return [*role_findings, *_check_gpus(gpus), *_check_nics(nics)]


def list_first_few(names: Sequence[str]) -> str:
    """Join the first few names with commas, and count the rest, as in "a, b, c, d and 2 more"."""
    text = ", ".join(names[:_MAX_NAMES])
    others = len(names) - _MAX_NAMES
    return f"{text} and {others} more" if others > 0 else text


def _check_role(role: RoleActivity) -> Iterator[Finding]:
    busiest = next(filter(_is_overloaded, role.busiest), None)
    if busiest and role.name != "router":
        requests, mean = busiest.requests, busiest.mean_requests
        text = (
            f"{busiest.name} has {requests / mean:.1f} times its share of the requests: "
            f"{requests:.0f} {busiest.measure}, against a mean of {mean:.1f}"
        )
        yield Finding("imbalance", text)
    if count := role.rise("retractions"):
        text = (
            f"{role.name} evicted running requests {count:.0f} times, because its KV cache was full"
        )
        yield Finding("retractions", text)
    if count := role.rise("failed_transfers"):
        yield Finding("failed-transfers", f"{count:.0f} KV transfers failed on {role.name}")
    if count := role.rise("retries"):
        yield Finding("retries", f"the front end retried {count:.0f} requests")
    if length := role.accept_length:
        text = f"{role.name} accepts {length:.2f} tokens per step with speculative decoding"
        yield Finding("acceptance", text)


def _is_overloaded(busiest: Busiest) -> bool:
    """Return whether the busiest rank or worker has more requests than chance can explain."""
    mean = busiest.mean_requests
    if busiest.measure == "requests held":
        by_chance: float = _MIN_EXTRA_REQUESTS_HELD
    else:
        by_chance = _CHANCE_DEVIATIONS * math.sqrt(mean)
    return busiest.requests >= max(_UNEVEN * mean, mean + by_chance)


def _check_gpus(gpus: Sequence[SourceSummary]) -> Iterator[Finding]:
    hot = [gpu for gpu in gpus if (gpu.mean("throttled") or 0) >= _OFTEN_THROTTLED]
    # Any busy GPU may be at its power cap, so the cap counts only for a GPU that lags its peers.
    capped = [
        gpu
        for gpu in _slower_than_peers(gpus)
        if (gpu.mean("power_capped") or 0) >= _OFTEN_THROTTLED
    ]
    if hot:
        yield _report_throttling("heat or a hardware alarm", hot)
    if capped:
        yield _report_throttling("the power cap", capped)
    faulty = [gpu for gpu in gpus if gpu.rise("ecc_errors")]
    if faulty:
        yield Finding("ecc-errors", f"uncorrectable memory errors occurred in {_name_gpus(faulty)}")


def _slower_than_peers(gpus: Sequence[SourceSummary]) -> Iterator[SourceSummary]:
    """Yield the GPUs whose clock is well below the median clock of the GPUs with the same role."""
    clocks_by_role: dict[str, list[float]] = defaultdict(list)
    for gpu in gpus:
        if clock := gpu.mean("clock_mhz"):
            clocks_by_role[gpu.names["role"]].append(clock)
    for gpu in gpus:
        clock = gpu.mean("clock_mhz")
        if clock and clock < _SLOW_CLOCK * statistics.median(clocks_by_role[gpu.names["role"]]):
            yield gpu


def _report_throttling(cause: str, gpus: Sequence[SourceSummary]) -> Finding:
    text = f"{cause} throttled {_name_gpus(gpus)}"
    clocks = [gpu.mean("clock_mhz") for gpu in gpus]
    if lowest := min(filter(None, clocks), default=None):
        text += f", down to {lowest:.0f} MHz"
    return Finding("throttled", text)


def _name_gpus(gpus: Sequence[SourceSummary]) -> str:
    by_host: dict[str, list[str]] = defaultdict(list)
    for gpu in gpus:
        by_host[gpu.names["host"]].append(gpu.names["gpu"])
    return list_first_few([f"GPU {','.join(ids)} on {host}" for host, ids in by_host.items()])


def _check_nics(nics: Sequence[SourceSummary]) -> Iterator[Finding]:
    lossy = []
    for nic in nics:
        count = nic.rise("retransmissions") or 0
        if count >= _MIN_RETRANSMISSIONS:
            lossy.append(f"{nic.names['device']} on {nic.names['host']} ({count:.0f})")
    if lossy:
        yield Finding(
            "retransmissions", f"RDMA packets were retransmitted: {list_first_few(lossy)}"
        )
