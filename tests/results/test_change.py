import random
from collections import Counter

import pytest
from scipy import stats

from orchestrator.results.comparison.estimates import RatioEstimate
from orchestrator.results.comparison.matching import Place
from orchestrator.results.comparison.rows import Evidence, comparison_of


def judged_launches(a, b, higher_is_better=True, band=0.03, noise=None):
    estimate = RatioEstimate(a, b, noise)
    repeats = tuple(sum(map(len, side)) for side in (a, b))
    place, metric = Place("", 1, 1, 1), "output_throughput"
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
    a, b = [100, 104, 97], [111, 125, 109]
    logs = [[stats.boxcox(x, lmbda=0) for x in side] for side in (b, a)]
    ends = stats.ttest_ind(*logs, equal_var=False).confidence_interval()
    found = judged(a, b)
    assert [stats.boxcox(1 + end, lmbda=0) for end in (found.low, found.high)] == pytest.approx(
        ends
    )


def test_a_sure_change_inside_the_band_is_the_same_and_direction_follows_the_metric():
    assert judged([100, 100], [102, 102]).verdict == "same"
    assert judged([100, 100], [102, 102], band=0.01).verdict == "better"
    assert judged([100, 100], [110, 110], higher_is_better=False).verdict == "worse"


def test_the_repeats_that_it_asks_for_settle_it_and_one_fewer_does_not():
    more = judged([100], [104], noise=0.03).more_repeats
    assert more == 4  # 1.96 x 3% x sqrt(2 / n) is under ln 1.04 from n = 5
    assert judged([100, 105], [103, 111]).more_repeats > 0
