"""Reads the samples that were taken during a point, and chooses the stage that limited it."""

from typing import Any

from orchestrator.results.bottleneck import wording
from orchestrator.results.bottleneck.energy import energy_fields, why_energy_is_unknown
from orchestrator.results.bottleneck.findings import find_anomalies, list_first_few
from orchestrator.results.bottleneck.roles import RoleActivity, Traffic
from orchestrator.results.bottleneck.summary import (
    MIN_SAMPLES,
    SourceSummary,
    Window,
    summarise_sources,
)
from orchestrator.results.bottleneck.timings import Delays, RequestTimings
from orchestrator.results.schema.point import Lengths, Point
from orchestrator.results.schema.telemetry import Bottleneck, Finding
from orchestrator.results.store.series import SeriesFolder
from orchestrator.results.verdict import judge_client
from orchestrator.spec.plan import Plan

# A stage's "share" is the part of a request's time that the stage adds. Its "score" is that share
# after the weights below, and the stage with the highest score is named.

# Another worker can end a queue, but it speeds up steps only by making the batches smaller.
_WEIGHT_OF_STEPS = 0.6
# The front end is blamed for all the time that no worker has timed, and a transfer is never free.
_WEIGHTS = {"router": 0.5, "transfer": 0.5}

_MIN_SCORE = 0.1  # If no stage has this score, nothing is saturated.
_DECISIVE_SCORE = 0.4  # A stage with this score is named even if other evidence is missing.
_MIN_LEAD = 1.25  # The best score must be this many times the next one.
_MAX_UNEXPLAINED_SHARE = 0.2
# In a shorter point the timers are mostly those of the warm-up, and the gauges hardly move.
_MIN_SECONDS = 2
_MIN_LEAD_IF_SHORT = 3  # In a short point, the best share must be this many times the next one.
_BUSY_CLIENT = 0.8  # The share of one CPU core.


def analyse_series(
    point: Point, plan: Plan | None, series: SeriesFolder, window: Window, unheard: list[str]
) -> dict[str, Any]:
    """Return the fields of a point that come from its samples, such as its bottleneck and energy.

    `window` is the period of the measured requests. `unheard` has a short description of each
    worker that gave no metrics.
    """
    delays = _measure_delays(point, plan, series, window)
    bottleneck = _choose_bottleneck(point, delays, unheard, plan)
    roles = delays.measured.roles

    # A GPU that prefill and decode share is sampled for each of them, but must count once.
    sampled_gpus = summarise_sources(series, "gpus", window)
    gpus = list({(gpu.names["host"], gpu.names["gpu"]): gpu for gpu in sampled_gpus}.values())
    findings = find_anomalies(roles.values(), gpus, summarise_sources(series, "nics", window))
    if unheard and bottleneck.cause != "no-metrics":
        text = f"the server metrics leave out {list_first_few(unheard)}"
        findings.append(Finding("partial-metrics", text))

    energy: dict[str, float] = {}
    if gpus:
        if why := why_energy_is_unknown(point, gpus, window):
            findings.append(Finding("no-energy", f"energy was not measured: {why}"))
        elif point.total_output_tokens:
            energy = {"power_valid": 1, **energy_fields(point, gpus, window)}

    stages = {} if point.unmeasured else delays.measured.ttft_stages
    return energy | {
        "bottleneck": bottleneck,
        "series_start": window.start,
        "findings": findings,
        "ttft_stages_ms": {name: round(1000 * seconds, 2) for name, seconds in stages.items()},
        "roles": {name: role.metrics for name, role in roles.items() if name != "router"},
    }


def client_bottleneck(point: Point) -> Bottleneck | None:
    """Name the load generator as the bottleneck if it fell behind. Otherwise return None."""
    # The point's stored reasons cannot tell, since this is only a note on a simulated point.
    reason = next(judge_client(point), None)
    return wording.slow_client(reason.text) if reason else None


def _measure_delays(
    point: Point, plan: Plan | None, series: SeriesFolder, window: Window
) -> Delays:
    """Return where a point's mean request spent its time, beside one that ran on idle servers.

    The difference between the two is the delay that the load causes.
    """
    baseline = None
    if single := point.solo:
        baseline = RequestTimings(
            _read_roles(plan, series, Window(single.start, single.end), Traffic(requests=1)),
            e2el=_seconds(single.e2el_ms),
            ttft=_seconds(single.ttft_ms),
            tpot=_seconds(single.tpot_ms),
            is_single_request=True,
        )
    measured = RequestTimings(
        _read_roles(plan, series, window, _traffic_of(point)),
        e2el=_seconds(point.mean_e2el_ms),
        ttft=_seconds(point.mean_ttft_ms),
        tpot=_seconds(point.mean_tpot_ms),
        rate=point.request_throughput,
        is_single_request=point.peak_concurrency == 1,
        baseline_transfer=(baseline.transfer or 0) if baseline else 0,
    )
    return Delays(measured, measured if measured.is_single_request else baseline)


def _seconds(milliseconds: float | None) -> float:
    return (milliseconds or 0) / 1000


def _traffic_of(point: Point) -> Traffic:
    # A replay's prompts share prefixes that orch has not counted, so its lengths would mislead.
    lengths = Lengths() if point.trace else point.requested
    return Traffic(
        requests=point.completed,
        rate=point.request_throughput or 0,
        peak_streaming=point.peak_streaming or 0,
        tpot=_seconds(point.mean_tpot_ms),
        uncached_input=(lengths.mean_input or 0) * (1 - (point.cache_hit_asked or 0)),
        output=lengths.mean_output or 0,
    )


def _read_roles(
    plan: Plan | None, series: SeriesFolder, window: Window, traffic: Traffic
) -> dict[str, RoleActivity]:
    """Return the activity of each role that gave metrics during the window, by the role's name."""
    by_role: dict[str, list[SourceSummary]] = {
        name: [] for name in ("prefill", "decode", "server", "router")
    }
    for source in summarise_sources(series, "servers", window):
        if any(metric.covered_seconds for metric in source.metrics.values()):
            by_role[source.names["role"]].append(source)
    return {
        name: RoleActivity(name, sources, plan, traffic)
        for name, sources in by_role.items()
        if sources
    }


def _choose_bottleneck(
    point: Point, delays: Delays, unheard: list[str], plan: Plan | None
) -> Bottleneck:
    """Name the stage that delays the point's requests most, or say why none can be named."""
    measured = delays.measured
    if slow_client := client_bottleneck(point):
        return slow_client
    if point.verdict == "invalid" or not measured.e2el:
        return Bottleneck("unknown", "invalid-point", "The point is invalid, or has no latency.")

    decode = measured.decode.name
    by_stage = {cause: seconds / measured.e2el for cause, seconds in delays.by_cause.items()}
    capacity = by_stage.pop("capacity")
    steps = by_stage.pop("steps")
    shares = {stage: round(share, 3) for stage, share in by_stage.items()}
    shares[decode] = round(capacity + steps, 3)
    # At a set request rate, slower steps limit nothing as long as the server keeps up.
    keeps_up = point.request_rate != "inf" and point.sustained
    scores = {stage: share * _WEIGHTS.get(stage, 1) for stage, share in by_stage.items()}
    scores[decode] = capacity if keeps_up else capacity + _WEIGHT_OF_STEPS * steps
    leader = max(scores, key=scores.__getitem__)

    expected_roles = set() if measured.is_aggregated else {"prefill", "decode"}
    missing_roles = sorted(expected_roles - measured.roles.keys())
    lacks_evidence = missing_roles or delays.total is None or point.unmeasured
    if lacks_evidence and (scores[leader] < _DECISIVE_SCORE or leader in missing_roles):
        return wording.no_evidence(unheard, missing_roles, plan, is_buffered=bool(point.unmeasured))
    unexplained = (delays.total or 0) / measured.e2el - sum(shares.values())
    if unexplained > max(shares[leader], _MAX_UNEXPLAINED_SHARE):
        return wording.unexplained_delay(delays, unexplained, shares)
    if scores[leader] < _MIN_SCORE:
        return wording.nothing_saturated(delays, shares, keeps_up=keeps_up)
    if undecided := _refuse_unclear_lead(point, measured.decode, scores, shares):
        return undecided

    if leader == "router" and point.client and point.client.busiest_core > _BUSY_CLIENT:
        return wording.slow_client(
            f"the load generator used {point.client.busiest_core:.0%} of a CPU core"
        )
    if leader != decode:
        return wording.FOR_SLOW_STAGE[leader](delays, shares)
    if capacity >= _WEIGHT_OF_STEPS * steps or measured.decode_queue.evicts_often:
        return wording.full_decode(delays, shares)
    return wording.slow_steps(delays, shares)


def _refuse_unclear_lead(
    point: Point, decode: RoleActivity, scores: dict[str, float], shares: dict[str, float]
) -> Bottleneck | None:
    """Return an "unknown" bottleneck if no part of the deployment clearly delays requests most.

    Otherwise return None. `shares` has the share of a request's time that each part, such as
    prefill, adds, and `scores` has the weighted figures by which the parts are ranked.
    """
    leader, second, *_ = sorted(scores, key=scores.__getitem__, reverse=True)
    next_share = max(share for stage, share in shares.items() if stage != leader)
    is_far_ahead = (
        scores[leader] >= _DECISIVE_SCORE and shares[leader] >= _MIN_LEAD_IF_SHORT * next_share
    )
    if _is_short(point, decode) and not is_far_ahead:
        return wording.short_point(point.duration or 0, shares)
    if scores[leader] < _MIN_LEAD * scores[second]:
        return wording.tie(leader, second, shares)
    # A low weight makes a stage harder to name, but must not let a smaller share win against it.
    for stage in _WEIGHTS:
        if shares.get(stage, 0) > shares[leader]:
            return wording.tie(stage, leader, shares)
    return None


def _is_short(point: Point, decode: RoleActivity) -> bool:
    if decode.sources and all(source.samples < MIN_SAMPLES for source in decode.sources):
        return True
    return (point.duration or 0) < _MIN_SECONDS
