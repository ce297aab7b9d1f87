"""Estimates how much B differs from A, and how much of that difference could be noise."""

import bisect
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

CONFIDENCE = 0.95
_MAX_EXTRA_MEASUREMENTS = 200  # No advice asks for this many.
_MAX_EXPONENT = 700  # math.exp overflows a little above this.

# The noise that an interval was computed from: that between launches, that between the repeats on
# one launch, the user's --noise, or the standard error of an accuracy score.
Coverage = Literal["launches", "repeats", "stated", "samples"]

# One side's measurements of one metric, with a list of repeats for each launch of the servers.
Launches = Sequence[Sequence[float]]


class Interval(NamedTuple):
    """A confidence interval of a relative change. -0.1 means that B is 10% below A."""

    low: float
    high: float


class Estimate(Protocol):
    """One metric's value in baseline A and in candidate B, and the uncertainty of the change."""

    @property
    def a(self) -> float: ...

    @property
    def b(self) -> float: ...

    @property
    def covers(self) -> Coverage | None:
        """The source of the noise figure behind the confidence interval, or None if there is none.

        It is "launches" of the servers, "repeats" on one launch, "stated" by the user, or the
        "samples" of an accuracy test.
        """

    @property
    def least_ratio(self) -> float:
        """The factor between A's and B's closest measurements, or 1 if their ranges overlap."""

    def interval(self, confidence: float = CONFIDENCE, more: int = 0) -> Interval | None:
        """Return the confidence interval of the change from A to B, or None if no noise is known.

        With `more`, predict the interval after that many further measurements of each side.
        """


def change_of(estimate: Estimate) -> float:
    """Return the relative change from A to B. -0.1 means that B is 10% below A."""
    return estimate.b / estimate.a - 1


def measurements_needed(is_enough: Callable[[int], bool]) -> int | None:
    """Return the smallest number of further measurements for which `is_enough` is true.

    Return None if the number would be too large to advise.
    """
    count = bisect.bisect_left(range(_MAX_EXTRA_MEASUREMENTS), True, key=is_enough)
    return count if count < _MAX_EXTRA_MEASUREMENTS else None


class _Sample(NamedTuple):
    variance: float
    size: int


class RatioEstimate:
    """The ratio of B's geometric mean to A's, for a metric such as throughput or latency.

    The statistics use logarithms, because noise is proportional to the figure. Repeats on one
    launch share its placement, its kernel choices and the state of its hosts, so they agree more
    closely than launches do. If a side has several launches, each launch therefore counts as one
    measurement.

    `stated_noise` is the relative standard deviation of one measurement. It is used only if a
    side has a single measurement.
    """

    def __init__(self, a: Launches, b: Launches, stated_noise: float | None = None) -> None:
        logs_a, logs_b = _logarithms(a), _logarithms(b)
        has_launches = len(a) > 1 or len(b) > 1
        if has_launches:
            samples = [[statistics.fmean(launch) for launch in side] for side in (logs_a, logs_b)]
        else:
            samples = [logs_a[0], logs_b[0]]
        self._sizes = [len(sample) for sample in samples]
        self.a, self.b = (math.exp(statistics.fmean(sample)) for sample in samples)

        values_a = [value for launch in a for value in launch]
        values_b = [value for launch in b for value in launch]
        self.least_ratio = max(min(values_b) / max(values_a), min(values_a) / max(values_b), 1)

        self.covers: Coverage | None = None
        self._variances: list[float] = []
        if min(self._sizes) > 1:
            self.covers = "launches" if has_launches else "repeats"
            self._variances = [statistics.variance(sample) for sample in samples]
        elif stated_noise is not None:
            self.covers = "stated"
            self._variances = [stated_noise**2] * 2
        elif has_launches:
            # The side with one launch is assumed to vary as the other side does, unless its own
            # repeats show that it varies more.
            self.covers = "launches"
            launch_means = samples[0] if len(a) > 1 else samples[1]
            repeats = logs_b[0] if len(a) > 1 else logs_a[0]
            between_launches = statistics.variance(launch_means)
            of_their_mean = statistics.variance(repeats) / len(repeats) if len(repeats) > 1 else 0
            self._variances = [max(between_launches, of_their_mean)] * 2

    def interval(self, confidence: float = CONFIDENCE, more: int = 0) -> Interval | None:
        if not self.covers:
            return None
        samples = [
            _Sample(variance, size + more)
            for variance, size in zip(self._variances, self._sizes, strict=True)
        ]
        if self.covers == "stated":
            error = math.sqrt(sum(sample.variance / sample.size for sample in samples))
            margin = _normal_quantile(confidence) * error
        else:
            # Welch's interval alone is too narrow when the two sizes differ.
            margin = max(_student_margin(samples, confidence), _welch_margin(samples, confidence))
        shift = math.log(self.b / self.a)
        return Interval(math.expm1(shift - margin), math.expm1(min(shift + margin, _MAX_EXPONENT)))


@dataclass(frozen=True)
class ScoreEstimate:
    """The change between two accuracy scores, with an interval from their standard errors.

    One further measurement means evaluating as many samples again.
    """

    a: float
    b: float
    stderr_a: float | None
    stderr_b: float | None

    @property
    def covers(self) -> Coverage | None:
        return None if self.stderr_a is None or self.stderr_b is None else "samples"

    @property
    def least_ratio(self) -> float:
        return max(self.a / self.b, self.b / self.a) if self.b else math.inf

    def interval(self, confidence: float = CONFIDENCE, more: int = 0) -> Interval | None:
        if self.stderr_a is None or self.stderr_b is None:
            return None
        error = math.hypot(self.stderr_a, self.stderr_b) / math.sqrt(1 + more)
        margin = _normal_quantile(confidence) * error / self.a
        return Interval(max(change_of(self) - margin, -1), change_of(self) + margin)


def _logarithms(launches: Launches) -> list[list[float]]:
    return [[math.log(value) for value in launch] for launch in launches]


def _student_margin(samples: Sequence[_Sample], confidence: float) -> float:
    """Return half the width of Student's interval for the difference between two samples' means."""
    freedom = sum(sample.size - 1 for sample in samples)
    pooled = sum(sample.variance * (sample.size - 1) for sample in samples) / freedom
    error = math.sqrt(pooled * sum(1 / sample.size for sample in samples))
    return t_quantile(confidence, freedom) * error


def _welch_margin(samples: Sequence[_Sample], confidence: float) -> float:
    """Return half the width of Welch's interval for the difference between two samples' means.

    Return 0 where that interval is undefined: for a sample of one measurement, or with no noise.
    """
    variance = sum(sample.variance / sample.size for sample in samples)
    if not variance or any(sample.size < 2 for sample in samples):
        return 0
    weights = sum((sample.variance / sample.size) ** 2 / (sample.size - 1) for sample in samples)
    return t_quantile(confidence, variance**2 / weights) * math.sqrt(variance)


def _normal_quantile(confidence: float) -> float:
    return statistics.NormalDist().inv_cdf((1 + confidence) / 2)


@functools.lru_cache(maxsize=4096)
def t_quantile(confidence: float, freedom: float) -> float:
    """Return the t for which Student's distribution lies between -t and t with this probability.

    `freedom` is the number of degrees of freedom, and may be fractional.
    """
    # mpmath is imported late because most commands compare nothing. Its `fp` functions work on
    # plain floats, which makes them 30 times faster than its arbitrary-precision ones.
    from mpmath import fp

    half = freedom / 2
    # This is B(half, 1/2). `fp.beta` overflows from a few hundred degrees of freedom.
    beta = math.exp(math.lgamma(half) + math.lgamma(0.5) - math.lgamma(half + 0.5))

    def probability_outside(t: float) -> float:
        # The two forms are equal. Each converges quickly only if its upper limit is at most 1/2.
        if t**2 > freedom:
            return float(fp.betainc(half, 0.5, 0, freedom / (freedom + t**2)) / beta)
        return float(1 - fp.betainc(0.5, half, 0, t**2 / (freedom + t**2)) / beta)

    # On logarithmic axes the curve is nearly straight, so the secant method needs only a few steps.
    def error_at(log_t: float) -> float:
        return math.log(probability_outside(math.exp(log_t)) / (1 - confidence))

    start = math.log(_normal_quantile(confidence))
    return math.exp(fp.findroot(error_at, (start, start + 0.01), tol=1e-9))
