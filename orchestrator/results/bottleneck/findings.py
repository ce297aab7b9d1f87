"""What deserves a look beside the bottleneck."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence

from orchestrator.results.bottleneck.roles import Busiest, Role
from orchestrator.results.bottleneck.summary import SourceSummary
from orchestrator.results.schema.telemetry import Finding

UNEVEN = 1.5  # times the mean load
LEAST_EXCESS_HELD = 4  # requests
CHANCE_DEVIATIONS = 4  # Requests that are dealt out at random stay within so many.
THROTTLED_SHARE = 0.1  # of the time
SLOWER_CLOCK = 0.9  # times the median of its role's GPUs
LEAST_RETRANSMISSIONS = 10
_MOST_NAMED = 4


def findings_of(
    roles: Iterable[Role], gpus: Sequence[SourceSummary], nics: Sequence[SourceSummary]
) -> list[Finding]:
    of_roles = (finding for role in roles for finding in _of_role(role))
    return [*of_roles, *_of_gpus(gpus), *_of_nics(nics)]


def _of_role(role: Role) -> Iterator[Finding]:
    for found in [each for each in role.busiest if _is_uneven(each) and role.name != "router"][:1]:
        text = (
            f"{found.name} carries {found.load / found.mean:.1f} times its share: "
            f"{found.load:.0f} {found.what}, against a mean of {found.mean:.1f}"
        )
        yield Finding("imbalance", text)
    if count := role.rise("retractions"):
        text = f"{role.name} evicted running requests {count:.0f} times, for want of KV cache"
        yield Finding("retractions", text)
    if count := role.rise("failed_transfers"):
        yield Finding("failed-transfers", f"{count:.0f} KV transfers failed on {role.name}")
    if count := role.rise("retries"):
        yield Finding("retries", f"the front end tried {count:.0f} requests again")
    if length := role.accept_length:
        text = f"{role.name} accepts {length:.2f} tokens a step, with its drafts"
        yield Finding("acceptance", text)


def _is_uneven(found: Busiest) -> bool:
    is_held = found.what == "requests held"
    chance = LEAST_EXCESS_HELD if is_held else CHANCE_DEVIATIONS * math.sqrt(found.mean)
    return found.load >= max(UNEVEN * found.mean, found.mean + chance)


def _of_gpus(gpus: Sequence[SourceSummary]) -> Iterator[Finding]:
    """Any busy GPU may be at its power cap, so that counts only for one that lags its peers."""
    clocks: dict[str, list[float]] = {}
    for gpu in gpus:
        clocks.setdefault(gpu.names["role"], []).extend(filter(None, [gpu.mean("clock_mhz")]))
    usual = {role: statistics.median(found) for role, found in clocks.items() if found}

    def is_held_by_its_cap(gpu: SourceSummary) -> bool:
        clock = gpu.mean("clock_mhz")
        lags = clock and clock < SLOWER_CLOCK * usual[gpu.names["role"]]
        return bool(lags) and (gpu.mean("power_capped") or 0) >= THROTTLED_SHARE

    hot = [gpu for gpu in gpus if (gpu.mean("throttled") or 0) >= THROTTLED_SHARE]
    for why, slowed in (
        ("heat or an alarm", hot),
        ("power", list(filter(is_held_by_its_cap, gpus))),
    ):
        lowest = min(filter(None, (gpu.mean("clock_mhz") for gpu in slowed)), default=None)
        if slowed:
            to = f", down to {lowest:.0f} MHz" if lowest else ""
            yield Finding("throttled", f"{why} throttled {_by_host(slowed)}{to}")
    if faulty := [gpu for gpu in gpus if gpu.rise("ecc_errors")]:
        yield Finding("ecc-errors", f"uncorrectable memory errors arose in {_by_host(faulty)}")


def _by_host(gpus: Sequence[SourceSummary]) -> str:
    numbers: dict[str, list[str]] = {}
    for gpu in gpus:
        numbers.setdefault(gpu.names["host"], []).append(gpu.names["gpu"])
    return listed([f"GPU {','.join(own)} on {host}" for host, own in numbers.items()])


def _of_nics(nics: Sequence[SourceSummary]) -> Iterator[Finding]:
    lossy = [
        "{device} on {host} ({count:.0f})".format(**nic.names, count=count)
        for nic in nics
        if (count := nic.rise("retransmissions") or 0) >= LEAST_RETRANSMISSIONS
    ]
    if lossy:
        yield Finding("retransmissions", f"RDMA packets were sent again: {listed(lossy)}")


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return ", ".join(names[:_MOST_NAMED]) + more
