"""Estimates how much B differs from A, and how much of that could be noise."""

import bisect
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

CONFIDENCE = 0.95
MOST_REPEATS = 200  # No advice asks for more than this.
_LARGEST_EXPONENT = 700  # math.exp overflows a little above this.

# The noise that an interval was computed from.
Coverage = Literal["launches", "repeats", "stated", "samples"]

# One side's measurements of one metric: a list of repeats for each launch.
Launches = Sequence[Sequence[float]]


class Interval(NamedTuple):
    """A confidence interval of a change. -0.1 means that B is 10% below A."""

    low: float
    high: float


class Estimate(Protocol):
    """The change from A to B, with its uncertainty."""

    @property
    def a(self) -> float: ...

    @property
    def b(self) -> float: ...

    @property
    def covers(self) -> Coverage | None:
        """The noise that the interval covers, or None if no noise is known."""

    @property
    def least_ratio(self) -> float:
        """The factor between the two sides' nearest measurements, or 1 if the sides overlap."""

    def interval(self, confidence: float = CONFIDENCE, more: int = 0) -> Interval | None:
        """Return the interval, or what it would be after `more` measurements of each side."""


def change_of(estimate: Estimate) -> float:
    return estimate.b / estimate.a - 1


def fewest_more(is_settled: Callable[[int], bool]) -> int | None:
    """Return the fewest further measurements that settle a question, or None if too many."""
    more = bisect.bisect_left(range(MOST_REPEATS), True, key=is_settled)
    return more if more < MOST_REPEATS else None


class _Sample(NamedTuple):
    variance: float
    size: int


class RatioEstimate:
    """The ratio of two sides' geometric means.

    It works on logarithms, because noise is proportional to the figure. Repeats on one launch
    share its placement, its kernel choices and the state of its hosts, so they agree more closely
    than launches do. If a side has several launches, each launch therefore counts once.

    `stated_noise` is the relative standard deviation of one measurement. It is used only if a
    side has a single measurement.
    """

    def __init__(self, a: Launches, b: Launches, stated_noise: float | None = None) -> None:
        logs = [[[math.log(value) for value in launch] for launch in side] for side in (a, b)]
        has_launches = len(a) > 1 or len(b) > 1
        if has_launches:
            units = [[statistics.fmean(launch) for launch in side] for side in logs]
        else:
            units = [side[0] for side in logs]
        self._sizes = [len(side) for side in units]
        self.a, self.b = (math.exp(statistics.fmean(side)) for side in units)

        values_a, values_b = ([value for launch in side for value in launch] for side in (a, b))
        self.least_ratio = max(min(values_b) / max(values_a), min(values_a) / max(values_b), 1)

        self.covers: Coverage | None = None
        self._variances: list[float] = []
        if min(self._sizes) > 1:
            self.covers = "launches" if has_launches else "repeats"
            self._variances = [statistics.variance(side) for side in units]
        elif stated_noise is not None:
            self.covers = "stated"
            self._variances = [stated_noise**2] * 2
        elif has_launches:
            # The side with one launch is taken to vary as the other does, unless its own repeats
            # show that it varies more.
            self.covers = "launches"
            several, single = (0, 1) if len(a) > 1 else (1, 0)
            between_launches = statistics.variance(units[several])
            (repeats,) = logs[single]
            of_its_mean = statistics.variance(repeats) / len(repeats) if len(repeats) > 1 else 0
            self._variances = [max(between_launches, of_its_mean)] * 2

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
        return Interval(
            math.expm1(shift - margin), math.expm1(min(shift + margin, _LARGEST_EXPONENT))
        )


@dataclass(frozen=True)
class ScoreEstimate:
    """The change between two accuracy scores, from their standard errors.

    Each of `more` stands for as many samples again as were evaluated.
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


def _student_margin(samples: Sequence[_Sample], confidence: float) -> float:
    freedom = sum(sample.size - 1 for sample in samples)
    pooled = sum(sample.variance * (sample.size - 1) for sample in samples) / freedom
    error = math.sqrt(pooled * sum(1 / sample.size for sample in samples))
    return _t_quantile(confidence, freedom) * error


def _welch_margin(samples: Sequence[_Sample], confidence: float) -> float:
    """Return Welch's margin, or 0 where it is undefined: with one measurement, or no noise."""
    variance = sum(sample.variance / sample.size for sample in samples)
    if not variance or any(sample.size < 2 for sample in samples):
        return 0
    weights = sum((sample.variance / sample.size) ** 2 / (sample.size - 1) for sample in samples)
    return _t_quantile(confidence, variance**2 / weights) * math.sqrt(variance)


def _normal_quantile(confidence: float) -> float:
    return statistics.NormalDist().inv_cdf((1 + confidence) / 2)


def _t_quantile(confidence: float, freedom: float) -> float:
    from scipy.special import stdtrit  # It is slow to import, and most reports compare nothing.

    return float(stdtrit(freedom, (1 + confidence) / 2))
