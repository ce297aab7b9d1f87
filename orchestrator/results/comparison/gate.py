"""Decides whether B passes the regression gate against A, and says why if it does not."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from orchestrator.results.comparison.criteria import Criteria, GateLimits
from orchestrator.results.comparison.estimates import CONFIDENCE, change_of, measurements_needed
from orchestrator.results.comparison.rows import (
    REPEATS_FOR_NOISE,
    Evidence,
    figure_text,
    percent_text,
)

INCOMPLETE = "The gate fails, because a run is incomplete or invalid."
_ADVICE_FOR_DOUBT = (
    "Measure both sides with a higher --repeat. Any number named above is the minimum at this "
    "level of noise. Or allow a larger loss, for example with --band 20%."
)

_Status = Literal["passed", "regressed", "in doubt"]


@dataclass(frozen=True)
class Gate:
    """The outcome of `orch compare --gate`: whether results pass against a baseline, and why."""

    passed: bool
    summary: str  # The outcome, in one sentence.
    reasons: list[str] = field(default_factory=list)  # A sentence for each cause of the failure.
    advice: str = ""


@dataclass(frozen=True)
class _Check:
    """The regression test of one metric at one point: its measurements, and the loss allowed."""

    evidence: Evidence
    limits: GateLimits
    confidence: float

    def status(self, more: int = 0) -> _Status:
        """Decide whether this metric has passed, has regressed from the baseline, or is in doubt.

        With `more`, predict the status after that many further measurements of both the baseline
        and the new run.
        """
        evidence, limits = self.evidence, self.limits
        undecided: _Status = "passed" if limits.possible is None else "in doubt"
        if evidence.is_distorted:
            return undecided
        is_large = self._loss(change_of(evidence.estimate)) >= limits.proven
        if evidence.is_beyond_any_noise and (is_large or evidence.is_a_gain):
            return "regressed" if is_large else "passed"
        interval = evidence.estimate.interval(self.confidence, more)
        if not interval:
            return undecided
        least_loss, most_loss = sorted(self._loss(end) for end in interval)
        if is_large and least_loss > 0:
            return "regressed"
        if limits.possible is not None and most_loss <= limits.possible:
            return "passed"
        return undecided

    def _loss(self, change: float) -> float:
        """Turn a relative change into a loss, which is positive if B is worse than A."""
        # Rounding keeps a loss of exactly 5% from falling on either side of a limit of 5%.
        return round(-change if self.evidence.higher_is_better else change, 9)

    @property
    def regression_text(self) -> str:
        evidence, estimate = self.evidence, self.evidence.estimate
        return (
            f"{evidence.label}: {evidence.metric} changed by {change_of(estimate):+.1%}, "
            f"from {figure_text(estimate.a)} to {figure_text(estimate.b)}."
        )

    @property
    def doubt_text(self) -> str:
        """Sentences that say why this metric is in doubt, and what would decide it."""
        evidence = self.evidence
        opening = (
            f"{evidence.label}: {evidence.metric} is in doubt. "
            f"It changed by {change_of(evidence.estimate):+.1%}"
        )
        if evidence.is_distorted:
            return f"{opening}, but the two sides were measured differently. Measure A again."
        if evidence.task and not evidence.estimate.covers:
            return f"{opening}, and a score has no standard error. Evaluate that side again."
        if not evidence.estimate.covers:
            more_text = evidence.describe_more(REPEATS_FOR_NOISE - min(evidence.repeats))
            return (
                f"{opening}, and one repeat shows no noise. Measure {more_text}, or pass --noise."
            )
        more = measurements_needed(lambda more: self.status(more) != "in doubt")
        if more:
            advice = f"With {evidence.describe_more(more)} on each side, the gate could decide."
        else:
            advice = (
                "The metric is too noisy for that limit. To change the limit, pass --band "
                f"{evidence.metric}=N%."
            )
        limit = percent_text(self.limits.possible or 0)
        return f"{opening}, and a loss of {limit} is not ruled out. {advice}"


def judge_gate(rows: Sequence[Evidence], criteria: Criteria, failures: Sequence[str]) -> Gate:
    """Decide whether new results pass against a baseline: no metric may regress or be in doubt.

    Each of `rows` is one metric at one point. `failures` has a sentence for each problem apart from
    the figures, such as an invalid point. Any such problem fails the gate.
    """
    checks = _build_checks(rows, criteria)
    regressed = [check for check in checks if check.status() == "regressed"]
    in_doubt = [check for check in checks if check.status() == "in doubt"]
    reasons = [
        *failures,
        *(check.regression_text for check in regressed),
        *(check.doubt_text for check in in_doubt),
    ]
    is_confirmed = any(not check.evidence.may_be_noise_between_launches for check in regressed)
    if failures:
        return Gate(False, INCOMPLETE, reasons)
    if is_confirmed:
        return Gate(False, "The gate fails, because B has regressed.", reasons)
    if regressed:
        summary = "The gate fails, because B is slower although no setting differs."
        advice = "Launch B again, to see whether that is the noise between launches."
        return Gate(False, summary, reasons, advice)
    if in_doubt:
        summary = "The gate fails, because a regression is not ruled out."
        return Gate(False, summary, reasons, _ADVICE_FOR_DOUBT)
    return _pass_if_anything_was_proven(checks)


def _pass_if_anything_was_proven(checks: Sequence[_Check]) -> Gate:
    """Return a pass that says how large a regression in each metric the checks have ruled out.

    The caller has found no check that failed. Return a failure if none of them had to rule out a
    regression, since that proves nothing.
    """
    metrics_by_limit: dict[float, list[str]] = {}
    for check in checks:
        if check.limits.possible is not None:
            metrics_by_limit.setdefault(check.limits.possible, []).append(check.evidence.metric)
    if not metrics_by_limit:
        reason = "No metric that the gate relies on was measured on both sides."
        return Gate(False, "The gate fails, because it has nothing to judge.", [reason])
    ruled_out = "; and ".join(
        f"over {percent_text(limit)} in {', '.join(dict.fromkeys(metrics))}"
        for limit, metrics in metrics_by_limit.items()
    )
    return Gate(True, f"The gate passes. The intervals rule out a loss of {ruled_out}.")


def _build_checks(rows: Sequence[Evidence], criteria: Criteria) -> list[_Check]:
    """Return a regression test for each compared metric and point, unless `criteria` exempt it."""
    limited = [(row, criteria.gate_limits_of(row.metric)) for row in rows]
    # A noisy row, such as a tail latency, fails only on a proven loss. Any one of them could show
    # that by chance, so together they get one 5% risk (Bonferroni's correction). The other rows
    # need no correction: each must rule a loss out, so their number cannot cause a false pass.
    noisy_rows = sum(1 for _, limits in limited if limits and limits.possible is None)
    shared_confidence = 1 - (1 - CONFIDENCE) / max(noisy_rows, 1)
    return [
        _Check(row, limits, shared_confidence if limits.possible is None else CONFIDENCE)
        for row, limits in limited
        if limits
    ]
