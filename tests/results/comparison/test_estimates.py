import math
import random
from collections import Counter

import pytest

from orchestrator.results.comparison.estimates import RatioEstimate, t_quantile
from orchestrator.results.comparison.matching import PointKey
from orchestrator.results.comparison.rows import Evidence, comparison_of


def judged_launches(a, b, higher_is_better=True, band=0.03, noise=None):
    estimate = RatioEstimate(a, b, noise)
    repeats = tuple(sum(map(len, side)) for side in (a, b))
    place, metric = PointKey("", 1, 1, 1), "output_throughput"
    return comparison_of(
        Evidence(place, metric, estimate, higher_is_better, repeats, (len(a), len(b))), band
    )


def judged(a, b, *arguments, **keywords):
    return judged_launches([a], [b], *arguments, **keywords)


def repeats(chance, mean, noise, count):
    return [mean * chance.lognormvariate(0, noise) for _ in range(count)]


@pytest.mark.parametrize("counts", [(2, 2), (3, 3), (5, 5), (2, 10)])
@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_equal_variants_are_called_different_in_at_most_5_percent_of_trials(counts, noise):
    chance = random.Random(0)
    trials = [judged(*(repeats(chance, 100, noise, n) for n in counts)) for _ in range(600)]
    assert sum(trial.verdict in ("better", "worse") for trial in trials) <= 30


def test_a_kernel_choice_that_was_reported_with_its_noise():
    """vllm#57844: one run of each, and repeats that are drawn around them."""
    assert judged([237.96], [236.70], noise=0.0079).verdict == "same"
    assert judged([34.46], [36.78], noise=0.017).verdict == "better"
    assert judged([1000 / 34.46], [1000 / 36.78], False, noise=0.017).verdict == "better"
    chance, found = random.Random(0), Counter()
    for _ in range(200):
        for a, b, noise in ((237.96, 236.70, 0.0079), (34.46, 36.78, 0.017)):
            found[judged(repeats(chance, a, noise, 5), repeats(chance, b, noise, 5)).verdict] += 1
    assert min(found["same"], found["better"]) >= 190


def test_one_repeat_gives_a_verdict_only_for_a_change_beyond_any_noise():
    found = judged([100], [150, 151])
    assert (found.verdict, found.low, found.more_repeats) == ("inconclusive", None, 2)
    found = judged([100], [300, 301])
    assert (found.verdict, found.low) == ("better", None)
    assert judged([100], [1500], higher_is_better=False).verdict == "worse"


@pytest.mark.parametrize("launches", [(2, 2), (3, 3), (4, 1)])
def test_launches_that_differ_by_more_than_their_repeats_raise_no_false_alarm(launches):
    chance = random.Random(0)

    def side(count):
        return [repeats(chance, mean, 0.002, 5) for mean in repeats(chance, 100, 0.1, count)]

    trials = [judged_launches(*map(side, launches)) for _ in range(400)]
    assert {trial.interval_covers for trial in trials} == {"launches"}
    assert sum(trial.verdict in ("better", "worse") for trial in trials) <= 28  # 5% and chance


def test_a_single_launch_is_as_uncertain_as_its_own_repeats_show():
    steady = [[100], [100.1], [99.9]]
    assert judged_launches(steady, [[90, 90.1]]).verdict == "worse"
    assert judged_launches(steady, [[60, 135]]).verdict == "inconclusive"


def test_the_interval_is_welchs_on_the_logarithms():
    """The ends are from SciPy 1.17: ttest_ind(log b, log a, equal_var=False)."""
    found = judged([100, 104, 97], [111, 125, 109])
    assert [math.log1p(found.low), math.log1p(found.high)] == pytest.approx(
        [-0.02091170318, 0.290858208]
    )


@pytest.mark.parametrize(
    ("freedom", "at_95", "at_99", "at_99_9"),
    [
        (1, 12.706, 63.657, 636.619),
        (2, 4.303, 9.925, 31.599),
        (4, 2.776, 4.604, 8.610),
        (10, 2.228, 3.169, 4.587),
        (30, 2.042, 2.750, 3.646),
        (120, 1.980, 2.617, 3.373),
        (1000, 1.962, 2.581, 3.300),
    ],
)
def test_the_t_quantile_is_that_of_the_printed_tables(freedom, at_95, at_99, at_99_9):
    quantiles = [t_quantile(confidence, freedom) for confidence in (0.95, 0.99, 0.999)]
    assert quantiles == pytest.approx([at_95, at_99, at_99_9], abs=5e-4)


@pytest.mark.parametrize(
    ("confidence", "freedom", "expected"),
    [
        (0.95, 1.01, 12.4127385),
        (0.95, 1.5, 6.016663104),
        (0.95, 2.7, 3.392148383),
        (0.95, 5.9, 2.457000283),
        (0.95, 17.3, 2.107032004),
        (0.95, 398.5, 1.9659348),
        (0.9975, 3.25, 8.507256939),
        (0.99999, 1.2, 10515.0269),
        (0.99999, 22.5, 5.659259509),
        (0.99999, 2000.5, 4.428521447),
    ],
)
def test_the_t_quantile_takes_fractional_freedom_and_far_tails(confidence, freedom, expected):
    """The values are from SciPy 1.17: stdtrit(freedom, (1 + confidence) / 2)."""
    assert t_quantile(confidence, freedom) == pytest.approx(expected, rel=1e-7)


def test_a_sure_change_inside_the_band_is_the_same_and_direction_follows_the_metric():
    assert judged([100, 100], [102, 102]).verdict == "same"
    assert judged([100, 100], [102, 102], band=0.01).verdict == "better"
    assert judged([100, 100], [110, 110], higher_is_better=False).verdict == "worse"


def test_the_repeats_that_it_asks_for_settle_it_and_one_fewer_does_not():
    more = judged([100], [104], noise=0.03).more_repeats
    assert more == 4  # 1.96 x 3% x sqrt(2 / n) is under ln 1.04 from n = 5
    assert judged([100, 105], [103, 111]).more_repeats > 0
