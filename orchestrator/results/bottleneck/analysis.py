"""Reads a point's series, and gives the fields of the point that follow from them."""

from typing import Any

from orchestrator.results.bottleneck import wording
from orchestrator.results.bottleneck.energy import energy_of, why_unmeasured
from orchestrator.results.bottleneck.findings import findings_of, listed
from orchestrator.results.bottleneck.roles import Role, Traffic
from orchestrator.results.bottleneck.summary import (
    LEAST_SAMPLES,
    SourceSummary,
    Window,
    summarise_sources,
)
from orchestrator.results.bottleneck.timings import Blame, Passage
from orchestrator.results.schema.point import Lengths, Point
from orchestrator.results.schema.telemetry import Bottleneck, Finding
from orchestrator.results.store.series import SeriesFolder
from orchestrator.results.verdict import judge_client
from orchestrator.spec.plan import Plan


def analyse_series(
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
    sampled = summarise_sources(series, "gpus", window)
    gpus = list({(gpu.names["host"], gpu.names["gpu"]): gpu for gpu in sampled}.values())
    findings = findings_of(roles.values(), gpus, summarise_sources(series, "nics", window))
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
    by_role: dict[str, list[SourceSummary]] = {
        "prefill": [],
        "decode": [],
        "server": [],
        "router": [],
    }
    for unit in summarise_sources(series, "servers", window):
        if any(column.covered for column in unit.columns.values()):
            by_role[unit.names["role"]].append(unit)
    return {name: Role(name, units, plan, traffic) for name, units in by_role.items() if units}


# These are shares of a request's time.
LEAST_TO_NAME = 0.1
SURE = 0.4  # A suspect with so much needs no look at the others.
LEAST_UNEXPLAINED = 0.2
LEAST_LEAD = 1.25  # times the next suspect's
# Another worker can end a queue, but it only makes the batches smaller.
WEIGHT_OF_STEPS = 0.6
# The front end is blamed for all that no worker has timed, and a transfer is never free.
WEIGHTS = {"router": 0.5, "transfer": 0.5}
# In a shorter point the timers are mostly those of the warm-up, and the gauges hardly move.
LEAST_SECONDS = 2
LEAD_IF_SHORT = 3  # times the next suspect's share
BUSY_CLIENT = 0.8  # of a core


def bottleneck_of(point: Point, blame: Blame, unheard: list[str], plan: Plan | None) -> Bottleneck:
    """Names what limits the point. `unheard` describes each worker that gave no metrics."""
    loaded, generator = blame.loaded, blame.loaded.generator.name
    if slow_client := client_bottleneck(point):
        return slow_client
    if point.verdict == "invalid" or not loaded.whole:
        return Bottleneck("unknown", "invalid-point", "The point is invalid, or has no latency.")

    costs = {name: seconds / loaded.whole for name, seconds in blame.costs.items()}
    room, steps = costs.pop("room"), costs.pop("steps")
    shares = {name: round(share, 3) for name, share in (costs | {generator: room + steps}).items()}
    # At a set rate, slower steps limit nothing as long as the server keeps up.
    keeps_up = point.request_rate != "inf" and point.sustained
    weights = {name: share * WEIGHTS.get(name, 1) for name, share in costs.items()}
    weights[generator] = room + (0 if keeps_up else WEIGHT_OF_STEPS * steps)
    first = max(weights, key=weights.__getitem__)

    missing = [] if generator == "server" else sorted({"prefill", "decode"} - loaded.roles.keys())
    is_blind = missing or blame.lost is None or point.unmeasured
    if is_blind and (weights[first] < SURE or first in missing):
        return wording.of_no_evidence(unheard, missing, plan, is_buffered=bool(point.unmeasured))
    unexplained = (blame.lost or 0) / loaded.whole - sum(shares.values())
    if unexplained > max(shares[first], LEAST_UNEXPLAINED):
        return wording.of_unexplained(blame, unexplained, shares)
    if weights[first] < LEAST_TO_NAME:
        return wording.of_nothing(blame, shares, keeps_up=keeps_up)
    if doubt := _doubt_about_the_lead(point, blame, weights, shares):
        return doubt
    if first == "router" and point.client and point.client.busiest_core > BUSY_CLIENT:
        return wording.of_client(f"it used {point.client.busiest_core:.0%} of a core")
    if first == generator:
        is_of_room = room >= WEIGHT_OF_STEPS * steps or loaded.queue.evicts_often
        return (wording.of_room if is_of_room else wording.of_steps)(blame, shares)
    return wording.OF_STAGE[first](blame, shares)


def _doubt_about_the_lead(
    point: Point, blame: Blame, weights: dict[str, float], shares: dict[str, float]
) -> Bottleneck | None:
    """Returns an `unknown` verdict if the first suspect does not lead clearly enough."""
    first, second, *_ = sorted(weights, key=weights.__getitem__, reverse=True)
    next_share = max(share for name, share in shares.items() if name != first)
    is_clear = weights[first] >= SURE and shares[first] >= LEAD_IF_SHORT * next_share
    if _is_short(point, blame) and not is_clear:
        return wording.of_short_point(point.duration or 0, shares)
    if weights[first] < LEAST_LEAD * weights[second]:
        return wording.of_a_tie(first, second, shares)
    # A lower weight makes a stage harder to name. It must not make a smaller share win.
    larger = [name for name in WEIGHTS if shares.get(name, 0) > shares[first]]
    return wording.of_a_tie(larger[0], first, shares) if larger else None


def _is_short(point: Point, blame: Blame) -> bool:
    units = blame.loaded.generator.units
    is_unsampled = bool(units) and all(unit.samples < LEAST_SAMPLES for unit in units)
    return is_unsampled or (point.duration or 0) < LEAST_SECONDS


def client_bottleneck(point: Point) -> Bottleneck | None:
    """A simulated point is not invalid for it, so the reasons of a point do not tell."""
    return next((wording.of_client(reason.text) for reason in judge_client(point)), None)
