"""Builds the rows of a comparison. A row is one metric at one point, with its verdict."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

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
    measurements_needed,
)
from orchestrator.results.comparison.matching import Match, PointKey, Repeat
from orchestrator.results.comparison.methods import (
    has_delayed_ack,
    have_different_lengths,
    have_different_tpot_methods,
    remove_delayed_ack,
)
from orchestrator.results.schema.point import Slot
from orchestrator.results.schema.records import Accuracy

ChangeVerdict = Literal["better", "worse", "same", "inconclusive"]

REPEATS_FOR_NOISE = 3  # The number of repeats that is advised for a side that has only one.


@dataclass(frozen=True)
class Comparison:
    """How one metric at one point changed from baseline A to B, with the verdict on that change.

    Its fields are the keys of a row in `orch compare --json`.
    """

    entry: str
    isl: int
    osl: int
    concurrency: int
    request_rate: float
    task: str | None  # lm-eval's task, if the metric is accuracy.
    metric: str
    a: float  # The geometric mean of A's measurements, or A's accuracy score.
    b: float
    repeats: tuple[int, int]  # A's count and B's count.
    launches: tuple[int, int]
    change: float  # The relative change from A to B.
    low: float | None  # The ends of the change's confidence interval, if it has one.
    high: float | None
    interval_covers: Coverage | None
    band: float  # The largest change that counts as "same".
    verdict: ChangeVerdict
    # The further repeats of each side that would settle the verdict. None if no number would.
    more_repeats: int | None
    to_settle: str  # What the user can do about an inconclusive verdict.

    @property
    def label(self) -> str:
        """The name of the point or the accuracy task at which A and B are compared."""
        key = PointKey(self.entry, self.isl, self.osl, self.concurrency, self.request_rate)
        return _row_label(key, self.task)

    @property
    def place_text(self) -> str:
        """The accuracy task or the point compared, as in "1024 in, 128 out, concurrency 64"."""
        if self.task:
            return self.label
        load = Slot(self.concurrency, self.request_rate, repeat=1).load_level
        lengths = f"{self.isl} in, {self.osl} out" if self.isl else ""
        return ", ".join(filter(None, (self.entry, lengths, f"concurrency {load}")))


@dataclass(frozen=True)
class Evidence:
    """The measurements of one metric at one point in baseline A and in B, not yet judged."""

    key: PointKey
    metric: str
    estimate: Estimate
    higher_is_better: bool
    repeats: tuple[int, int]
    launches: tuple[int, int]
    task: str | None = None  # lm-eval's task, if the metric is accuracy.
    samples: int | None = None  # The fewest questions that either side was evaluated on.
    is_same_topology: bool = False  # orch started both sides, and no setting differs.
    # True if a difference in how the sides were measured may explain the change.
    is_distorted: bool = False

    @property
    def label(self) -> str:
        """The name of the point or the accuracy task that these measurements are of."""
        return _row_label(self.key, self.task) if self.task else self.key.in_words

    @property
    def is_beyond_any_noise(self) -> bool:
        """Whether A and B are so far apart that the change is certain even without an interval."""
        if self.estimate.covers == "samples":
            # Scores on a few samples can differ by any factor, as their interval shows.
            return False
        return self.estimate.least_ratio >= ratio_beyond_noise(self.metric)

    @property
    def may_be_noise_between_launches(self) -> bool:
        """Whether the change could be only the usual difference between two launches of a topology.

        That is possible if no setting differs and each side was launched once, because the
        interval then shows only how repeats vary within a launch.
        """
        has_one_launch_each = self.estimate.covers == "repeats"
        return self.is_same_topology and has_one_launch_each and not self.is_beyond_any_noise

    @property
    def is_a_gain(self) -> bool:
        return (change_of(self.estimate) > 0) == self.higher_is_better

    def describe_more(self, more: int) -> str:
        """Put a number of further measurements into words, such as "2 more launches"."""
        if self.task and self.samples:
            return f"about {self.samples * (1 + more):,} samples"
        if self.task:
            return "more samples"
        if self.estimate.covers == "launches":
            return "1 more launch" if more == 1 else f"{more} more launches"
        return "1 more repeat" if more == 1 else f"{more} more repeats"


def evidence_of_point(
    match: Match, metric: str, criteria: Criteria, *, is_same_topology: bool
) -> Evidence:
    """Gather A's and B's values of one metric at one point. Every repeat must have that metric."""

    def measured(repeat: Repeat) -> float:
        figure = repeat.point.figure(metric)
        assert figure
        return figure

    def without_delayed_ack(repeat: Repeat) -> float:
        return remove_delayed_ack(repeat.run.record, repeat.point, metric, measured(repeat))

    noise = criteria.noise_of(metric)
    a, b = _by_launch(match.a, measured), _by_launch(match.b, measured)
    evidence = Evidence(
        match.key,
        metric,
        RatioEstimate(a, b, noise),
        higher_is_better=metric in RATES,
        repeats=(len(match.a), len(match.b)),
        launches=(len(a), len(b)),
        is_same_topology=is_same_topology,
    )

    def does_delayed_ack_decide() -> bool:
        are_biased = [has_delayed_ack(run.record, point) for run, point in match.both]
        if all(are_biased) or not any(are_biased):
            return False
        corrected_a = _by_launch(match.a, without_delayed_ack)
        corrected_b = _by_launch(match.b, without_delayed_ack)
        corrected = replace(evidence, estimate=RatioEstimate(corrected_a, corrected_b, noise))
        band = criteria.band_of(metric)
        return verdict_of(corrected, band) != verdict_of(evidence, band)

    depends_on_tpot = "tpot" in metric or metric == INTERACTIVITY
    is_distorted = (
        have_different_lengths(match)
        or (depends_on_tpot and have_different_tpot_methods([point for _, point in match.both]))
        or does_delayed_ack_decide()
    )
    return replace(evidence, is_distorted=is_distorted)


def evidence_of_accuracy(entry: str, a: Sequence[Accuracy], b: Sequence[Accuracy]) -> Evidence:
    """Gather A's and B's accuracy scores on one lm-eval task. `entry` names the suite's entry."""

    def stderr_of(side: Sequence[Accuracy]) -> float | None:
        # Evaluations of one task ask the same questions, so repeating one does not lower its error.
        errors = [accuracy.uncertainty for accuracy in side if accuracy.uncertainty is not None]
        return max(errors, default=None)

    score_a, score_b = (statistics.fmean(accuracy.score for accuracy in side) for side in (a, b))
    return Evidence(
        PointKey(entry, isl=0, osl=0, concurrency=b[0].concurrency),
        ACCURACY,
        ScoreEstimate(score_a, score_b, stderr_of(a), stderr_of(b)),
        higher_is_better=b[0].higher_is_better,
        repeats=(len(a), len(b)),
        launches=(len(a), len(b)),
        task=b[0].task,
        samples=min((accuracy.samples for accuracy in (*a, *b) if accuracy.samples), default=None),
    )


def verdict_of(evidence: Evidence, band: float, more: int = 0) -> ChangeVerdict:
    """Decide from the figures alone whether B is better than A, worse, the same, or inconclusive.

    `band` is the largest relative change that counts as the same. With `more`, predict the verdict
    after that many further measurements of each side.
    """
    direction: ChangeVerdict = "better" if evidence.is_a_gain else "worse"
    is_outside_band = abs(change_of(evidence.estimate)) > band
    if evidence.is_beyond_any_noise and is_outside_band:
        return direction
    interval = evidence.estimate.interval(more=more)
    if not interval:
        return "inconclusive"
    if -band <= interval.low and interval.high <= band:
        return "same"
    if interval.low <= 0 <= interval.high or not is_outside_band:
        return "inconclusive"
    return direction


def comparison_of(evidence: Evidence, band: float) -> Comparison:
    """Judge one metric's change from A to B, and say what would settle an inconclusive verdict.

    `band` is the largest relative change that counts as the same.
    """
    estimate = evidence.estimate
    interval = estimate.interval()
    verdict = verdict_of(evidence, band)
    more: int | None = 0
    to_settle = ""
    if evidence.is_distorted:
        verdict = "inconclusive"
        to_settle = "measure again"
    elif verdict in ("better", "worse") and evidence.may_be_noise_between_launches:
        verdict = "inconclusive"
        more = None
        to_settle = "more launches"
    elif verdict == "inconclusive" and interval:
        more = measurements_needed(lambda more: verdict_of(evidence, band, more) != "inconclusive")
        to_settle = evidence.describe_more(more) if more else "a wider --band"
    elif verdict == "inconclusive":
        more = None if evidence.task else REPEATS_FOR_NOISE - min(evidence.repeats)
        to_settle = evidence.describe_more(more) if more else "evaluate again"
    return Comparison(
        **evidence.key._asdict(),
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
    """Format a figure with at least four significant digits, or as "-" if it was not measured."""
    if value is None:
        return "-"
    return f"{value:.0f}" if value >= 1000 else f"{value:.4g}"


def percent_text(fraction: float) -> str:
    return f"{fraction * 100:g}%"


def _row_label(key: PointKey, task: str | None) -> str:
    return f"{key.entry} {task}".strip() if task else str(key)


def _by_launch(repeats: Sequence[Repeat], figure: Callable[[Repeat], float]) -> Launches:
    """Return one figure of each repeat, grouped by the launch of the servers that produced it.

    Each run folder counts as at least one launch, because a `--url` point or an older point does
    not record its launch. A folder has several if its workers were restarted between its points.
    """
    launches: dict[tuple[str, str], list[float]] = {}
    for repeat in repeats:
        launches.setdefault((repeat.run.entry, repeat.point.launch), []).append(figure(repeat))
    return list(launches.values())
