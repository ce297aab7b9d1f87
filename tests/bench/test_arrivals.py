import numpy as np
import pytest

from orchestrator.bench.figures import arrival_figures


def queued(rate, capacity, count, seed):
    """Poisson arrivals at a server that starts one request at a time."""
    due, starts = np.random.default_rng(seed).exponential(1 / rate, count).cumsum().tolist(), [0]
    for time in due:
        starts.append(max(time, starts[-1] + 1 / capacity))
    return arrival_figures(due, [start + 2 for start in starts[1:]])


@pytest.mark.parametrize("count", [40, 2000])
def test_a_rate_is_sustained_below_the_capacity_and_not_above_it(count):
    assert all(queued(10, 24, count, seed)["sustained"] for seed in range(100))
    assert not any(queued(50, 24, count, seed)["sustained"] for seed in range(100))


def test_the_rates_are_those_offered_and_served():
    found = queued(500, 24, 2000, seed=0)
    assert (found["offered_rate"], found["achieved_rate"]) == pytest.approx((500, 24), rel=0.05)


def test_one_request_has_no_rate():
    assert arrival_figures([0], [1]) == {
        "offered_rate": None,
        "achieved_rate": None,
        "sustained": True,
    }
