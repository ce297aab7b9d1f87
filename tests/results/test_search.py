from hypothesis import given
from hypothesis import strategies as st

from orchestrator.results.load_level import load_levels_of
from orchestrator.results.schema.point import Slot
from orchestrator.results.search import Axis, LoadSearch, missing_slots, search_concurrency
from orchestrator.spec.schema.slo import Slo
from orchestrator.spec.schema.sweep import Sweep
from tests.support.runs import point_with


@given(st.integers(1, 64), st.integers(0, 4096), st.integers(0, 5000), st.booleans())
def test_it_finds_the_edge_in_few_points(least, span, capacity, fails_past_it):
    most, points = least + span, []
    while not (found := search_concurrency(Slo(tpot=50), [least, most], points)).is_finished:
        trying = found.next_load
        is_past = trying > capacity
        verdict = "invalid" if is_past and fails_past_it else "valid"
        tpot = 51 if is_past and not fails_past_it else 50
        points.append(point_with(max_concurrency=trying, verdict=verdict, p90_tpot_ms=tpot))
        assert least <= trying <= most
        assert len(points) <= 12
    if capacity < least:
        assert found.highest_met is None
    else:
        assert min(capacity, most) / 1.02 <= found.highest_met <= capacity


@given(st.integers(1, 300), st.integers(1, 300))
def test_at_a_set_rate_it_looks_between_too_low_a_cap_and_too_high_a_one(needed, capacity):
    points = []
    while not (found := search_concurrency(Slo(tpot=50), [256], points)).is_finished:
        trying = found.next_load
        figures = {"sustained": trying >= needed, "p90_tpot_ms": 50 + (trying > capacity)}
        points.append(point_with(max_concurrency=trying, **figures))
        assert len(points) <= 14
    if needed > min(capacity, 256):
        assert found.highest_met is None
    else:
        assert max(needed, min(capacity, 256) / 1.02) <= found.highest_met <= capacity


@given(st.integers(1, 2000), st.integers(1, 2000))
def test_from_a_guess_it_finds_the_same_edge(guess, capacity):
    points = []

    def search():
        return LoadSearch(load_levels_of(points), Slo(tpot=50), 1, 4096, guess)

    while trying := search().next_load:
        points.append(point_with(max_concurrency=trying, p90_tpot_ms=50 * (trying / capacity)))
        assert len(points) <= 20
    assert points[0].max_concurrency == guess
    assert capacity / 1.02 <= search().highest_met <= capacity


def test_the_request_rate_can_be_the_axis():
    hundredths = Axis(lambda level: round(100 * level.repeats[0].request_rate))
    points = []

    def search():
        return LoadSearch(load_levels_of(points), Slo(tpot=50), 1, 100_000, 100, hundredths)

    while trying := search().next_load:
        rate = {"request_rate": trying / 100, "is_one_of_rates": True}
        points.append(point_with(**rate, sustained=trying <= 2350, p90_tpot_ms=20))
    assert 2350 / 1.02 <= search().highest_met <= 2350


def test_find_uses_the_points_that_a_folder_has_within_its_range():
    sweep = Sweep(concurrency=[8, 64], find="tpot:50")
    tpots = {4: 60, 16: 40, 25: 60}
    points = [point_with(max_concurrency=c, p90_tpot_ms=tpot) for c, tpot in tpots.items()]
    assert missing_slots(sweep, points) == [Slot(20, 0, 1)]
