"""Compares two sides, point by point and metric by metric."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.analysis.change import Verdict, judge_change
from orchestrator.analysis.diff import Difference, diff_plans
from orchestrator.analysis.export import per_gpu
from orchestrator.analysis.results import Result, Side
from orchestrator.diagnostics import InputError
from orchestrator.store.runs import Point

PER_GPU, INTERACTIVITY = "tput_per_gpu", "p90_interactivity"
RATES = (
    "total_token_throughput",
    "output_throughput",
    "request_throughput",
    PER_GPU,
    INTERACTIVITY,
)
METRICS = (
    *RATES,
    *(
        f"{statistic}_{name}_ms"
        for name in ("ttft", "tpot", "itl", "e2el")
        for statistic in ("mean", "median", "p90", "p99", "p99.9")
    ),
)
USUAL_METRICS = (*RATES[:2], "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p90_itl_ms")
REPLAY_METRICS = (PER_GPU, INTERACTIVITY, *RATES[:2], "median_ttft_ms", "p90_ttft_ms")
DEFAULT_BAND = 0.03

# The chat template is not among these, because MTP turns it on.
_WORKLOAD = ("range_ratio", "num_prompts", "request_rate", "endpoint", "prompts")
_REPLAY = ("trace_digest", "duration", "aiperf_args")


@dataclass(frozen=True)
class Criteria:
    metrics: Sequence[str] = ()
    band: float = DEFAULT_BAND
    noise: Mapping[str, float] = field(default_factory=dict)  # by metric, or "" for any


class Place(NamedTuple):
    entry: str  # empty unless a side has several deployments at one point
    isl: int
    osl: int
    concurrency: int

    def __str__(self) -> str:
        workload = f"{self.isl}/{self.osl}" if self.isl else "replay"
        return f"{self.entry} {workload} at {self.concurrency}".strip()


@dataclass(frozen=True)
class Comparison:
    entry: str
    isl: int
    osl: int
    concurrency: int
    metric: str
    a: float  # each side's geometric mean
    b: float
    repeats: tuple[int, int]
    change: float
    low: float | None
    high: float | None
    verdict: Verdict
    more_repeats: int | None

    @property
    def place(self) -> Place:
        return Place(self.entry, self.isl, self.osl, self.concurrency)


@dataclass(frozen=True)
class Outcome:
    a: str
    b: str
    simulated: bool
    band: float
    comparisons: list[Comparison]
    differences: list[Difference]
    refused: list[str]  # a sentence for each invalid point
    notes: list[str]


_Repeats = list[tuple[Result, Point]]


def compare(a: Side, b: Side, criteria: Criteria) -> Outcome:
    kinds = {point["simulated"] for side in (a, b) for r in side.results for point in r.points}
    if len(kinds) > 1:
        message = "simulated and real points cannot be compared"
        raise InputError.of("unlike-runs", message, "Name runs of one kind.")
    by_entry = any(_is_mixed(found) for side in (a, b) for found in _by_place(side, False).values())
    left, right = _by_place(a, by_entry), _by_place(b, by_entry)
    if not (shared := sorted(left.keys() & right.keys())):
        have = "; ".join(f"{s.name} has {_listed(list(p))}" for s, p in ((a, left), (b, right)))
        remedy = "Name two runs with the same lengths and concurrencies."
        raise InputError.of("unlike-runs", f"they have no point in common: {have}", remedy)
    comparisons: list[Comparison] = []
    refused: list[str] = []
    for place in shared:
        _refuse_unlike(place, left[place], right[place])
        invalid = [
            f"{place} is invalid in {side.name}: {point['reasons'][0] if point['reasons'] else ''}"
            for side, repeats in ((a, left[place]), (b, right[place]))
            for _, point in repeats
            if point["verdict"] == "invalid"
        ]
        refused += invalid[:1]
        comparisons += [] if invalid else _at(place, left[place], right[place], criteria)
    pairs = {(left[p][0][0].entry, right[p][0][0].entry): (left[p], right[p]) for p in shared}
    differences = [d for x, y in pairs.values() for d in _differences(x[0][0], y[0][0])]
    notes = [
        f"only {side.name} has {_listed(sorted(alone))}"
        for side, alone in ((a, left.keys() - right.keys()), (b, right.keys() - left.keys()))
        if alone
    ]
    if any(p["verdict"] == "unverified" for at in shared for _, p in (*left[at], *right[at])):
        notes.append(
            "some points are unverified: their timings are sound, and their text unchecked"
        )
    replays = [p for at in shared for _, p in (*left[at], *right[at]) if "trace" in p]
    notes += [f"the metric {k} is {v}" for p in replays[:1] for k, v in p["definitions"].items()]
    notes += ["these replays are non-canonical"] * any(not p["canonical"] for p in replays)
    unique = list(dict.fromkeys(differences))
    return Outcome(
        a.name, b.name, True in kinds, criteria.band, comparisons, unique, refused, notes
    )


def _at(place: Place, left: _Repeats, right: _Repeats, criteria: Criteria) -> Iterator[Comparison]:
    sides: list[list[Point]] = [
        [point | per_gpu(point) for _, point in repeats] for repeats in (left, right)
    ]
    is_resized = len({sum(side[0]["gpus"].values()) for side in sides}) > 1
    usual = (*USUAL_METRICS, *[PER_GPU] * is_resized) if place.isl else REPLAY_METRICS
    for metric in criteria.metrics or usual:
        a, b = ([point.get(metric, 0) for point in side] for side in sides)
        if not all((*a, *b)):  # one token has no TPOT, and one chunk no ITL
            continue
        noise = criteria.noise.get(metric, criteria.noise.get(""))
        found = judge_change(
            a, b, higher_is_better=metric in RATES, band=criteria.band, noise=noise
        )
        means = statistics.geometric_mean(a), statistics.geometric_mean(b)
        yield Comparison(*place, metric, *means, (len(a), len(b)), **vars(found))


def _by_place(side: Side, by_entry: bool) -> dict[Place, _Repeats]:
    """Runs of one deployment count as repeats of each other."""
    found: dict[Place, _Repeats] = {}
    for result in side.results:
        for point in result.points:
            entry = result.entry if by_entry else ""
            place = Place(entry, point["isl"], point["osl"], point["max_concurrency"])
            found.setdefault(place, []).append((result, point))
    return found


def _is_mixed(repeats: _Repeats) -> bool:
    first, *others = {result.entry: result for result, _ in repeats}.values()
    return any(_differences(first, other) for other in others)


def _differences(a: Result, b: Result) -> list[Difference]:
    if a.run.plan and b.run.plan:
        found = [d for d in diff_plans(a.run.plan, b.run.plan) if d.role != "sweep"]
    else:
        found = [
            Difference("deployment", k, getattr(a.run, k), getattr(b.run, k))
            for k in ("url", "model")
        ]
    templates = (str(bool(result.run.sweep.chat_template)) for result in (a, b))
    found.append(Difference("sweep", "chat_template", *templates))
    engine = a.run.plan.engine if a.run.plan else ""
    found.append(
        Difference("deployment", "reported version", *(r.run.versions.get(engine) for r in (a, b)))
    )
    digests = ({n.get("image_digest") for n in r.run.nodes.values()} - {None} for r in (a, b))
    found.append(
        Difference(
            "deployment", "image digest", *(" ".join(sorted(map(str, d))) or None for d in digests)
        )
    )
    return [difference for difference in found if difference.a != difference.b]


def _refuse_unlike(place: Place, left: _Repeats, right: _Repeats) -> None:
    for key in _WORKLOAD if place.isl else _REPLAY:
        values = dict.fromkeys(
            str(
                point[key]
                if key in ("num_prompts", "trace_digest")
                else getattr(result.run.sweep, key)
            )
            for result, point in (*left, *right)
        )
        if len(values) > 1:
            message = f"the workloads differ: for {place}, {key} is {' and '.join(values)}"
            raise InputError.of("unlike-runs", message, "Measure both with the same sweep.")


def _listed(places: Sequence[Place]) -> str:
    more = f" and {len(places) - 4} more" if len(places) > 4 else ""
    return ", ".join(map(str, places[:4])) + more or "none"
