"""Names the stage that limits a point, from what each suspect adds to a request's time."""

from orchestrator.results import Point
from orchestrator.results.bottleneck import wording
from orchestrator.results.bottleneck.blame import Blame
from orchestrator.results.bottleneck.summary import LEAST_SAMPLES
from orchestrator.results.telemetry import Bottleneck
from orchestrator.results.verdict import judge_client
from orchestrator.spec.plan import Plan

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
    if slow_client := of_client(point):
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


def of_client(point: Point) -> Bottleneck | None:
    """A simulated point is not invalid for it, so the reasons of a point do not tell."""
    return next((wording.of_client(reason.text) for reason in judge_client(point)), None)
