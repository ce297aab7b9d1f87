"""Gives one metric at one place its verdict: better, worse, the same or inconclusive."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from orchestrator.results import Accuracy, Point
from orchestrator.results.comparison import delayed_ack
from orchestrator.results.comparison.criteria import (
    ACCURACY,
    INTERACTIVITY,
    RATES,
    Criteria,
    ratio_beyond_noise,
)
from orchestrator.results.comparison.estimates import (
    Coverage,
    Estimate,
    Launches,
    RatioEstimate,
    ScoreEstimate,
    change_of,
    fewest_more,
)
from orchestrator.results.comparison.matching import Match, Place, Repeat
from orchestrator.results.other_tools import have_unlike_lengths
from orchestrator.results.verdict import NOTED_CLUMPED_FRACTION

Verdict = Literal["better", "worse", "same", "inconclusive"]

REPEATS_FOR_NOISE = 3


@dataclass(frozen=True)
class Comparison:
    """One row of a comparison. Its fields are the keys of `orch compare --json`."""

    entry: str
    isl: int
    osl: int
    concurrency: int
    request_rate: float
    task: str | None  # lm-eval's task, if the metric is accuracy
    metric: str
    a: float  # the geometric mean, or the score
    b: float
    repeats: tuple[int, int]
    launches: tuple[int, int]
    change: float
    low: float | None
    high: float | None
    interval_covers: Coverage | None
    band: float
    verdict: Verdict
    more_repeats: int | None  # of each side, to settle the verdict. None if none would do.
    to_settle: str

    @property
    def label(self) -> str:
        """The point or the task that this row is about."""
        if self.task:
            return f"{self.entry} {self.task}".strip()
        return str(Place(self.entry, self.isl, self.osl, self.concurrency, self.request_rate))


@dataclass(frozen=True)
class Evidence:
    """What was measured for one row. Both the verdict and the gate are decided from it."""

    place: Place
    metric: str
    estimate: Estimate
    higher_is_better: bool
    repeats: tuple[int, int]
    launches: tuple[int, int]
    task: str | None = None
    samples: int | None = None
    is_same_topology: bool = False  # orch started both sides, and no setting differs.
    is_distorted: bool = False  # How the sides were measured could explain the change.

    @property
    def label(self) -> str:
        return f"{self.place.entry} {self.task}".strip() if self.task else str(self.place)

    @property
    def is_beyond_any_noise(self) -> bool:
        if self.estimate.covers == "samples":
            return False  # A few samples can differ by any factor, as their interval shows.
        return self.estimate.least_ratio >= ratio_beyond_noise(self.metric)

    @property
    def may_be_noise_between_launches(self) -> bool:
        """Whether nothing explains a change, and the interval leaves that noise out."""
        is_of_one_launch = self.estimate.covers == "repeats"
        return self.is_same_topology and is_of_one_launch and not self.is_beyond_any_noise

    @property
    def is_a_gain(self) -> bool:
        return (change_of(self.estimate) > 0) == self.higher_is_better

    def more_text(self, more: int) -> str:
        """Say what `more` further measurements of each side are, such as "2 more launches"."""
        if self.task:
            return (
                f"about {self.samples * (1 + more):,} samples" if self.samples else "more samples"
            )
        if self.estimate.covers == "launches":
            return "1 more launch" if more == 1 else f"{more} more launches"
        return "1 more repeat" if more == 1 else f"{more} more repeats"


def evidence_of_point(
    match: Match, metric: str, criteria: Criteria, *, is_same_topology: bool
) -> Evidence:
    """Gather one metric's evidence at a place where every repeat has measured that metric."""

    def measured(repeat: Repeat) -> float:
        figure = repeat.point.figure(metric)
        assert figure
        return figure

    def without_delayed_ack(repeat: Repeat) -> float:
        return delayed_ack.removed(repeat.run.record, repeat.point, metric, measured(repeat))

    def estimate_of(figure: Callable[[Repeat], float]) -> RatioEstimate:
        a, b = (_by_launch(side, figure) for side in (match.a, match.b))
        return RatioEstimate(a, b, criteria.noise_of(metric))

    evidence = Evidence(
        match.place,
        metric,
        estimate_of(measured),
        higher_is_better=metric in RATES,
        repeats=(len(match.a), len(match.b)),
        launches=(len(_by_launch(match.a, measured)), len(_by_launch(match.b, measured))),
        is_same_topology=is_same_topology,
    )
    is_distorted = any(repeat.run.tool for repeat in match.both) and have_unlike_lengths(
        match.a[0].point, match.b[0].point
    )
    if "tpot" in metric or metric == INTERACTIVITY:
        is_distorted = is_distorted or _have_unlike_tpot([point for _, point in match.both])
    if len({delayed_ack.affects(run.record, point) for run, point in match.both}) > 1:
        unbiased = replace(evidence, estimate=estimate_of(without_delayed_ack))
        band = criteria.band_of(metric)
        is_distorted = is_distorted or verdict_of(unbiased, band) != verdict_of(evidence, band)
    return replace(evidence, is_distorted=is_distorted)


def evidence_of_accuracy(entry: str, a: Sequence[Accuracy], b: Sequence[Accuracy]) -> Evidence:
    """Gather the evidence of two sides' scores on one task."""

    def stderr_of(side: Sequence[Accuracy]) -> float | None:
        # Evaluations of one task ask the same questions, so repeating one does not lower its error.
        errors = [accuracy.uncertainty for accuracy in side if accuracy.uncertainty is not None]
        return max(errors, default=None)

    score_a, score_b = (statistics.fmean(accuracy.score for accuracy in side) for side in (a, b))
    return Evidence(
        Place(entry, isl=0, osl=0, concurrency=b[0].concurrency),
        ACCURACY,
        ScoreEstimate(score_a, score_b, stderr_of(a), stderr_of(b)),
        higher_is_better=b[0].higher_is_better,
        repeats=(len(a), len(b)),
        launches=(len(a), len(b)),
        task=b[0].task,
        samples=min((accuracy.samples for accuracy in (*a, *b) if accuracy.samples), default=None),
    )


def verdict_of(evidence: Evidence, band: float, more: int = 0) -> Verdict:
    """Judge the figures alone, or as they would stand after `more` measurements of each side."""
    direction: Verdict = "better" if evidence.is_a_gain else "worse"
    if evidence.is_beyond_any_noise and abs(change_of(evidence.estimate)) > band:
        return direction
    interval = evidence.estimate.interval(more=more)
    if not interval:
        return "inconclusive"
    if -band <= interval.low and interval.high <= band:
        return "same"
    if interval.low <= 0 <= interval.high or abs(change_of(evidence.estimate)) <= band:
        return "inconclusive"
    return direction


def comparison_of(evidence: Evidence, band: float) -> Comparison:
    """Give the evidence its verdict, and say what would settle an inconclusive one."""
    estimate, verdict = evidence.estimate, verdict_of(evidence, band)
    interval = estimate.interval()
    more: int | None = 0
    to_settle = ""
    if evidence.is_distorted:
        verdict, to_settle = "inconclusive", "measure again"
    elif verdict in ("better", "worse") and evidence.may_be_noise_between_launches:
        verdict, more, to_settle = "inconclusive", None, "more launches"
    elif verdict == "inconclusive" and interval:
        more = fewest_more(lambda more: verdict_of(evidence, band, more) != "inconclusive")
        to_settle = evidence.more_text(more) if more else "a wider --band"
    elif verdict == "inconclusive":
        more = None if evidence.task else REPEATS_FOR_NOISE - min(evidence.repeats)
        to_settle = evidence.more_text(more) if more else "evaluate again"
    return Comparison(
        **evidence.place._asdict(),
        task=evidence.task,
        metric=evidence.metric,
        a=estimate.a,
        b=estimate.b,
        repeats=evidence.repeats,
        launches=evidence.launches,
        change=change_of(estimate),
        low=interval.low if interval else None,
        high=interval.high if interval else None,
        interval_covers=estimate.covers,
        band=band,
        verdict=verdict,
        more_repeats=more,
        to_settle=to_settle,
    )


def figure_text(value: float | None) -> str:
    """Write a figure with four digits or more, and "-" if it was not measured."""
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def percent_text(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def _have_unlike_tpot(points: Sequence[Point]) -> bool:
    """Whether only some of the points left out of TPOT the tokens that came with the first chunk.

    Other tools and older releases count those tokens, which makes their TPOT too low.
    """
    counts_them = any(point.bundled is None for point in points)
    has_many = any(
        point.bundled + (point.held or 0) > NOTED_CLUMPED_FRACTION * point.completed
        for point in points
        if point.bundled is not None
    )
    return counts_them and has_many


def _by_launch(repeats: Sequence[Repeat], figure: Callable[[Repeat], float]) -> Launches:
    """Group the figures by launch.

    Each run folder counts as a launch, since a `--url` or an older point does not say more. A
    folder has several if its workers were restarted, as in an interleaved suite.
    """
    launches: dict[tuple[str, str], list[float]] = {}
    for repeat in repeats:
        launches.setdefault((repeat.run.entry, repeat.point.launch), []).append(figure(repeat))
    return list(launches.values())
