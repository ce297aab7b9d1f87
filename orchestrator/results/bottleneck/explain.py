"""Reads a point's series, and gives the fields of the point that follow from them."""

from typing import Any

from orchestrator.results import Point
from orchestrator.results.bottleneck.blame import Blame
from orchestrator.results.bottleneck.bottleneck import bottleneck_of
from orchestrator.results.bottleneck.energy import energy_of, why_unmeasured
from orchestrator.results.bottleneck.findings import findings_of, listed
from orchestrator.results.bottleneck.passage import Passage
from orchestrator.results.bottleneck.role import Role, Traffic
from orchestrator.results.bottleneck.summary import Unit, Window, summarise
from orchestrator.results.point import Lengths
from orchestrator.results.store.series import SeriesFolder
from orchestrator.results.telemetry import Finding
from orchestrator.spec.plan import Plan


def explained(
    point: Point, plan: Plan | None, series: SeriesFolder, window: Window, unheard: list[str]
) -> dict[str, Any]:
    roles, alone = _roles(plan, series, window, _traffic_of(point)), None
    if solo := point.solo:
        solo_roles = _roles(plan, series, Window(solo.start, solo.end), Traffic(requests=1))
        alone = Passage(
            solo_roles, *_in_seconds(solo.e2el_ms, solo.ttft_ms, solo.tpot_ms), is_alone=True
        )
    loaded = Passage(
        roles,
        *_in_seconds(point.mean_e2el_ms, point.mean_ttft_ms, point.mean_tpot_ms),
        rate=point.request_throughput,
        is_alone=point.peak_concurrency == 1,
        usual_transfer=(alone and alone.transfer) or 0,
    )
    alone = loaded if loaded.is_alone else alone
    # A GPU that prefill and decode share is sampled for each of them, and counts once.
    sampled = summarise(series, "gpus", window)
    gpus = list({(gpu.names["host"], gpu.names["gpu"]): gpu for gpu in sampled}.values())
    findings = findings_of(roles.values(), gpus, summarise(series, "nics", window))
    bottleneck = bottleneck_of(point, Blame(loaded, alone), unheard, plan)
    if unheard and bottleneck.cause != "no-metrics":
        text = f"the figures leave out {listed(unheard)}"
        findings.append(Finding("partial-metrics", text))
    energy: dict[str, float] = {}
    if gpus and (why := why_unmeasured(point, gpus, window)):
        findings.append(Finding("no-energy", f"energy was not measured: {why}"))
    elif gpus and point.total_output_tokens:
        energy = {"power_valid": 1, **energy_of(point, gpus, window)}
    stages = {} if point.unmeasured else loaded.stages
    return energy | {
        "bottleneck": bottleneck,
        "series_start": window.start,
        "findings": findings,
        "ttft_stages_ms": {name: round(1000 * seconds, 2) for name, seconds in stages.items()},
        "roles": {name: role.load for name, role in roles.items() if name != "router"},
    }


def _in_seconds(
    e2el: float | None, ttft: float | None, tpot: float | None
) -> tuple[float, float, float]:
    return (e2el or 0) / 1000, (ttft or 0) / 1000, (tpot or 0) / 1000


def _traffic_of(point: Point) -> Traffic:
    """A replay's prompts share prefixes that orch has not counted, so its lengths are left out."""
    lengths = Lengths() if point.trace else point.requested
    return Traffic(
        requests=point.completed,
        rate=point.request_throughput or 0,
        peak_streaming=point.peak_streaming or 0,
        tpot=(point.mean_tpot_ms or 0) / 1000,
        uncached_input=(lengths.mean_input or 0) * (1 - (point.cache_hit_asked or 0)),
        output=lengths.mean_output or 0,
    )


def _roles(
    plan: Plan | None, series: SeriesFolder, window: Window, traffic: Traffic
) -> dict[str, Role]:
    by_role: dict[str, list[Unit]] = {"prefill": [], "decode": [], "server": [], "router": []}
    for unit in summarise(series, "servers", window):
        if any(column.covered for column in unit.columns.values()):
            by_role[unit.names["role"]].append(unit)
    return {name: Role(name, units, plan, traffic) for name, units in by_role.items() if units}
